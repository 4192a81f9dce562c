//! The messages that wait for their time. The messages stay in the log, and each takes 44 bytes here.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::format::snapshot::Timer;

/// `take_due` stops at the first change of time after this many timers.
const ROUND: usize = 1024;

#[derive(Debug, Default)]
pub struct Timers {
    /// In the order of the log. One that is done has the length 0, until the next compaction removes it.
    all: Vec<Timer>,
    /// The time and the log offset of each timer that has not been taken. It may list some that are done.
    schedule: BinaryHeap<Reverse<(i64, u64)>>,
    waiting: usize,
    bytes: u64,
}

impl Timers {
    /// `all` must be in the order of the log.
    pub fn new(mut all: Vec<Timer>) -> Self {
        all.shrink_to_fit();
        Self {
            schedule: all.iter().map(|timer| Reverse((timer.due_ms, timer.at))).collect(),
            waiting: all.len(),
            bytes: all.iter().map(|timer| u64::from(timer.len)).sum(),
            all,
        }
    }

    pub fn len(&self) -> usize {
        self.waiting
    }

    /// How much of the log their records take.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// In the order of the log.
    pub fn iter(&self) -> impl Iterator<Item = Timer> {
        self.iter_from(0)
    }

    /// Those whose records are at or after a log offset.
    pub fn iter_from(&self, offset: u64) -> impl Iterator<Item = Timer> {
        let first = self.all.partition_point(|timer| timer.at < offset);
        self.all[first..].iter().copied().filter(|timer| timer.len > 0)
    }

    /// The timer whose record is at this log offset.
    pub fn at(&self, at: u64) -> Option<Timer> {
        self.index_of(at).map(|index| self.all[index])
    }

    /// Only a timer that has been written again takes a search.
    pub fn by_id(&self, id: u64) -> Option<Timer> {
        self.at(id).filter(|timer| timer.id == id).or_else(|| self.iter_from(id).find(|timer| timer.id == id))
    }

    pub fn add(&mut self, timer: Timer) {
        debug_assert!(
            self.all.last().is_none_or(|last| last.at < { timer.at }),
            "timers are in the log's order"
        );
        // Doubling would leave up to half of a large table unused.
        if self.all.len() == self.all.capacity() {
            self.all.reserve_exact(self.all.len() / 16 + 16);
        }
        if self.schedule.len() == self.schedule.capacity() {
            self.schedule.reserve_exact(self.schedule.len() / 16 + 16);
        }
        self.all.push(timer);
        self.schedule.push(Reverse((timer.due_ms, timer.at)));
        self.waiting += 1;
        self.bytes += u64::from(timer.len);
    }

    pub fn remove(&mut self, at: u64) {
        let Some(index) = self.index_of(at) else { return };
        self.bytes -= u64::from(self.all[index].len);
        self.all[index].len = 0;
        self.waiting -= 1;
        if self.all.len() - self.waiting > self.waiting / 4 + 16 {
            self.compact();
        }
    }

    /// Removes the timers that `is_kept` refuses, and counts them.
    pub fn retain(&mut self, mut is_kept: impl FnMut(Timer) -> bool) -> usize {
        let before = self.waiting;
        self.all.retain(|timer| timer.len > 0 && is_kept(*timer));
        *self = Self::new(std::mem::take(&mut self.all));
        before - self.waiting
    }

    /// Puts the timers that have been taken back in the schedule.
    pub fn reschedule(&mut self) {
        self.retain(|_| true);
    }

    /// No timer that has not been taken is due before this.
    pub fn next_due_ms(&self) -> Option<i64> {
        self.schedule.peek().map(|Reverse((due_ms, _))| *due_ms)
    }

    /// Takes the earliest of the timers that are due, and returns the log offsets of their records in the order of
    /// delivery. They stay in the table until they are removed.
    pub fn take_due(&mut self, now_ms: i64) -> Vec<u64> {
        let mut due = Vec::new();
        while let Some(due_ms) = self.next_due_ms().filter(|&due_ms| due_ms <= now_ms && due.len() < ROUND) {
            let first = due.len();
            while self.next_due_ms() == Some(due_ms) {
                due.extend(self.schedule.pop().map(|Reverse((_, at))| at));
            }
            // Those of one time go in the order of their appends, even if some have been written again since.
            due[first..].sort_by_key(|&at| self.at(at).map(|timer| timer.id));
        }
        due
    }

    fn compact(&mut self) {
        self.all.retain(|timer| timer.len > 0);
        self.all.shrink_to(self.all.len() * 2);
        let mut schedule = std::mem::take(&mut self.schedule);
        // Timers that were delivered have left the schedule. Only cancelled and moved ones make it too long.
        if schedule.len() > self.waiting + self.waiting / 8 {
            schedule.retain(|&Reverse((_, at))| self.index_of(at).is_some());
        }
        schedule.shrink_to(schedule.len() * 2);
        self.schedule = schedule;
    }

    fn index_of(&self, at: u64) -> Option<usize> {
        self.all.binary_search_by_key(&at, |timer| timer.at).ok().filter(|&index| self.all[index].len > 0)
    }
}
