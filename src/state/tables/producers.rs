//! Each producer's last sequence numbers, with where their appends went, so that a retry is stored once.

use std::collections::{BTreeMap, VecDeque};

use crate::format::state::{Change, Content, NumberedAppend};
use crate::{Error, ErrorKind, Result};

/// The producers that appended last are remembered, at least this many.
const MAX_PRODUCERS: usize = 1 << 16;
/// Besides each producer's last append, at least this many of the latest are remembered.
const MAX_EARLIER: usize = 1 << 17;

#[derive(Debug, Default)]
pub struct Producers {
    by_name: BTreeMap<Box<str>, Producer>,
    /// How many appends all producers hold together.
    appends: usize,
    /// The last appends of the producers that may have been forgotten lie before this log offset.
    forgotten_before: u64,
    /// How many producers the last pass over the table has kept beyond its bound.
    unindexed: usize,
}

#[derive(Debug, Default)]
struct Producer {
    /// Oldest first, and never empty.
    appends: VecDeque<NumberedAppend>,
    /// The log offset of the last state record that has this row.
    at: u64,
}

impl Producer {
    fn last_offset(&self) -> u64 {
        self.appends.back().map_or(0, |last| last.offset)
    }

    /// Whether the index can find its last append. Format 2 has no keys for that.
    fn is_indexed(&self) -> bool {
        self.appends.back().is_some_and(|last| last.content != Content::Unknown)
    }
}

impl Producers {
    pub fn last_sequence(&self, name: &str) -> Option<u64> {
        self.by_name.get(name)?.appends.back().map(|last| last.sequence)
    }

    /// It is 0 if no producer has been forgotten.
    pub fn forgotten_before(&self) -> u64 {
        self.forgotten_before
    }

    /// A snapshot does not say whether producers were forgotten. Call this once its rows have been added.
    pub fn note_restored(&mut self, end: u64) {
        // A repair may have removed some of those that made the table full.
        if self.by_name.len() >= MAX_PRODUCERS / 2 {
            self.forgotten_before = end;
        }
    }

    /// The append that has this number already. `None` if the number is new. `recalled` is what the log has of a
    /// producer that this table lacks, newest first, and `later` are its appends that may not have been applied.
    pub fn find(
        &self,
        name: &str,
        sequence: u64,
        recalled: &[NumberedAppend],
        later: Option<&VecDeque<NumberedAppend>>,
    ) -> Result<Option<NumberedAppend>> {
        let recalled: VecDeque<NumberedAppend> = recalled.iter().rev().copied().collect();
        let applied = self.by_name.get(name).map_or(&recalled, |producer| &producer.appends);
        let runs = || [applied].into_iter().chain(later);
        let last = runs().filter_map(VecDeque::back).map(|last| last.sequence).max();
        let Some(last) = last.filter(|&last| sequence <= last) else { return Ok(None) };
        for appends in runs() {
            if let Ok(index) = appends.binary_search_by_key(&sequence, |append| append.sequence) {
                return Ok(Some(appends[index]));
            }
        }
        let why = match applied.front() {
            Some(first) if sequence < first.sequence => {
                "was either skipped, or stored too long ago to have a receipt"
            }
            _ => "was skipped",
        };
        let text = format!("producer {name:?} has reached sequence number {last}, and {sequence} {why}");
        Err(Error::new(ErrorKind::Conflict, text))
    }

    /// Notes that the timed message which was appended at this log offset has been cancelled.
    pub fn note_cancelled(&mut self, offset: u64) {
        for Producer { appends, .. } in self.by_name.values_mut() {
            let index = appends.partition_point(|append| append.offset + u64::from(append.len) <= offset);
            if let Some(append) = appends.get_mut(index).filter(|append| append.offset <= offset) {
                append.content = Content::Cancelled;
                return;
            }
        }
    }

