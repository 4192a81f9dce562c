//! One producer thread.
//!
//! At a fixed rate, latency counts from when a message was due, not from when it could be sent. So a stall
//! shows in every message that it delayed. A batch is due, and is acknowledged, as a whole.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use uringlog::{ErrorKind, Message, Receipt, Store, Ticket};

use super::arrivals::Schedule;
use super::consumer::stamp;
use super::latencies::{Latencies, Timeline};
use super::messages::{Messages, Parts};
use super::{Interrupt, Workload};

/// The longest that a producer sleeps before it checks whether the run has been stopped.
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
pub struct Append {
    ticket: Ticket,
    /// When the store was called.
    began: Instant,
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
    /// One generator for each message of a batch, since a message borrows its generator's buffers.
    generators: Vec<Messages>,
    waits_for_syncs: bool,
}

impl Producer {
    pub fn new(id: u32, messages: &Messages, batch: u32, waits_for_syncs: bool) -> Self {
        Self { id, sent: 0, generators: vec![messages.clone(); batch as usize], waits_for_syncs }
    }

    /// Appends the next message or batch, stamped with the time from `epoch` to `due`. By default it is due now.
    /// `now` is the last reading of the clock.
    #[inline]
    pub fn append(
        &mut self,
        store: &Store,
        epoch: Instant,
        now: Instant,
        due: Option<Instant>,
    ) -> uringlog::Result<Append> {
        let append = if let [generator] = &mut self.generators[..] {
            // A single message is not collected, which saves two allocations.
            let parts = generator.make(self.id, self.sent);
            let due = due.unwrap_or(now);
            let ticket = store.append(parts.message().flag(stamp(epoch, due)))?;
            // Making the message has taken less time than reading the clock again would.
            Append { ticket, began: now, due, bytes: parts.body.len() }
        } else {
            let numbered = self.generators.iter_mut().zip(self.sent..);
            let batch: Vec<Parts> =
                numbered.map(|(generator, number)| generator.make(self.id, number)).collect();
            let bytes = batch.iter().map(|parts| parts.body.len()).sum();
            let due = due.unwrap_or(now);
            let flag = stamp(epoch, due);
            let messages: Vec<Message> = batch.iter().map(|parts| parts.message().flag(flag)).collect();
            let began = Instant::now();
            Append { ticket: store.append_batch(&messages)?, began, due, bytes }
        };
        self.sent += self.generators.len() as u64;
        Ok(append)
    }

    pub fn run(&mut self, store: &Store, workload: &Workload, phase: &Phase) -> Tally {
        let mut tally = Tally::default();
        let mut timeline = phase.timeline.recorder();
        let batch = u64::from(workload.batch);
        let capacity = workload.appends_in_flight() as usize;
        let mut window: VecDeque<Append> = VecDeque::with_capacity(capacity);
        let mut schedule = workload.rate.map(|rate| {
            Schedule::new(workload.arrivals, rate, self.id, workload.producers).in_batches_of(workload.batch)
        });
        let mut now = Instant::now();
        loop {
            let over = now >= phase.end || phase.stop.load(Ordering::Relaxed);
            let must_wait = over || window.len() >= capacity;
            if window.front().is_some_and(|first| must_wait || first.ticket.is_ready())
                && let Some(first) = window.pop_front()
            {
                let (due, bytes) = (first.due, first.bytes);
                let outcome = first.ticket.wait();
                // One sync acknowledges many, so the clock is read once for all that are ready by now.
                let ready = window.iter().take_while(|append| append.ticket.is_ready()).count();
                if self.waits_for_syncs {
                    now = Instant::now();
                }
                let mut note = |outcome: uringlog::Result<Receipt>, due: Instant, bytes: usize| {
                    if let Err(error) = outcome {
                        return tally.fail(error, phase);
                    }
                    let latency = now.saturating_duration_since(due);
                    tally.ack.record_many(latency, batch);
                    timeline.record(now, latency, batch);
                    tally.bytes += bytes as u64;
                };
                note(outcome, due, bytes);
                window.drain(..ready).for_each(|append| note(append.ticket.wait(), append.due, append.bytes));
                // An append's own time must not include that of the tally.
                if ready > 0 {
                    now = Instant::now();
                }
                continue;
            }
            let due = schedule.as_ref().map(|schedule| phase.start + schedule.due);
            if over {
                if let Some(due) = due {
                    tally.behind = now.min(phase.end).saturating_duration_since(due);
                }
                tally.overrun = now.saturating_duration_since(phase.end);
                return tally;
            }
            if let Some(due) = due
                && now < due.min(phase.end)
            {
                let pause = (due.min(phase.end) - now).min(MAX_SLEEP);
                match window.front() {
                    // The outcome is collected at the top of the loop.
                    Some(append) => drop(append.ticket.wait_timeout(pause)),
                    None => thread::sleep(pause),
                }
                now = Instant::now();
                continue;
            }
            if let Some(schedule) = &mut schedule {
                schedule.advance();
            }
            let appended = self.append(store, phase.start, now, due);
            now = Instant::now();
            match appended {
                Ok(append) => {
                    tally.append.record(now - append.began);
                    window.push_back(append);
                }
                Err(error) => tally.fail(error, phase),
            }
        }
    }
}
