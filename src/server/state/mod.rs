//! What the server remembers, and its access to the store. It knows no frames and no response codes.
//!
//! One thread runs every connection, so the parts use `RefCell` and not locks. No borrow is held across an `await`.
//! Each part is given the other parts that it needs, and none knows [`State`].

mod appender;
mod batch;
mod error;
pub mod groups;
mod identity;
mod locks;
mod pool;
mod positions;
mod queue_ends;
pub mod retries;
mod store;
pub mod topics;

use std::rc::Rc;

use tokio_util::sync::CancellationToken;

pub use appender::Appender;
pub use batch::{OwnedBatch, OwnedMessage};
pub use error::{StateError, StateResult};
pub use identity::Identity;
pub use locks::Locks;
pub use pool::{Pool, start_thread};
pub use positions::Positions;
pub use store::{AsyncStore, Work};

use super::config::Config;
use super::net::{Pacer, Warnings};
use crate::clock::Clock;
use crate::{Result, Store};
use groups::Groups;
use retries::RetryDelays;
use topics::{TopicSaver, Topics};

/// All the parts, for handlers and background tasks to pick from.
#[derive(Debug)]
pub struct State {
    pub identity: Identity,
    pub store: Rc<AsyncStore>,
    pub appender: Appender,
    pub topics: Rc<Topics>,
    pub topic_saver: TopicSaver,
    pub positions: Positions,
    pub groups: Groups,
    pub locks: Locks,
    pub retry_delays: RetryDelays,
    pub warnings: Warnings,
}

impl State {
    /// Reads the topics and positions from the store, and starts the threads that call it.
    pub fn load(
        config: &Config,
        identity: Identity,
        store: &Store,
        input_pacer: Rc<Pacer>,
        stopping: CancellationToken,
        warnings: Warnings,
    ) -> Result<Self> {
        // The embedding program may be appending and saving positions meanwhile. The positions are read first, so
        // that none lies beyond its queue's end in `queues`.
        let positions = store.positions()?;
        let queues = store.queues()?;
        let topics = Rc::new(Topics::new(config, topics::file::read(store.disk())?));
        topics.adopt(&queues);
        let async_store = Rc::new(AsyncStore::start(store.clone(), stopping, warnings.clone())?);
        Ok(Self {
            identity,
            appender: Appender::new(Rc::clone(&async_store), Rc::clone(&topics), input_pacer),
            topic_saver: TopicSaver::start(Rc::clone(&topics), Rc::clone(&async_store))?,
            positions: Positions::new(Rc::clone(&async_store), Rc::clone(&topics), &queues, positions),
            groups: Groups::default(),
            locks: Locks::new(Rc::clone(&topics)),
            retry_delays: RetryDelays::new(config.retry_delays.clone()),
            store: async_store,
            topics,
            warnings,
        })
    }
}

/// The time in Unix milliseconds, as in a record's store time.
pub fn now_ms() -> i64 {
    Clock::default().now_ms()
}
