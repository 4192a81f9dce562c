//! What the server remembers, and its access to the store. It knows no frames and no response codes.
//!
//! One thread runs every connection, so the parts use `RefCell` and not locks. No borrow is held across an `await`.
//! Each part is given the other parts that it needs, and none knows [`Shared`].

pub mod access;
mod appender;
mod calls;
mod error;
pub mod groups;
mod identity;
mod jobs;
mod line;
mod locks;
mod meter;
mod pool;
mod positions;
mod queue_ends;
pub mod retries;
mod rows;
mod store;
pub mod topics;
pub mod traffic;

use std::cell::Cell;
use std::rc::Rc;

use tokio_util::sync::CancellationToken;

pub use appender::Appender;
pub use error::{ServeError, ServeResult};
pub use identity::{Identity, saved_name};
#[cfg(feature = "replication")]
pub use identity::{Leadership, save_name};
pub use jobs::Jobs;
pub use locks::Locks;
pub use pool::{Pool, start_thread};
pub use positions::Positions;
pub use store::{AsyncStore, Work};

use super::config::Config;
use super::net::{Pacer, Peers, Warnings};
use crate::certificates::Watched;
use crate::rocketmq::delays::Levels;
use crate::rocketmq::topics::storage;
use crate::{QueueInfo, Result, Store};
use access::Accounts;
use calls::Calls;
use groups::{Groups, Roster};
use rows::Rows;
use topics::{TopicSaver, Topics};
use traffic::Traffic;

/// All the parts, for handlers and background tasks to pick from.
#[derive(Debug)]
pub struct Shared {
    pub config: Config,
    pub identity: Identity,
    /// `None` if anyone may make any request.
    pub accounts: Option<Watched<Accounts>>,
    pub peers: Rc<Peers>,
    pub calls: Calls,
    pub store: Rc<AsyncStore>,
    pub appender: Appender,
    pub topics: Rc<Topics>,
    pub topic_saver: TopicSaver,
    pub positions: Positions,
    pub jobs: Jobs,
    pub groups: Groups,
    /// `None` in a lone server.
    pub roster: Option<Roster>,
    pub locks: Locks,
    pub rows: Rc<Rows>,
    /// Whether a client has shown that it has a route to this server.
    pub is_in_routes: Cell<bool>,
    /// Cancelled when the store is no longer to be served.
    pub stopping: CancellationToken,
    pub delay_levels: Levels,
    pub retry_delays: Levels,
    pub traffic: Traffic,
    pub started_ms: i64,
    pub warnings: Warnings,
}

/// What the handlers share with the transport.
#[derive(Debug)]
pub struct Network {
    pub identity: Identity,
    pub peers: Rc<Peers>,
    pub input_pacer: Rc<Pacer>,
    pub warnings: Warnings,
}

impl Shared {
    /// Reads the topics and positions from the store, and starts the threads that call it.
    pub fn load(
        config: &Config,
        accounts: Option<Watched<Accounts>>,
        network: Network,
        store: &Store,
        stopping: CancellationToken,
    ) -> Result<Self> {
        let Network { identity, peers, input_pacer, warnings } = network;
        // The embedding program may be appending and saving positions meanwhile. The positions are read first, so
        // that none lies beyond its queue's end in `queues`.
        let positions = store.positions()?;
        let queues = store.queues()?;
        let topics = Rc::new(Topics::new(config, store.clone(), storage::read(store)?.settings));
        let async_store = Rc::new(AsyncStore::start(store.clone(), stopping.clone(), warnings.clone())?);
        let saved_rows = store.settings()?;
        let rows = Rc::new(Rows::new(Rc::clone(&async_store)));
        let groups = Groups::default();
        let roster = identity.leadership.is_some().then(|| Roster::load(&saved_rows, groups.members()));
        let shared = Self {
            config: config.clone(),
            identity,
            accounts,
            peers,
            calls: Calls::default(),
            appender: Appender::new(Rc::clone(&async_store), Rc::clone(&topics), input_pacer),
            topic_saver: TopicSaver::new(Rc::clone(&topics), Rc::clone(&async_store)),
            positions: Positions::new(Rc::clone(&async_store), Rc::clone(&topics), &queues, positions),
            jobs: Jobs::new(Rc::clone(&async_store)),
            groups,
            roster,
            locks: Locks::new(Rc::clone(&topics), Rc::clone(&rows), &saved_rows),
            rows,
            is_in_routes: Cell::new(false),
            stopping,
            delay_levels: Levels(config.delay_levels.clone()),
            retry_delays: Levels(config.retry_delays.clone()),
            traffic: Traffic::new(),
            started_ms: store.options().clock.now_ms(),
            store: async_store,
            topics,
            warnings,
        };
        shared.route_to(&queues);
        Ok(shared)
    }

    /// Adds to the routes the store's topics, and those of its queues that no group has read to the end.
    pub fn route_to(&self, queues: &[QueueInfo]) {
        self.topics.adopt(queues);
        for QueueInfo { topic, queue, min_offset, max_offset, .. } in queues.iter().rev() {
            if min_offset < max_offset
                && self.topics.hides(topic, *queue)
                && self.positions.furthest(topic, *queue) < *max_offset
            {
                self.topics.uncover(topic, *queue);
            }
        }
    }

    /// Whether a consumer group exists, or comes into being by its first use. Tools have groups of their own.
    pub fn knows_group(&self, group: &str) -> bool {
        self.config.auto_create_groups
            || group == "TOOLS_CONSUMER"
            || self.topics.settings().groups.contains_key(group)
    }

    /// The time in Unix milliseconds, as in a record's store time. In a cluster, it is the cluster's.
    pub fn now_ms(&self) -> i64 {
        self.store.direct().options().clock.now_ms()
    }

    /// Saves the leases and the members that have changed.
    pub async fn save_rows(&self) -> ServeResult<()> {
        if let Some(roster) = &self.roster {
            roster.update(self.groups.members(), &self.rows);
        }
        self.rows.save().await
    }
}
