//! Which messages have expired although their segments are still in the log, and what that leaves of each segment.

use std::collections::BTreeMap;
use std::sync::{Arc, MutexGuard};

use super::queue::Queue;
use super::{State, Topic};
use crate::format::record::View;
use crate::format::state;
use crate::format::thinning::Thinning;
use crate::sync::lock;
use crate::{Error, Raw, Result, Transaction, log};

/// How many entries are read at a time.
const READ_AHEAD: u64 = 16 << 10;

impl State {
    /// Change a topic's `expired_before` only by [`expire_topic`](Self::expire_topic), which tells the readers too.
    pub fn thinning(&self) -> MutexGuard<'_, Thinning> {
        lock(&self.thinning)
    }

    /// Takes over what a catalog says.
    pub(super) fn set_thinning(&self, new: Thinning) {
        let mut thinning = self.thinning();
        for name in thinning.topics.keys().chain(new.topics.keys()) {
            self.topics.expire_before(name, new.expired_before(name));
        }
        *thinning = new;
    }

    /// The queues of a topic.
    pub fn queues_of(&self, name: &str, topic: &Topic) -> Vec<Arc<Queue>> {
        let ids = lock(&topic.queues).clone();
        ids.into_iter().filter_map(|id| self.queue(name, id)).collect()
    }

    /// Lets a topic's messages before a log offset expire, which must have been dispatched. Those from `counted_from` on are
    /// counted as dead in their segments, so that thinning comes to them.
    pub fn expire_topic(&self, name: &str, before: u64, counted_from: u64) -> Result<()> {
        let topic = self.topics.get_or_add(name);
        let segments = &self.log.segments;
        let from = counted_from.max(topic.expired_before()).max(segments.start());
        let mut dead: BTreeMap<u64, u64> = BTreeMap::new();
        for queue in self.queues_of(name, &topic).iter().filter(|_| from < before) {
            let mut at = queue.first_from(from)?;
            loop {
                let entries = queue.entries(at, READ_AHEAD)?;
                let count = entries.iter().take_while(|entry| entry.offset < before).count();
                for entry in
                    entries[..count].iter().filter(|entry| !entry.is_gone() && !entry.has_expired(from))
                {
                    *dead.entry(segments.floor(entry.offset)).or_default() += u64::from(entry.size);
                }
                if count == 0 || count < entries.len() {
                    break;
                }
                at += count as u64;
            }
        }
        let mut thinning = self.thinning();
        for (segment, len) in dead {
            thinning.segments.entry(segment).or_default().dead += len;
        }
        let progress = thinning.topics.entry(name.to_owned()).or_default();
        progress.expired_before = before.max(topic.expired_before());
        self.topics.expire_before(name, progress.expired_before);
        Ok(())
    }

    /// Whether a record is one that users see: it is not the store's own, and has neither expired nor been deleted.
    pub fn is_visible(&self, view: View<'_>) -> bool {
        if view.is_filler() || state::is_state(view) {
            return false;
        }
        // A transaction does not expire before it is decided.
        let is_undecided = || {
            view.transaction() == Transaction::Prepared
                && !self.topics.is_deleted(view.topic(), view.offset())
                && (self.catch_up(self.log.visible().get()).is_err()
                    || self.lists().is_undecided(view.offset()))
        };
        !self.topics.is_hidden(view) || is_undecided()
    }

    /// Whether compaction has marked a record's entry. Its segment may never be worth thinning. A prepared record has no
    /// entry to mark, so in a compacted topic it never counts as its key's value.
    pub fn is_superseded(&self, view: View<'_>) -> bool {
        let compacted_before = self.thinning().topics.get(view.topic()).map_or(0, |it| it.compacted_before);
        if view.transaction() == Transaction::Prepared {
            return view.offset() < compacted_before || self.topics.settings(view.topic()).compact;
        }
        if view.offset() >= compacted_before {
            return false;
        }
        let queue = self.queue(view.topic(), view.queue());
        let entry = queue.and_then(|queue| queue.entries(view.queue_offset(), 1).ok()?.pop());
        entry.is_some_and(|entry| entry.is_gone() && entry.offset == view.offset())
    }

    /// The raw log from an offset that a user has given, up to `end`. A copy needs every state record.
    pub fn read_raw(&self, from: u64, end: u64, max_len: usize) -> Result<Raw> {
        let whole = || self.thinning().state_before.max(self.log.segments.start())..end;
        let raw = log::read_raw_within(&self.log.segments, from, whole(), max_len)?;
        if from < whole().start { Err(Error::outside_log(from, whole())) } else { Ok(raw) }
    }

    /// How many erasures have been ordered that this copy of the log has yet to carry out.
    pub fn pending_erasures(&self) -> u64 {
        let erased_before = self.thinning().erased_before;
        self.erasures_from(erased_before)
    }

    /// How many have been ordered from a log offset on.
    pub fn erasures_from(&self, offset: u64) -> u64 {
        self.tables().topics.erasures().filter(|(_, erasure)| erasure.ordered_at >= offset).count() as u64
    }
}
