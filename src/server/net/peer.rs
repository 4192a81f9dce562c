//! One client: what waits to be sent to it, and how much memory it holds.
//!
//! Invariant: open requests and unsent responses together pass the limit by one request and one response at most,
//! apart from the short answers that open requests are still owed.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;

use tokio::sync::{Mutex, MutexGuard, Notify};
use tokio_util::sync::CancellationToken;

use super::frame::Frame;
use super::groups::Roles;
use super::members::ConnectionId;

/// What a request costs beyond its bytes: its task, and its reader if it is a pull.
const REQUEST_OVERHEAD: usize = 2 << 10;
const FIELD_OVERHEAD: usize = 48;

#[derive(Debug)]
pub struct Peer {
    pub id: ConnectionId,
    pub address: SocketAddr,
    pub roles: RefCell<Roles>,
    /// Cancelled when no more requests will be taken.
    pub closing: CancellationToken,
    /// Tells the writer to look at the outbox.
    pub posted: Notify,
    /// Held by a request that reads or updates a position, so that those take effect in the order they came.
    pub position_order: Mutex<()>,
    /// Held by a request while it has a copy of a stored message, so that there is one such copy at most.
    pub copying: Mutex<()>,
    outbox: RefCell<Vec<u8>>,
    limit: usize,
    open: Cell<usize>,
    /// The outbox, and what the writer has taken from it and not yet written. `None` once nothing can be sent.
    unsent: Cell<Option<usize>>,
    freed: Notify,
    turn: Mutex<()>,
}

/// A request's part of its peer's limit.
#[derive(Debug)]
pub struct Share {
    pub peer: Rc<Peer>,
    bytes: Cell<usize>,
}

impl Peer {
    pub fn new(id: ConnectionId, address: SocketAddr, limit: usize, closing: CancellationToken) -> Self {
        Self {
            id,
            address,
            closing,
            limit: limit.max(1),
            roles: RefCell::default(),
            posted: Notify::new(),
            position_order: Mutex::new(()),
            copying: Mutex::new(()),
            outbox: RefCell::default(),
            open: Cell::new(0),
            unsent: Cell::new(Some(0)),
            freed: Notify::new(),
            turn: Mutex::new(()),
        }
    }

    /// Waits until a request, which took `len` bytes on the wire, may begin.
    pub async fn admit(self: &Rc<Self>, request: &Frame, len: usize) -> Share {
        self.until(|| self.open.get() + self.unsent.get().unwrap_or(0) < self.limit).await;
        let share = Share { peer: Rc::clone(self), bytes: Cell::new(0) };
        share.grow(len + REQUEST_OVERHEAD + request.fields.iter().len() * FIELD_OVERHEAD);
        share
    }

    /// Waits until a large response may be made. Only the holder of the guard makes one. `None` if the peer is gone.
    pub async fn room(&self) -> Option<MutexGuard<'_, ()>> {
        let turn = self.turn.lock().await;
        self.until(|| !self.is_backed_up()).await;
        self.unsent.get().map(|_| turn)
    }

    pub async fn answered(&self) {
        self.until(|| self.open.get() == 0).await;
    }

    pub fn send(&self, frame: &Frame) {
        let Some(unsent) = self.unsent.get() else { return };
        let mut outbox = self.outbox.borrow_mut();
        let before = outbox.len();
        frame.encode(&mut outbox);
        self.unsent.set(Some(unsent + outbox.len() - before));
        self.posted.notify_one();
    }

    /// Sends a request of our own, unless the peer is not keeping up. Returns whether it did.
    pub fn tell(&self, request: Frame) -> bool {
        let can = !self.is_backed_up() && !self.closing.is_cancelled();
        if can {
            self.send(&request.one_way());
        }
        can
    }

    pub fn take_outbox(&self) -> Vec<u8> {
        self.outbox.take()
    }

    pub fn note_written(&self, len: usize) {
        self.unsent.update(|unsent| unsent.map(|unsent| unsent - len));
        self.freed.notify_waiters();
    }

    pub fn hang_up(&self) {
        self.closing.cancel();
        self.unsent.set(None);
        self.outbox.take();
        self.freed.notify_waiters();
    }

    pub fn is_gone(&self) -> bool {
        self.unsent.get().is_none()
    }

    fn is_backed_up(&self) -> bool {
        self.unsent.get().is_some_and(|unsent| unsent > self.limit / 4)
    }

    async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            self.freed.notified().await;
        }
    }
}

impl Share {
    pub fn grow(&self, more: usize) {
        self.bytes.update(|bytes| bytes + more);
        self.peer.open.update(|open| open + more);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.peer.open.update(|open| open - self.bytes.get());
        self.peer.freed.notify_waiters();
    }
}
