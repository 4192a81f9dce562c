//! A look at the work in a broker's own queues that has not been taken over. It changes nothing.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use super::broker_files::Tables;
use super::pending;
use super::queues::{DECISION_TOPICS, HALF_TOPICS, WORK_TOPICS};
use super::work::Taken;
use crate::{LogOffset, Record, Result, Store};

/// From [`Store::brokers_work`]. It looks for the work when it is first asked.
#[derive(Debug)]
pub struct BrokersWork<'a> {
    store: &'a Store,
    untaken: OnceCell<Result<BTreeSet<LogOffset>>>,
}

impl Store {
    // Public only for this package's binary. It is not part of the API, and may change in any release.
    #[doc(hidden)]
    pub fn brokers_work(&self) -> BrokersWork<'_> {
        BrokersWork { store: self, untaken: OnceCell::new() }
    }
}

impl BrokersWork<'_> {
    /// Whether this is a record in one of a broker's own queues that asks for nothing any more.
    pub fn is_finished(&self, record: &Record) -> Result<bool> {
        let is_brokers = WORK_TOPICS.contains(&record.topic()) || DECISION_TOPICS.contains(&record.topic());
        Ok(is_brokers && !self.untaken()?.contains(&record.offset()))
    }

    /// How many messages wait for their time, and how many for a decision.
    pub fn count(&self) -> Result<(u64, u64)> {
        let untaken = self.untaken()?;
        let mut undecided = 0;
        for &offset in untaken {
            undecided += u64::from(HALF_TOPICS.contains(&self.store.read(offset)?.topic()));
        }
        Ok((untaken.len() as u64 - undecided, undecided))
    }

    fn untaken(&self) -> Result<&BTreeSet<LogOffset>> {
        self.untaken.get_or_init(|| find(self.store)).as_ref().map_err(Clone::clone)
    }
}

fn find(store: &Store) -> Result<BTreeSet<LogOffset>> {
    let queues = store.queues()?;
    let taken = Taken::read(store, &queues)?;
    let mut untaken = BTreeSet::new();
    if taken.is_all() {
        return Ok(untaken);
    }
    for offset in pending::find(store, &Tables::read(store.disk())?, &queues)?.0 {
        if !taken.contains(&store.read(offset)?) {
            untaken.insert(offset);
        }
    }
    Ok(untaken)
}
