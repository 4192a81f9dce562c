//! The public calls for moving between a broker and uringlog. `rocketmq/handover/` does the work.

use super::config::Config;
use crate::rocketmq::handover::{self, Moved, Terms};
use crate::{Result, Store};

/// Takes over what a broker has left in the store's directory: positions, topics, groups, delayed and timer messages,
/// retries and undecided transactions. Each is taken once, however often this is called or cut short.
/// `None` if no broker has left anything. [`Config::delay_levels`] should be the broker's `messageDelayLevel`.
///
/// [`Server::start`](super::Server::start) does this too. No server may be running on the store. Retention should
/// be off, since it could delete a waiting message first. So should [`deliver_timed`](crate::Options::deliver_timed),
/// since a broker may have delivered what was taken over before.
///
/// # Errors
/// [`Unsupported`](crate::ErrorKind::Unsupported) if one of the broker's files cannot be read. Otherwise as [`Store::append`].
pub fn take_over(store: &Store, config: &Config) -> Result<Option<Moved>> {
    handover::take_over(store, &terms(config))
}

/// Prepares the store's directory for a broker. It writes the positions, topics and groups as a broker reads them, and
/// moves timed messages and undecided transactions into a broker's own queues. Close the store afterwards.
///
/// With `timer_wheel`, which needs RocketMQ 5, timed messages keep their times. Without it, each gets the first of
/// [`Config::delay_levels`] that waits long enough. `None` chooses the wheel if a broker has had one in this directory.
///
/// # Errors
/// As [`take_over`]. After an error, call it again before a broker is started.
pub fn hand_back(store: &Store, config: &Config, timer_wheel: Option<bool>) -> Result<Moved> {
    handover::hand_back(store, &terms(config), timer_wheel)
}

pub(super) fn prepare(store: &Store, config: &Config) -> Result<()> {
    handover::prepare(store, &terms(config), config.leave_behind)
}

fn terms(config: &Config) -> Terms<'_> {
    Terms { delay_levels: &config.delay_levels, retry_delays: &config.retry_delays, queues: config.queues }
}
