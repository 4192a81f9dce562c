//! One producer thread.
//!
//! At a fixed rate, latency counts from when a message was due, not from when it could be sent. So a stall
//! shows in every message that it delayed.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use uringlog::{ErrorKind, Store, Ticket};

use super::Workload;
use super::consumer::stamp;
use super::messages::Messages;
use super::report::Latencies;

/// The longest that a producer sleeps before it looks whether the run has been stopped.
const NAP: Duration = Duration::from_millis(50);

/// One stretch of load: the warm-up, or the measured time.
#[derive(Debug)]
pub struct Phase {
    pub start: Instant,
    pub end: Instant,
    /// Ends the phase early. It publishes nothing.
    pub stop: AtomicBool,
}

#[derive(Debug, Default)]
pub struct Tally {
    pub append: Latencies,
    pub ack: Latencies,
    pub end_to_end: Latencies,
    pub errors: u64,
    pub first_error: Option<uringlog::Error>,
}

impl Tally {
    pub fn add(&mut self, other: Self) {
        self.append.add(&other.append);
        self.ack.add(&other.ack);
        self.errors += other.errors;
        self.first_error = self.first_error.take().or(other.first_error);
    }

    fn fail(&mut self, error: uringlog::Error, phase: &Phase) {
        if error.kind() != ErrorKind::SegmentTimeout {
            phase.stop.store(true, Ordering::Relaxed);
        }
        self.errors += 1;
        self.first_error.get_or_insert(error);
    }

    fn settle(&mut self, outcome: uringlog::Result<uringlog::Receipt>, latency: Duration, phase: &Phase) {
        match outcome {
            Ok(_) => self.ack.record(latency),
            Err(error) => self.fail(error, phase),
        }
    }
}

#[derive(Debug)]
pub struct Producer {
    id: u32,
    /// Messages appended, over all phases.
    pub sent: u64,
    messages: Messages,
}

impl Producer {
    pub fn new(id: u32, messages: Messages) -> Self {
        Self { id, sent: 0, messages }
    }

    pub fn run(&mut self, store: &Store, workload: &Workload, phase: &Phase) -> Tally {
        let mut tally = Tally::default();
        let mut window: VecDeque<(Ticket, Instant)> = VecDeque::with_capacity(workload.in_flight as usize);
        // Producers take the slots of one schedule in turn.
        let mut slot = u128::from(self.id);
        let mut now = Instant::now();
        loop {
            let over = now >= phase.end || phase.stop.load(Ordering::Relaxed);
            let must_wait = over || window.len() >= workload.in_flight as usize;
            if let Some((ticket, due)) = window.pop_front() {
                let ready = ticket.is_ready();
                if ready || must_wait {
                    let outcome = ticket.wait();
                    if !ready {
                        now = Instant::now();
                    }
                    tally.settle(outcome, now.saturating_duration_since(due), phase);
                    continue;
                }
                window.push_front((ticket, due));
            }
            if over {
                return tally;
            }

            let due = workload.rate.map(|rate| {
                phase.start + Duration::from_nanos((slot * 1_000_000_000 / u128::from(rate)) as u64)
            });
            if let Some(early) = due
                .and_then(|due| due.min(phase.end).checked_duration_since(now))
                .filter(|early| !early.is_zero())
            {
                match window.front() {
                    // The outcome is collected at the top of the loop.
                    Some((ticket, _)) => drop(ticket.wait_timeout(early.min(NAP))),
                    None => thread::sleep(early.min(NAP)),
                }
                now = Instant::now();
                continue;
            }
            slot += u128::from(workload.producers);
            let message = self.messages.make(self.id, self.sent);
            let began = Instant::now();
            let appended = store.append(message.flag(stamp(phase.start, due.unwrap_or(began))));
            now = Instant::now();
            match appended {
                Ok(ticket) => {
                    self.sent += 1;
                    tally.append.record(now - began);
                    window.push_back((ticket, due.unwrap_or(began)));
                }
                Err(error) => tally.fail(error, phase),
            }
        }
    }
}
