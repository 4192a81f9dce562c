//! Makes topics durable.
//!
//! A topic that is created by its first use is in the table at once, and is saved later. An explicit change is
//! saved first, and enters the table only then.

use std::cell::RefCell;
use std::rc::Rc;

use tokio::sync::{Mutex, oneshot};

use super::storage;
use super::table::{Edit, Topics};
use super::topic::Settings;
use crate::server::state::error::{StateError, StateResult};
use crate::server::state::pool::Pool;
use crate::server::state::store::AsyncStore;
use crate::{Result, Store};

/// An explicit change that waits to be written.
#[derive(Debug)]
struct PendingChange {
    edit: Edit,
    outcome: oneshot::Sender<StateResult<()>>,
}

#[derive(Debug)]
pub struct TopicSaver {
    topics: Rc<Topics>,
    pending: RefCell<Vec<PendingChange>>,
    /// Held during a write of the file.
    writing: Mutex<()>,
    store: Rc<AsyncStore>,
    thread: Pool,
}

impl TopicSaver {
    pub fn start(topics: Rc<Topics>, store: Rc<AsyncStore>) -> Result<Self> {
        let thread = Pool::start("topics", 1)?;
        Ok(Self { topics, pending: RefCell::default(), writing: Mutex::new(()), store, thread })
    }

    /// Creates, changes or deletes a topic or a group. Nobody sees the change before it is durable, nor at all after an error.
    pub async fn edit(&self, edit: Edit) -> StateResult<()> {
        self.topics.check_edit(&edit, &self.topics.settings())?;
        let (outcome, receiver) = oneshot::channel();
        self.pending.borrow_mut().push(PendingChange { edit, outcome });
        let _writing = self.writing.lock().await;
        // One write takes all pending changes, so an earlier call may have written this one.
        if receiver.is_empty() {
            // The outcome comes through `receiver`.
            let _ = self.write().await;
        }
        receiver.await.map_err(|_| StateError::Other("saving the topics was interrupted".into()))?
    }

    /// Saves the topics that were created by their first use, if there are any.
    pub async fn save(&self) -> StateResult<()> {
        let _writing = self.writing.lock().await;
        if self.topics.is_dirty.get() { self.write().await } else { Ok(()) }
    }

    /// Writes the table with the pending changes, and then applies those or fails them.
    async fn write(&self) -> StateResult<()> {
        debug_assert!(self.writing.try_lock().is_err(), "the caller holds the lock");
        let mut changed = self.topics.settings().clone();
        let accepted = self.apply_pending(&mut changed);
        let unchanged = (!accepted.is_empty()).then(|| self.topics.settings().clone());
        let was_dirty = self.topics.is_dirty.replace(false);
        let written = self.write_file(changed, unchanged).await;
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

    async fn write_file(&self, changed: Settings, unchanged: Option<Settings>) -> StateResult<()> {
        self.store.check_open()?;
        let store = self.store.direct().clone();
        let written = self.thread.run(move || write_or_restore(&store, changed, unchanged)).await;
        written.map_err(|error| StateError::Other(error.to_string()))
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

/// A write that fails in its last step, the directory's sync, leaves the new content in the file. A failed change
/// must not appear after a restart, so `unchanged` is then written over it.
fn write_or_restore(store: &Store, changed: Settings, unchanged: Option<Settings>) -> Result<()> {
    let written = storage::write(store, changed);
    if written.is_err()
        && let Some(unchanged) = unchanged
    {
        // The first error is the one to report.
        let _ = storage::write(store, unchanged);
    }
    written
}
