//! One producer thread.
//!
//! At a fixed rate, latency counts from when a message was due, not from when it could be sent. So a stall
//! shows in every message that it delayed. A batch is due, and is acknowledged, as a whole.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use uringlog::{ErrorKind, Message, Receipt, Store, Ticket};

use super::consumer::stamp;
use super::latencies::{Latencies, Recorder, Timeline};
use super::messages::{Messages, Parts};
use super::schedule::Schedule;
use super::{Interrupt, Workload, burst};

/// The longest that a thread sleeps before it checks whether the run has been stopped.
const MAX_SLEEP: Duration = Duration::from_millis(50);

/// One stretch of load: the warm-up, or the measured time.
#[derive(Debug)]
pub struct Phase {
    pub start: Instant,
    pub end: Instant,
    /// Ends the phase early. No other data depends on it, so `Relaxed` is enough.
    pub stop: AtomicBool,
    pub timeline: Timeline,
}

impl Phase {
    /// Sleeps for a moment, but not beyond `until`. Returns false once the phase is over.
    pub fn watch(&self, until: Instant, interrupt: &Interrupt) -> bool {
        thread::sleep(MAX_SLEEP.min(until.min(self.end).saturating_duration_since(Instant::now())));
        self.stop.fetch_or(interrupt.happened(), Ordering::Relaxed);
        Instant::now() < self.end && !self.stop.load(Ordering::Relaxed)
    }

    /// Whether a producer is to send no more. One that starts late still sends its first message, if that `is_owed`.
    pub fn is_over(&self, now: Instant, is_owed: bool) -> bool {
        (now >= self.end && !is_owed) || self.stop.load(Ordering::Relaxed)
    }

    /// How far a producer is behind that has not sent a message that was due then. Time after the end does not count.
    pub fn behind(&self, due: Instant, now: Instant) -> Duration {
        now.min(self.end).saturating_duration_since(due)
    }

    /// Whether the first message of a producer is due before the end.
    pub fn has_time_for(&self, schedule: Option<&Schedule>) -> bool {
        self.start + schedule.map_or(Duration::ZERO, |schedule| schedule.due) < self.end
    }

    pub fn begin(length: Duration, interrupt: &Interrupt) -> Self {
        let start = Instant::now();
        let stop = AtomicBool::new(interrupt.happened());
        Self { start, end: start + length, stop, timeline: Timeline::new(start, length) }
    }
}

/// The counts and latencies of one phase, for one thread or for all of them.
#[derive(Debug, Default)]
pub struct Tally {
    pub append: Latencies,
    pub ack: Latencies,
    pub end_to_end: Latencies,
    /// The bytes in the bodies of the acknowledged messages.
    pub bytes: u64,
    /// How far sending had fallen behind the schedule at the end.
    pub behind: Duration,
    /// How long after the end the last acknowledgement came.
    pub overrun: Duration,
    pub errors: u64,
    pub first_error: Option<anyhow::Error>,
}

impl Tally {
    pub fn add(&mut self, other: Self) {
        self.append.add(&other.append);
        self.ack.add(&other.ack);
        self.bytes += other.bytes;
        self.behind = self.behind.max(other.behind);
        self.overrun = self.overrun.max(other.overrun);
        self.errors += other.errors;
        self.first_error = self.first_error.take().or(other.first_error);
    }

    /// Counts the error. Any error but a late segment also stops the phase.
    fn fail(&mut self, error: uringlog::Error, phase: &Phase) {
        if error.kind() != ErrorKind::SegmentTimeout {
            phase.stop.store(true, Ordering::Relaxed);
        }
        self.note_error(error.into());
    }

    pub fn note_error(&mut self, error: anyhow::Error) {
        self.errors += 1;
        self.first_error.get_or_insert(error);
    }
}

/// An append that has not been acknowledged yet.
#[derive(Debug)]
struct Append {
    ticket: Ticket,
    /// When it was meant to be sent.
    due: Instant,
    /// The bytes in its bodies.
    bytes: usize,
}

#[derive(Debug)]
pub struct Producer {
    id: u32,
    /// Messages appended, over all phases.
    pub sent: u64,
    /// The length of the phases so far.
    elapsed: Duration,
    /// One generator for each message of a batch, since a message borrows its generator's buffers.
    generators: Vec<Messages>,
    waits_for_syncs: bool,
}

impl Producer {
    pub fn new(id: u32, messages: &Messages, batch: u32, waits_for_syncs: bool) -> Self {
        Self {
            id,
            sent: 0,
            elapsed: Duration::ZERO,
            generators: vec![messages.clone(); batch as usize],
            waits_for_syncs,
        }
    }

    /// Appends the next message or batch with this [`stamp`], and returns the bytes in its bodies too.
    #[inline]
    pub fn append(&mut self, store: &Store, stamp: i32) -> uringlog::Result<(Ticket, usize)> {
        let appended = if let [generator] = &mut self.generators[..] {
            // A single message is not collected, which saves two allocations.
            let parts = generator.make(self.id, self.sent);
            (store.append(parts.message().flag(stamp))?, parts.body.len())
        } else {
            let numbered = self.generators.iter_mut().zip(self.sent..);
            let batch: Vec<Parts> =
                numbered.map(|(generator, number)| generator.make(self.id, number)).collect();
            let messages: Vec<Message> = batch.iter().map(|parts| parts.message().flag(stamp)).collect();
            (store.append_batch(&messages)?, batch.iter().map(|parts| parts.body.len()).sum())
        };
        self.sent += self.generators.len() as u64;
        Ok(appended)
    }