    /// Adds an append whose state record is at `at`. One that is the producer's last already only moves there.
    pub fn add(&mut self, name: &str, append: NumberedAppend, at: u64) {
        let producer = match self.by_name.get_mut(name) {
            Some(producer) => producer,
            None => self.by_name.entry(name.into()).or_default(),
        };
        producer.at = at;
        match producer.appends.back() {
            Some(last) if *last == append => return,
            // The writer had forgotten this producer, and has let it start again.
            Some(last) if last.sequence >= append.sequence => {
                self.appends -= producer.appends.drain(..).count()
            }
            _ => {}
        }
        producer.appends.push_back(append);
        self.appends += 1;
        self.keep_within_bounds();
    }

    /// Forgets the appends before a log offset, but no producer's last.
    fn forget_before(&mut self, offset: u64) {
        for Producer { appends, .. } in self.by_name.values_mut() {
            let count = appends.partition_point(|append| append.offset < offset).min(appends.len() - 1);
            appends.drain(..count);
            appends.shrink_to(appends.len() * 2);
            self.appends -= count;
        }
    }

    /// For a log that now ends at `end`.
    pub fn truncate(&mut self, end: u64) {
        self.retain(|append| append.offset + u64::from(append.len) <= end);
        self.forgotten_before = self.forgotten_before.min(end);
    }

    /// Forgets the appends that `is_kept` refuses, and the producers that have no other.
    pub fn retain(&mut self, mut is_kept: impl FnMut(&NumberedAppend) -> bool) {
        self.by_name.retain(|_, producer| {
            producer.appends.retain(&mut is_kept);
            !producer.appends.is_empty()
        });
        self.count_appends();
    }

    /// Each producer's state record, and the change that makes its row again with up to `max` appends.
    pub fn rows(&self, max: usize) -> impl Iterator<Item = (u64, Change<'_>)> {
        self.by_name.iter().map(move |(name, Producer { appends, at })| {
            let appends = appends.range(appends.len().saturating_sub(max)..).copied().collect();
            (*at, Change::Producer { producer: name, appends })
        })
    }

    pub fn record_offsets(&mut self) -> impl Iterator<Item = &mut u64> {
        self.by_name.values_mut().map(|producer| &mut producer.at)
    }

    /// A table may grow an eighth beyond its bound, so that a pass over it is rare.
    fn keep_within_bounds(&mut self) {
        if self.by_name.len() > MAX_PRODUCERS + MAX_PRODUCERS / 8 + self.unindexed {
            let oldest_kept =
                oldest_of_latest(self.by_name.values().map(Producer::last_offset), MAX_PRODUCERS);
            self.by_name
                .retain(|_, producer| producer.last_offset() >= oldest_kept || !producer.is_indexed());
            self.unindexed = self.by_name.len().saturating_sub(MAX_PRODUCERS);
            self.forgotten_before = self.forgotten_before.max(oldest_kept);
            self.count_appends();
        }
        if self.appends - self.by_name.len() > MAX_EARLIER + MAX_EARLIER / 8 {
            let earlier = self.by_name.values().flat_map(|producer| producer.appends.iter().rev().skip(1));
            self.forget_before(oldest_of_latest(earlier.map(|append| append.offset), MAX_EARLIER));
        }
    }

    fn count_appends(&mut self) {
        self.appends = self.by_name.values().map(|producer| producer.appends.len()).sum();
    }
}

/// The lowest of the `count` highest offsets. There must be more than `count`.
fn oldest_of_latest(offsets: impl Iterator<Item = u64>, count: usize) -> u64 {
    let mut offsets: Vec<u64> = offsets.collect();
    let index = offsets.len() - count;
    *offsets.select_nth_unstable(index).1
}

#[test]
fn a_producer_that_the_index_cannot_find_is_never_forgotten() {
    let mut producers = Producers::default();
    for offset in 0..3 * MAX_PRODUCERS as u64 {
        let content = if offset == 1 { Content::Unknown } else { Content::Digest(0) };
        let append = NumberedAppend { sequence: 1, offset, len: 1, queue_offset: None, store_ms: 0, content };
        producers.add(&offset.to_string(), append, offset);
    }
    assert_eq!(["1", "2"].map(|name| producers.last_sequence(name)), [Some(1), None]);
    assert!(producers.by_name.len() < 2 * MAX_PRODUCERS);
}
