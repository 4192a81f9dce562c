//! The work queues that clients pop from. The store has all their state, and this only keeps them open between requests.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use tokio::sync::Mutex;

use super::error::{ServeError, ServeResult};
use super::positions::{Positions, young_start};
use super::store::{AsyncStore, Work};
use crate::store::jobs::{Handle, own_topic};
use crate::{Job, Result, Store, Ticket, WorkOptions, WorkQueue};

const MAX_OPEN: usize = 1 << 14;
/// A work queue is closed after this many rounds in which no request has used it.
const IDLE_ROUNDS: u32 = 60;

/// One group's work queue in one topic.
#[derive(Debug)]
pub struct Popped {
    store: Store,
    group: String,
    topic: String,
    /// Whether the group begins at the end, should it be new to the topic.
    skips_backlog: bool,
    /// Held by the pop that waits for the next job.
    pub watch: Mutex<()>,
    idle_rounds: Cell<u32>,
    _keep_open: WorkQueue,
}

impl Popped {
    pub fn with_options(&self, options: WorkOptions) -> ServeResult<WorkQueue> {
        let options = options.skip_backlog(self.skips_backlog);
        self.store.work_queue_as_it_is(&self.group, &self.topic, options).map_err(ServeError::Store)
    }
}

#[derive(Debug)]
pub struct Jobs {
    store: Rc<AsyncStore>,
    /// By group and topic.
    open: RefCell<HashMap<(String, String), Rc<Popped>>>,
}

impl Jobs {
    pub fn new(store: Rc<AsyncStore>) -> Self {
        Self { store, open: RefCell::default() }
    }

    /// As with pulls, a new group that asks for the latest messages still gets all of a young topic.
    pub async fn open(&self, group: &str, topic: &str, from_latest: bool) -> ServeResult<Rc<Popped>> {
        if let Some(popped) = self.get(group, topic) {
            return Ok(popped);
        }
        let name = topic.to_owned();
        let skips_backlog =
            from_latest && !self.store.run(Work::Read, move |store| is_young(store, &name)).await?;
        let store = self.store.direct();
        let _keep_open = open_queue(store, group, topic).map_err(|error| self.store.report(error))?;
        let mut open = self.open.borrow_mut();
        if open.len() >= MAX_OPEN {
            return Err(ServeError::Other(format!(
                "{MAX_OPEN} pairs of a group and a topic are being popped already"
            )));
        }
        let popped = open.entry((group.to_owned(), topic.to_owned())).or_insert_with(|| {
            let (store, group, topic) = (store.clone(), group.to_owned(), topic.to_owned());
            let (watch, idle_rounds) = (Mutex::new(()), Cell::new(0));
            Rc::new(Popped { store, group, topic, skips_backlog, watch, idle_rounds, _keep_open })
        });
        Ok(Rc::clone(popped))
    }

    /// Acknowledges each group's job, or with a time, has its lease end then. It gives the first error, once the rest is done.
    pub async fn settle(&self, handles: Vec<(String, Handle)>, until_ms: Option<i64>) -> ServeResult<()> {
        for (group, handle) in &handles {
            let topic = own_topic(group, &handle.topic);
            if self.get(group, topic).is_none() {
                let (name, handle) = (group.clone(), handle.clone());
                // A handle that names no work queue must not open one.
                self.store.run(Work::Read, move |store| store.check_has_jobs(&name, &handle)).await?;
                self.open(group, topic, false).await?;
            }
        }
        let settle_all = move |store: &Store| -> Result<Vec<Result<Ticket>>> {
            let settle = |(group, handle): &(String, Handle)| {
                open_queue(store, group, own_topic(group, &handle.topic))?.settle(handle, until_ms)
            };
            Ok(handles.iter().map(settle).collect())
        };
        let mut outcome = Ok(());
        for ticket in self.store.run(Work::Jobs, settle_all).await? {
            let acknowledged = match ticket {
                Ok(ticket) => self.store.acknowledged(ticket).await.map(drop),
                Err(error) => Err(self.store.report(error)),
            };
            outcome = outcome.and(acknowledged);
        }
        outcome
    }

    /// Releases jobs that no client has seen. That takes a lock which may be held while the disk is read.
    pub async fn give_back(&self, jobs: Vec<Job>) {
        let _ = self
            .store
            .run(Work::Jobs, move |_| {
                drop(jobs);
                Ok(())
            })
            .await;
    }

    /// Has the next pop of a deleted group choose anew where it begins.
    pub fn forget_group(&self, name: &str) {
        self.open.borrow_mut().retain(|(group, _), _| group != name);
    }

    /// Tells `positions` how far the groups have got, and closes the work queues that are no longer used.
    pub async fn round(&self, positions: &Positions) -> ServeResult<()> {
        let mut used = Vec::new();
        self.open.borrow_mut().retain(|key, popped| {
            let idle_rounds = if Rc::strong_count(popped) > 1 { 0 } else { popped.idle_rounds.get() };
            // The second look sees what was still on its way to the disk at the first.
            used.extend((idle_rounds <= 1).then(|| key.clone()));
            popped.idle_rounds.set(idle_rounds + 1);
            idle_rounds < IDLE_ROUNDS
        });
        if !used.is_empty() {
            positions.learn(self.store.run(Work::List, move |store| store.positions_in_log(&used)).await?);
        }
        Ok(())
    }

    fn get(&self, group: &str, topic: &str) -> Option<Rc<Popped>> {
        let popped = self.open.borrow().get(&(group.to_owned(), topic.to_owned())).cloned();
        popped.inspect(|popped| popped.idle_rounds.set(0))
    }
}

fn open_queue(store: &Store, group: &str, topic: &str) -> Result<WorkQueue> {
    store.work_queue_as_it_is(group, topic, WorkOptions::default().max_attempts(u32::MAX))
}

fn is_young(store: &Store, topic: &str) -> Result<bool> {
    for queue in store.queues()?.iter().filter(|queue| queue.topic == topic) {
        if young_start(store, topic, queue.queue)?.is_none() {
            return Ok(false);
        }
    }
    Ok(true)
}
