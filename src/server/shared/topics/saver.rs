//! Makes topics durable.
//!
//! A topic that is created by its first use is in the table at once, and is saved later. An explicit change is
//! saved first, and enters the table only then.

use std::cell::RefCell;
use std::rc::Rc;

use tokio::sync::{Mutex, oneshot};

use super::table::{Edit, Topics};
use crate::rocketmq::topics::{Settings, storage};
use crate::server::shared::error::{ServeError, ServeResult};
use crate::server::shared::store::{AsyncStore, Work};

/// An explicit change that waits to be written.
#[derive(Debug)]
struct PendingChange {
    edit: Edit,
    outcome: oneshot::Sender<ServeResult<()>>,
}

#[derive(Debug)]
pub struct TopicSaver {
    topics: Rc<Topics>,
    pending: RefCell<Vec<PendingChange>>,
    /// Held during a write.
    writing: Mutex<()>,
    store: Rc<AsyncStore>,
}

impl TopicSaver {
    pub fn new(topics: Rc<Topics>, store: Rc<AsyncStore>) -> Self {
        Self { topics, pending: RefCell::default(), writing: Mutex::new(()), store }
    }

    /// Creates, changes or deletes a topic or a group. Nobody sees the change before it is durable, nor at all after an error.
    pub async fn edit(&self, edit: Edit) -> ServeResult<()> {
        self.topics.check_edit(&edit, &self.topics.settings())?;
        let (outcome, receiver) = oneshot::channel();
        self.pending.borrow_mut().push(PendingChange { edit, outcome });
        let _writing = self.writing.lock().await;
        // One write takes all pending changes, so an earlier call may have written this one.
        if receiver.is_empty() {
            // The outcome comes through `receiver`.
            let _ = self.write().await;
        }
        receiver.await.map_err(|_| ServeError::Other("saving the topics was interrupted".into()))?
    }

    /// Saves the topics that were created by their first use, if there are any.
    pub async fn save(&self) -> ServeResult<()> {
        let _writing = self.writing.lock().await;
        if self.topics.is_dirty.get() { self.write().await } else { Ok(()) }
    }

    /// Writes the table with the pending changes, and then applies those or fails them.
    async fn write(&self) -> ServeResult<()> {
        debug_assert!(self.writing.try_lock().is_err(), "the caller holds the lock");
        let mut changed = self.topics.settings().clone();
        let accepted = self.apply_pending(&mut changed);
        let was_dirty = self.topics.is_dirty.replace(false);
        let written = self.store.run(Work::Save, move |store| storage::write(store, changed)).await;
        if written.is_err() && was_dirty {
            self.topics.is_dirty.set(true);
        }
        for PendingChange { edit, outcome } in accepted {
            if written.is_ok() {
                self.topics.apply(edit);
            }
            let _ = outcome.send(written.clone());
        }
        written
    }

    /// Applies the pending changes to `settings` and returns them. Those that exceed the limit are failed here.
    fn apply_pending(&self, settings: &mut Settings) -> Vec<PendingChange> {
        let mut accepted = Vec::new();
        for change in self.pending.take() {
            if let Err(error) = self.topics.check_edit(&change.edit, settings) {
                let _ = change.outcome.send(Err(error));
                continue;
            }
            change.edit.clone().apply(settings);
            accepted.push(change);
        }
        accepted
    }
}