    pub fn run(&mut self, store: &Store, workload: &Workload, phase: &Phase) -> Tally {
        let capacity = workload.appends_in_flight() as usize;
        let mut schedule = Schedule::of(workload, &self.generators[0], self.id, self.sent, self.elapsed);
        self.elapsed += phase.end - phase.start;
        let mut sending = Sending {
            keeps_tickets: self.waits_for_syncs || schedule.is_some(),
            producer: self,
            store,
            phase,
            batch: workload.batch.into(),
            tally: Tally::default(),
            timeline: phase.timeline.recorder(),
            window: VecDeque::with_capacity(capacity),
            now: Instant::now(),
            collected_at: phase.start,
        };
        let mut is_owed = phase.has_time_for(schedule.as_ref());
        // A schedule and a consumer need each message's own time.
        let longest_burst = if schedule.is_none() && workload.consumers == 0 { burst::LEN } else { 1 };
        loop {
            let Sending { now, ref window, .. } = sending;
            let over = phase.is_over(now, is_owed);
            let must_wait = over || window.len() >= capacity;
            if window.front().is_some_and(|first| must_wait || first.ticket.is_ready()) {
                sending.collect();
                continue;
            }
            let due = schedule.as_ref().map(|schedule| phase.start + schedule.due);
            if let Some(due) = due.filter(|_| over || now >= phase.end) {
                sending.tally.behind = sending.tally.behind.max(phase.behind(due, now));
            }
            if over {
                let overrun = sending.collected_at.saturating_duration_since(phase.end);
                return Tally { overrun, ..sending.tally };
            }
            if let Some(due) = due
                && now < due.min(phase.end)
            {
                sending.pause((due.min(phase.end) - now).min(MAX_SLEEP));
                continue;
            }
            if let Some(schedule) = &mut schedule {
                schedule.advance();
            }
            let room = if sending.keeps_tickets { (capacity - window.len()) as u32 } else { u32::MAX };
            sending.send(due.unwrap_or(now), longest_burst.min(room));
            is_owed = false;
        }
    }
}

/// One producer's work in one phase.
struct Sending<'a> {
    producer: &'a mut Producer,
    store: &'a Store,
    phase: &'a Phase,
    /// The messages in each append.
    batch: u64,
    /// If not, an append is due when it begins, and acknowledged when it returns.
    keeps_tickets: bool,
    tally: Tally,
    timeline: Recorder<'a>,
    /// Oldest first.
    window: VecDeque<Append>,
    /// The last reading of the clock. Making a message takes less time than reading it again would.
    now: Instant,
    /// When the last ticket was settled, or the last append refused.
    collected_at: Instant,
}

impl Sending<'_> {
    /// Makes one append, and up to `most` in all if that was quick.
    fn send(&mut self, due: Instant, most: u32) {
        let began = self.now;
        let is_appended = self.append(due, stamp(self.phase.start, due));
        self.now = Instant::now();
        if !is_appended {
            self.collected_at = self.now;
            return;
        }
        let (first, between) = (self.now - began, self.now);
        let mut others = 0;
        if most > 1 && first <= burst::QUICK {
            let stamp = stamp(self.phase.start, between);
            others = (1..most).take_while(|_| self.append(between, stamp)).count() as u32;
            self.now = Instant::now();
        }
        for (took, count) in
            burst::times(first, others, self.now - between).into_iter().filter(|time| time.1 > 0)
        {
            self.tally.append.record_many(took, count);
            if !self.keeps_tickets {
                self.acknowledge(took, count);
            }
        }
    }

    #[inline]
    fn append(&mut self, due: Instant, stamp: i32) -> bool {
        match self.producer.append(self.store, stamp) {
            Ok((ticket, bytes)) if self.keeps_tickets => self.window.push_back(Append { ticket, due, bytes }),
            Ok((_, bytes)) => self.tally.bytes += bytes as u64,
            Err(error) => {
                self.tally.fail(error, self.phase);
                return false;
            }
        }
        true
    }

    /// Waits for the oldest append, and counts it with all the others that are ready by then.
    fn collect(&mut self) {
        let Some(Append { ticket, mut due, bytes }) = self.window.pop_front() else { return };
        let outcome = ticket.wait();
        // Tickets become ready in order.
        let ready = self.window.partition_point(|append| append.ticket.is_ready());
        if self.producer.waits_for_syncs {
            self.now = Instant::now();
        }
        self.collected_at = self.now;
        // The appends of a burst were due together, and so are counted together.
        let mut count = self.settle(outcome, bytes);
        for _ in 0..ready {
            let Some(append) = self.window.pop_front() else { break };
            if append.due != due {
                self.acknowledge(self.now.saturating_duration_since(due), count);
                (due, count) = (append.due, 0);
            }
            count += self.settle(append.ticket.wait(), append.bytes);
        }
        self.acknowledge(self.now.saturating_duration_since(due), count);
        // The next append's time must not include that of all this counting.
        if ready > 0 {
            self.now = Instant::now();
        }
    }

    /// Returns 1 if the append has succeeded.
    #[inline]
    fn settle(&mut self, outcome: uringlog::Result<Receipt>, bytes: usize) -> u64 {
        if let Err(error) = outcome {
            self.tally.fail(error, self.phase);
            return 0;
        }
        self.tally.bytes += bytes as u64;
        1
    }

    fn acknowledge(&mut self, latency: Duration, appends: u64) {
        if appends > 0 {
            self.tally.ack.record_many(latency, appends * self.batch);
            self.timeline.record(self.now, latency, appends * self.batch);
        }
    }

    /// Waits for this long, or until the oldest append is ready to be collected.
    fn pause(&mut self, time: Duration) {
        match self.window.front() {
            Some(append) => drop(append.ticket.wait_timeout(time)),
            None => thread::sleep(time),
        }
        self.now = Instant::now();
    }
}
