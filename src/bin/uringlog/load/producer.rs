//! One producer thread.
//!
//! At a fixed rate, latency counts from when a message was due, not from when it could be sent. So a stall
//! shows in every message that it delayed.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use uringlog::{ErrorKind, Store, Ticket};

use super::arrivals::Schedule;
use super::consumer::stamp;
use super::latencies::{Latencies, Timeline};
use super::messages::Messages;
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
    pub errors: u64,
    pub first_error: Option<anyhow::Error>,
}

impl Tally {
    pub fn add(&mut self, other: Self) {
        self.append.add(&other.append);
        self.ack.add(&other.ack);
        self.bytes += other.bytes;
        self.behind = self.behind.max(other.behind);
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

#[derive(Debug)]
pub struct Producer {
    id: u32,
    /// Messages appended, over all phases.
    pub sent: u64,
    messages: Messages,
    waits_for_syncs: bool,
}

impl Producer {
    pub fn new(id: u32, messages: Messages, waits_for_syncs: bool) -> Self {
        Self { id, sent: 0, messages, waits_for_syncs }
    }

    pub fn run(&mut self, store: &Store, workload: &Workload, phase: &Phase) -> Tally {
        let mut tally = Tally::default();
        let mut timeline = phase.timeline.recorder();
        // Each ticket, with when its message was due and the size of its body.
        let mut window: VecDeque<(Ticket, Instant, usize)> =
            VecDeque::with_capacity(workload.in_flight as usize);
        let mut schedule =
            workload.rate.map(|rate| Schedule::new(workload.arrivals, rate, self.id, workload.producers));
        let mut now = Instant::now();
        loop {
            let over = now >= phase.end || phase.stop.load(Ordering::Relaxed);
            let must_wait = over || window.len() >= workload.in_flight as usize;
            if let Some((ticket, due, size)) = window.pop_front() {
                if must_wait || ticket.is_ready() {
                    let outcome = ticket.wait();
                    // A ticket that waited for a sync may have become ready long after the clock was read.
                    if self.waits_for_syncs {
                        now = Instant::now();
                    }
                    if let Err(error) = outcome {
                        tally.fail(error, phase);
                    } else {
                        let latency = now.saturating_duration_since(due);
                        tally.ack.record(latency);
                        timeline.record(now, latency);
                        tally.bytes += size as u64;
                    }
                    continue;
                }
                window.push_front((ticket, due, size));
            }
            let due = schedule.as_ref().map(|schedule| phase.start + schedule.due);
            if over {
                if let Some(due) = due {
                    tally.behind = now.min(phase.end).saturating_duration_since(due);
                }
                return tally;
            }
            if let Some(due) = due
                && now < due.min(phase.end)
            {
                let pause = (due.min(phase.end) - now).min(MAX_SLEEP);
                match window.front() {
                    // The outcome is collected at the top of the loop.
                    Some((ticket, ..)) => drop(ticket.wait_timeout(pause)),
                    None => thread::sleep(pause),
                }
                now = Instant::now();
                continue;
            }
            if let Some(schedule) = &mut schedule {
                schedule.advance();
            }
            let parts = self.messages.make(self.id, self.sent);
            let began = Instant::now();
            let appended = store.append(parts.message().flag(stamp(phase.start, due.unwrap_or(began))));
            now = Instant::now();
            match appended {
                Ok(ticket) => {
                    self.sent += 1;
                    tally.append.record(now - began);
                    window.push_back((ticket, due.unwrap_or(began), parts.body.len()));
                }
                Err(error) => tally.fail(error, phase),
            }
        }
    }
}
