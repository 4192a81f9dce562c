//! Moving between a RocketMQ broker and uringlog, with all that is not in the messages themselves.

mod broker_files;
mod give;
mod last_seen;
mod levels;
mod pending;
mod queues;
mod report;
mod take;
mod timers;
mod transactions;
mod unsupported;
mod untaken;
mod work;

pub use report::Moved;

use self::last_seen::LastSeen;
use super::config::Config;
use super::old_retries;
use crate::{Error, ErrorKind, Result, Store};

/// Takes over what a broker has left in the store's directory: positions, topics, groups, delayed and timer messages,
/// retries and undecided transactions. Each is taken once, however often this is called or cut short.
/// `None` if no broker has left anything. [`Config::delay_levels`] should be the broker's `messageDelayLevel`.
///
/// [`Server::start`](super::Server::start) does this too. No server may be running on the store. Retention should
/// be off, since it could delete a waiting message first. So should [`deliver_timed`](crate::Options::deliver_timed),
/// since a broker may have delivered what was taken over before.
///
/// # Errors
/// [`Unsupported`](ErrorKind::Unsupported) if one of the broker's files cannot be read. Otherwise as [`Store::append`].
pub fn take_over(store: &Store, config: &Config) -> Result<Option<Moved>> {
    store.check_writable()?;
    if store.disk().is_dir(&store.disk().path(broker_files::DIR)) {
        // Taking over writes the topics file, which would then no longer show that this is due.
        old_retries::upgrade(store, config)?;
    }
    take::take_over(store, config)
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
    store.check_writable()?;
    old_retries::upgrade(store, config)?;
    take::take_over(store, config)?;
    give::hand_back(store, config, timer_wheel)
}

/// Makes a store ready to be served. It fails if a broker's work would be left behind without the user's consent.
pub(super) fn prepare(store: &Store, config: &Config) -> Result<()> {
    old_retries::upgrade(store, config)?;
    let Some(moved) = take::take_over(store, config)?.filter(|moved| !moved.left_behind.is_empty()) else {
        return Ok(());
    };
    let list = moved.left_behind.join("; ");
    if !config.leave_behind {
        let text = format!(
            "the broker has left what uringlog cannot carry on: {list}. Give --leave-behind to start without it"
        );
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    tracing::warn!("starting without: {list}");
    let mut seen = LastSeen::read(store.disk())?;
    seen.left_behind.clear();
    seen.write(store.disk())
}
