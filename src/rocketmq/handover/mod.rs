//! Moving between a RocketMQ broker and uringlog, with all that is not in the messages themselves.

mod broker_files;
mod gaps;
mod give;
mod last_seen;
mod levels;
mod old_retries;
mod pending;
mod popped;
mod queues;
mod report;
mod take;
mod terms;
mod timers;
mod transactions;
mod unsupported;
mod untaken;
mod work;

pub use report::Moved;
pub use terms::Terms;

use self::last_seen::LastSeen;
use super::topics::storage;
use crate::{Error, ErrorKind, Result, Store};

/// `None` if no broker has left anything.
pub fn take_over(store: &Store, terms: &Terms<'_>) -> Result<Option<Moved>> {
    store.check_writable()?;
    if has_brokers_files(store) {
        // Taking over writes the topics, which would then no longer show that this is due.
        old_retries::upgrade(store, terms)?;
    }
    take::take_over(store, terms)
}

pub fn hand_back(store: &Store, terms: &Terms<'_>, timer_wheel: Option<bool>) -> Result<Moved> {
    store.check_writable()?;
    old_retries::upgrade(store, terms)?;
    take::take_over(store, terms)?;
    let appended_again = gaps::close(store)?;
    Ok(Moved { appended_again, ..give::hand_back(store, terms, timer_wheel)? })
}

/// Makes a store ready to be served. It fails if a broker's work would be left behind without the user's consent.
pub fn prepare(store: &Store, terms: &Terms<'_>, may_leave_behind: bool) -> Result<()> {
    old_retries::upgrade(store, terms)?;
    storage::migrate(store)?;
    let Some(moved) = take::take_over(store, terms)?.filter(|moved| !moved.left_behind.is_empty()) else {
        return Ok(());
    };
    let list = moved.left_behind.join("; ");
    if !may_leave_behind {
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

pub fn has_brokers_files(store: &Store) -> bool {
    store.disk().is_dir(&store.disk().path(broker_files::DIR))
}
