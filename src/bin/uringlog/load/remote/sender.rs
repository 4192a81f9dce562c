//! One producer, on a connection of its own.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::Result;
use uringlog::remoting::client::{Client, check_success};
use uringlog::remoting::codes::request::SEND_V2;
use uringlog::remoting::frame::Frame;

use super::{GROUP, POLL_INTERVAL};
use crate::load::Workload;
use crate::load::consumer::stamp;
use crate::load::messages::{Messages, Parts};
use crate::load::producer::{Phase, Tally};
use crate::load::schedule::Schedule;

#[derive(Debug)]
pub struct Sender {
    id: u32,
    client: Client,
    messages: Messages,
    /// The length of the phases so far.
    elapsed: Duration,
    /// For each message sent, over all phases, whether it was acknowledged.
    pub acknowledged: Vec<bool>,
}

impl Sender {
    pub fn new(id: u32, client: Client, messages: Messages) -> Self {
        Self { id, client, messages, elapsed: Duration::ZERO, acknowledged: Vec::new() }
    }

    pub fn run(&mut self, workload: &Workload, phase: &Phase) -> Tally {
        let mut tally = Tally::default();
        if let Err(error) = self.send(workload, phase, &mut tally) {
            phase.stop.store(true, Ordering::Relaxed);
            tally.note_error(error);
        }
        tally
    }

    fn send(&mut self, workload: &Workload, phase: &Phase, tally: &mut Tally) -> Result<()> {
        let sent = self.acknowledged.len() as u64;
        let mut schedule = Schedule::of(workload, &self.messages, self.id, sent, self.elapsed);
        self.elapsed += phase.end - phase.start;
        let mut timeline = phase.timeline.recorder();
        // Each open request's message, when it was due, and the size of its body.
        let mut window: HashMap<i32, (usize, Instant, usize)> = HashMap::new();
        let mut is_owed = phase.has_time_for(schedule.as_ref());
        loop {
            let now = Instant::now();
            let due = schedule.as_ref().map_or(now, |schedule| phase.start + schedule.due);
            let over = phase.is_over(now, is_owed);
            let may_send = !over && window.len() < workload.in_flight as usize && !self.client.is_backed_up();
            if schedule.is_some() && (over || now >= phase.end) {
                tally.behind = tally.behind.max(phase.behind(due, now));
            }
            if may_send && due <= now {
                let number = self.acknowledged.len();
                let parts = self.messages.make(self.id, number as u64);
                let opaque = self.client.enqueue(request(parts, stamp(phase.start, due)));
                window.insert(opaque, (number, due, parts.body.len()));
                self.acknowledged.push(false);
                is_owed = false;
                if let Some(schedule) = &mut schedule {
                    schedule.advance();
                }
                continue;
            }
            if over && window.is_empty() {
                return Ok(());
            }
            let responses = self.client.exchange(if may_send {
                POLL_INTERVAL.min(due.min(phase.end) - now)
            } else {
                POLL_INTERVAL
            })?;
            let now = Instant::now();
            for response in responses {
                let Some((number, due, size)) = window.remove(&response.opaque) else { continue };
                tally.overrun = now.saturating_duration_since(phase.end);
                if let Err(error) = check_success(&response) {
                    tally.note_error(error.into());
                } else {
                    self.acknowledged[number] = true;
                    tally.ack.record(now - due);
                    timeline.record(now, now - due, 1);
                    tally.bytes += size as u64;
                }
            }
        }
    }
}

fn request(Parts { topic, queue, tag, key, body }: Parts<'_>, flag: i32) -> Frame {
    Frame::new(SEND_V2)
        .with("a", GROUP)
        .with("b", topic)
        .with("c", "TBW102")
        .with("d", 1)
        .with("e", queue)
        .with("f", 0)
        .with("g", jiff::Timestamp::now().as_millisecond())
        .with("h", flag)
        .with("i", format_args!("KEYS\x01{key}\x02TAGS\x01{tag}\x02WAIT\x01true\x02"))
        .with_body(body)
}
