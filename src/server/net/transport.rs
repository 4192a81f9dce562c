//! What all connections share: their limits, and the list of those that are open.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::memory::Memory;
use super::pacer::Pacer;
use super::peer::{ConnectionId, Peer};
use super::tls::TlsAcceptor;
use super::warnings::Warnings;

#[derive(Debug)]
pub struct Transport {
    pub max_connections: usize,
    pub max_frame_size: usize,
    pub max_in_flight: usize,
    pub memory: Memory,
    pub idle_timeout: Duration,
    pub tls: TlsAcceptor,
    /// Whether sockets use io_uring, not epoll.
    pub on_ring: bool,
    pub peers: Rc<Peers>,
    /// Paces the handling of large amounts of input.
    pub input_pacer: Rc<Pacer>,
    pub stopping: CancellationToken,
    pub warnings: Warnings,
}

/// How often connections are asked to make way while memory is short.
const SWEEP_INTERVAL: Duration = Duration::from_millis(250);

impl Transport {
    /// Keeps stalled clients from starving the others of memory, for as long as the transport is there.
    pub(super) async fn close_stalled(this: Weak<Self>) {
        let mut due = Instant::now();
        while let Some(transport) = this.upgrade() {
            // A sweep is late if this thread has not run, and then no client could get on either.
            let pause = due.elapsed();
            due += pause + SWEEP_INTERVAL;
            for peer in transport.peers.0.borrow().values() {
                peer.receiving.excuse(pause);
                peer.sending.excuse(pause);
            }
            if transport.memory.is_short() {
                for peer in transport.peers.0.borrow().values().filter(|peer| peer.make_way()) {
                    let address = peer.address;
                    transport.warnings.warn(format_args!(
                        "closing the connection from {address}: it has stalled, and others need its memory"
                    ));
                    peer.hang_up();
                }
            }
            drop(transport);
            tokio::time::sleep(SWEEP_INTERVAL).await;
        }
    }
}

/// The open connections.
#[derive(Debug, Default)]
pub struct Peers(RefCell<HashMap<ConnectionId, Rc<Peer>>>);

impl Peers {
    pub fn count(&self) -> usize {
        self.0.borrow().len()
    }

    pub fn get(&self, id: ConnectionId) -> Option<Rc<Peer>> {
        self.0.borrow().get(&id).cloned()
    }

    #[cfg(feature = "replication")]
    pub fn close_encrypted(&self) {
        self.0
            .borrow()
            .values()
            .filter(|peer| peer.is_encrypted.get())
            .for_each(|peer| peer.closing.cancel());
    }

    pub(super) fn insert(&self, peer: Rc<Peer>) {
        let previous = self.0.borrow_mut().insert(peer.id, peer);
        debug_assert!(previous.is_none(), "no two connections have the same id");
    }

    pub(super) fn remove(&self, id: ConnectionId) {
        self.0.borrow_mut().remove(&id);
    }
}
