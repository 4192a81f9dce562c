//! One connection as requests see it: the bytes that wait to be sent, and the bound on its memory.
//!
//! Invariant: open requests and unsent responses together exceed the limit by at most one request and one large
//! response, apart from the short responses that open requests have yet to get.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;

use tokio::sync::{Mutex, MutexGuard, Notify};
use tokio_util::sync::CancellationToken;

use crate::remoting::frame::Frame;

/// What a request costs beyond its bytes: its task, and its reader if it is a pull.
const REQUEST_OVERHEAD: usize = 2 << 10;
/// What each field of a request's header costs beyond its bytes.
const FIELD_OVERHEAD: usize = 48;

/// Names a connection. No two get the same.
pub type ConnectionId = u64;

#[derive(Debug)]
pub struct Peer {
    pub id: ConnectionId,
    pub address: SocketAddr,
    /// Cancelled when no more requests will be read.
    pub closing: CancellationToken,
    /// Wakes the connection's writing half, which is called the writer here.
    pub(super) has_output: Notify,
    /// Encoded frames that the writer has not taken yet.
    outbox: RefCell<Vec<u8>>,
    /// The bound on `request_bytes` and `unsent_bytes` together: the setting `max_in_flight`.
    limit: usize,
    /// The sum of all permits.
    request_bytes: Cell<usize>,
    /// The outbox, and what the writer has taken from it and not yet written. `None` once nothing can be sent.
    unsent_bytes: Cell<Option<usize>>,
    /// Notified when either count falls.
    memory_freed: Notify,
    /// Held by the one request that is building a response with stored messages in it.
    large_response: Mutex<()>,
}

/// The memory of one open request, which counts against its connection's limit until this is dropped.
#[derive(Debug)]
pub struct Permit {
    peer: Rc<Peer>,
    bytes: Cell<usize>,
}

impl Peer {
    pub(super) fn new(
        id: ConnectionId,
        address: SocketAddr,
        limit: usize,
        closing: CancellationToken,
    ) -> Self {
        Self {
            id,
            address,
            closing,
            limit: limit.max(1),
            has_output: Notify::new(),
            outbox: RefCell::default(),
            request_bytes: Cell::new(0),
            unsent_bytes: Cell::new(Some(0)),
            memory_freed: Notify::new(),
            large_response: Mutex::new(()),
        }
    }

    /// Waits until the connection is below its limit, so that a request of `len` bytes on the wire may begin.
    pub(super) async fn admit(self: &Rc<Self>, request: &Frame, len: usize) -> Permit {
        self.wait_until(|| self.request_bytes.get() + self.unsent_bytes.get().unwrap_or(0) < self.limit)
            .await;
        let permit = Permit { peer: Rc::clone(self), bytes: Cell::new(0) };
        permit.grow(len + REQUEST_OVERHEAD + request.fields.iter().len() * FIELD_OVERHEAD);
        permit
    }

    /// Waits until a large response may be built. The guard keeps other requests from building one meanwhile.
    /// `None` if nothing can be sent any more.
    pub async fn reserve_large_response(&self) -> Option<MutexGuard<'_, ()>> {
        let guard = self.large_response.lock().await;
        self.wait_until(|| !self.is_backed_up()).await;
        if self.is_gone() { None } else { Some(guard) }
    }

    /// Waits until no request is open.
    pub(super) async fn all_answered(&self) {
        self.wait_until(|| self.request_bytes.get() == 0).await;
    }

    /// Queues a frame for the writer. If the connection is gone, the frame is dropped.
    pub fn send(&self, frame: &Frame) {
        let Some(unsent) = self.unsent_bytes.get() else { return };
        let mut outbox = self.outbox.borrow_mut();
        let before = outbox.len();
        debug_assert!(before <= unsent, "the outbox counts as unsent");
        frame.encode(&mut outbox);
        self.unsent_bytes.set(Some(unsent + outbox.len() - before));
        self.has_output.notify_one();
    }

    /// Sends a one-way request of our own, unless the client is slow to read or is leaving. Returns whether it did.
    pub fn try_send_one_way(&self, request: Frame) -> bool {
        if self.is_backed_up() || self.closing.is_cancelled() {
            return false;
        }
        self.send(&request.one_way());
        true
    }

    pub(super) fn take_outbox(&self) -> Vec<u8> {
        self.outbox.take()
    }

    /// Records that `len` bytes from the outbox have been written to the socket.
    pub(super) fn mark_written(&self, len: usize) {
        if let Some(unsent) = self.unsent_bytes.get() {
            self.unsent_bytes.set(Some(unsent - len));
        }
        self.memory_freed.notify_waiters();
    }

    /// Drops what is unsent, and all that would be sent from now on.
    pub(super) fn hang_up(&self) {
        self.closing.cancel();
        self.unsent_bytes.set(None);
        self.outbox.take();
        self.memory_freed.notify_waiters();
    }

    pub fn is_gone(&self) -> bool {
        self.unsent_bytes.get().is_none()
    }

    /// Whether the client is so slow to read that unsent bytes take over a quarter of the limit.
    fn is_backed_up(&self) -> bool {
        self.unsent_bytes.get().is_some_and(|unsent| unsent > self.limit / 4)
    }

    async fn wait_until(&self, condition: impl Fn() -> bool) {
        while !condition() {
            self.memory_freed.notified().await;
        }
    }
}

impl Permit {
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Counts more memory for this request. It does not wait.
    pub fn grow(&self, more: usize) {
        self.bytes.update(|bytes| bytes + more);
        self.peer.request_bytes.update(|bytes| bytes + more);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.peer.request_bytes.update(|bytes| bytes - self.bytes.get());
        self.peer.memory_freed.notify_waiters();
    }
}
