//! A producer on each node that takes appends, and a consumer on each node. They judge all that they see.
//!
//! Retention deletes most messages. But if one were lost or changed, another would be seen in its place in the queue.

use std::collections::{BTreeMap, VecDeque};

use super::host::{HOUR_MS, KEPT_SEGMENTS};
use super::workers::Workers;
use crate::clock::Clock;
use crate::tests::support::SEGMENT;
use crate::{ErrorKind, Message, Reader, Start, Store, Ticket};

const IN_FLIGHT: usize = 4;
const TIMERS: u64 = 3;

#[derive(Default)]
pub struct Clients {
    on_nodes: BTreeMap<u64, OnNode>,
    /// The number of the message at each queue offset.
    seen: BTreeMap<u64, u64>,
    sent: u64,
    pub workers: Workers,
    pub acknowledged: u64,
    /// The end of the last append that was acknowledged.
    pub end: u64,
}

struct OnNode {
    store: Store,
    reader: Option<Reader>,
    tickets: VecDeque<(u64, Ticket)>,
}

fn body(number: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(number);
    let mut body = vec![0; rng.usize(8..900)];
    rng.fill(&mut body);
    body[..8].copy_from_slice(&number.to_be_bytes());
    body
}

impl Clients {
    pub fn attach(&mut self, node: u64, store: &Store) {
        self.workers.forget(node);
        self.on_nodes.insert(node, OnNode { store: store.clone(), reader: None, tickets: VecDeque::new() });
    }

    /// One step on each node. It never waits.
    pub fn step(&mut self, sends: bool) {
        let mut on_nodes = std::mem::take(&mut self.on_nodes);
        on_nodes
            .retain(|&node, on| on.store.check_writable().inspect_err(|_| self.workers.forget(node)).is_ok());
        for (&node, on) in &mut on_nodes {
            self.produce(node, on, sends);
            self.consume(node, on);
            self.workers.step(node, &on.store, sends);
            let stats = on.store.stats();
            // Damage may have taken the end of this node's log, after retention has taken its start.
            let kept = stats.written.0.max(self.end).saturating_sub(stats.min_offset.0);
            let has_enough = stats.min_offset.0 == 0 || kept == 0 || kept > KEPT_SEGMENTS / 2 * SEGMENT;
            assert!(has_enough, "node {node} has let messages expire early: {kept} bytes are left");
        }
        self.on_nodes = on_nodes;
    }

    fn produce(&mut self, node: u64, on: &mut OnNode, sends: bool) {
        while let Some((number, ticket)) = on.tickets.pop_front() {
            if !ticket.is_ready() {
                on.tickets.push_front((number, ticket));
                break;
            }
            let Ok(receipt) = ticket.wait() else { continue };
            self.acknowledged += 1;
            self.end = self.end.max(receipt.end.0);
            if let Some(offset) = receipt.queue_offset {
                self.note(node, offset.0, number, receipt.store_ms);
            }
        }
        if sends && on.tickets.len() < IN_FLIGHT {
            let body = body(self.sent);
            let mut message = Message::new("t", &body).key("k");
            if self.sent < TIMERS {
                message = message.deliver_at_ms(Clock::default().now_ms() + 23 * HOUR_MS);
            }
            if let Ok(ticket) = on.store.try_append(message) {
                on.tickets.push_back((self.sent, ticket));
                self.sent += 1;
            }
        }
    }

    fn consume(&mut self, node: u64, on: &mut OnNode) {
        if on.reader.is_none() {
            on.reader = on.store.reader("t", 0, Start::Latest).ok();
        }
        while let Some(reader) = &mut on.reader {
            match reader.try_next() {
                Ok(None) => return,
                Ok(Some(record)) => {
                    let number = u64::from_be_bytes(*record.body().first_chunk().unwrap());
                    assert!(number >= TIMERS, "node {node} shows a timed message early");
                    assert!(record.body() == body(number), "node {node} has changed message {number}");
                    self.note(node, record.queue_offset().0, number, record.store_ms());
                }
                Err(error) => {
                    use ErrorKind::*;
                    assert!(matches!(error.kind(), OutOfRange | Damaged | Closed | Failed | Io), "{error}");
                    on.reader = None;
                }
            }
        }
    }

    fn note(&mut self, node: u64, offset: u64, number: u64, store_ms: i64) {
        let first = *self.seen.entry(offset).or_insert(number);
        assert!(first == number, "message {first} is lost: node {node} has {number} at its offset, {offset}");
        assert!(store_ms < Clock::default().now_ms() + HOUR_MS, "node {node} shows a time that is ahead");
    }
}
