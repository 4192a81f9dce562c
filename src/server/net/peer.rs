//! One connection as requests see it: the bytes that wait to be sent, and the bounds on its memory.
//!
//! Invariant: open requests and unsent responses together exceed the connection's limit by at most one request and one
//! large response, apart from the short responses that open requests have yet to get. All count in [`Memory`] too.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;

use tokio::sync::{Mutex, MutexGuard, Notify};
use tokio_util::sync::CancellationToken;

use super::memory::{Held, MAX_MEDIUM, Memory, Share};
use super::pace::Pace;
use crate::rocketmq::remoting::frame::{Frame, Size};

/// What a request costs beyond its bytes: its task, and its reader if it is a pull.
const REQUEST_OVERHEAD: usize = 2 << 10;
/// What each field of a request's header costs beyond its bytes, and the fewest bytes that a field has.
const FIELD_OVERHEAD: usize = 48;
const MIN_FIELD: usize = 6;
/// Short frames are gathered into chunks of about this length. A longer body is a chunk of its own, and is not copied.
const CHUNK: usize = 128 << 10;

/// Names a connection. No two get the same.
pub type ConnectionId = u64;

#[derive(Debug)]
pub struct Peer {
    pub id: ConnectionId,
    pub address: SocketAddr,
    /// Whether another node has passed the connection on.
    pub is_relayed: bool,
    pub is_encrypted: Cell<bool>,
    /// Cancelled when no more requests will be read.
    pub closing: CancellationToken,
    /// Cancelled when nothing can be sent any more.
    pub(super) gone: CancellationToken,
    /// Notified when others need the memory of the requests that wait for a message.
    pub in_the_way: Notify,
    /// Wakes the connection's writing half, which is called the writer here.
    pub(super) has_output: Notify,
    /// How a long request comes in, and how responses go out.
    pub(super) receiving: Pace,
    pub(super) sending: Pace,
    /// Encoded frames that the writer has not taken yet, in chunks.
    outbox: RefCell<Vec<Vec<u8>>>,
    /// The bound on open requests and unsent responses together: the setting `max_in_flight`.
    limit: usize,
    /// The length up to which a request is a short one.
    buffer: usize,
    short_requests: Rc<Share>,
    medium_requests: Rc<Share>,
    long_requests: Rc<Share>,
    responses: Rc<Share>,
    /// The outbox, and what the writer has taken from it and not yet written.
    unsent: Held,
    memberships: Held,
    /// Notified when a request has ended, or a response has been written.
    memory_freed: Notify,
    /// Held by the one request that is building a large response.
    large_response: Mutex<()>,
}

/// The memory of one open request, which counts until this is dropped.
#[derive(Debug)]
pub struct Permit {
    peer: Rc<Peer>,
    request: Held,
    reserved: RefCell<Option<Held>>,
}

impl Peer {
    pub(super) fn new(
        id: ConnectionId,
        address: SocketAddr,
        is_relayed: bool,
        limit: usize,
        memory: &Memory,
        closing: CancellationToken,
    ) -> Self {
        let responses = Share::new(&memory.responses);
        Self {
            id,
            address,
            is_relayed,
            is_encrypted: Cell::new(false),
            closing,
            gone: CancellationToken::new(),
            in_the_way: Notify::new(),
            has_output: Notify::new(),
            receiving: Pace::default(),
            sending: Pace::default(),
            outbox: RefCell::default(),
            limit: limit.max(1),
            buffer: memory.buffer,
            short_requests: Share::new(&memory.short_requests),
            medium_requests: Share::new(&memory.medium_requests),
            long_requests: Share::new(&memory.long_requests),
            unsent: responses.hold(0),
            responses,
            memberships: Share::new(&memory.memberships).hold(0),
            memory_freed: Notify::new(),
            large_response: Mutex::new(()),
        }
    }

    /// Waits until there is room for a request of this size, however many fields it has, and for a short response.
    pub(super) async fn admit(self: &Rc<Self>, size: Size) -> Permit {
        self.wait_until(|| self.request_bytes() + self.unsent.bytes() < self.limit).await;
        drop(self.responses.take(0).await);
        let share = match size.len {
            len if len <= self.buffer => &self.short_requests,
            ..=MAX_MEDIUM => &self.medium_requests,
            _ => &self.long_requests,
        };
        let request = share.take(cost(size, size.header_len / MIN_FIELD)).await;
        Permit { peer: Rc::clone(self), request, reserved: RefCell::new(None) }
    }

    /// Waits until the client has taken most of its responses. The guard keeps other requests from building a large one
    /// meanwhile. `None` if nothing can be sent any more.
    pub async fn take_turn(&self) -> Option<MutexGuard<'_, ()>> {
        let guard = self.large_response.lock().await;
        self.wait_until(|| !self.is_backed_up()).await;
        if self.is_gone() { None } else { Some(guard) }
    }

    /// Counts this many bytes for the connection's groups from now on, if there is room. Returns whether there was.
    pub fn try_keep_memberships(&self, bytes: usize) -> bool {
        self.memberships.try_resize(bytes)
    }

    /// Waits until no request is open.
    pub(super) async fn all_answered(&self) {
        self.wait_until(|| self.request_bytes() == 0).await;
    }

    /// Queues a frame for the writer. If the connection is gone, the frame is dropped.
    pub fn send(&self, frame: Frame) {
        if self.is_gone() {
            return;
        }
        let mut outbox = self.outbox.borrow_mut();
        let mut chunk = outbox.pop_if(|last| last.len() < CHUNK).unwrap_or_default();
        let before = chunk.len();
        frame.encode_head(&mut chunk);
        self.unsent.resize(self.unsent.bytes() + chunk.len() - before + frame.body.len());
        if frame.body.len() < CHUNK {
            chunk.extend(&frame.body);
            outbox.push(chunk);
        } else {
            outbox.extend([chunk, frame.body]);
        }
        self.has_output.notify_one();
    }

    /// Sends a request of our own, unless the client is slow to read or is leaving, or memory is short.
    /// Returns whether it did.
    pub fn try_send(&self, request: Frame) -> bool {
        let has_room = request.body.is_empty() || self.responses.has_room(request.body.len());
        if self.is_backed_up() || !has_room || self.closing.is_cancelled() {
            return false;
        }
        self.send(request);
        true
    }

    pub(super) fn take_outbox(&self) -> Vec<Vec<u8>> {
        self.outbox.take()
    }

    /// Records that `len` bytes from the outbox have been written to the socket.
    pub(super) fn mark_written(&self, len: usize) {
        self.unsent.resize(self.unsent.bytes().saturating_sub(len));
        self.memory_freed.notify_waiters();
    }

    /// Drops what is unsent, and all that would be sent from now on.
    pub(super) fn hang_up(&self) {
        self.closing.cancel();
        self.gone.cancel();
        self.outbox.take();
        self.mark_written(usize::MAX);
    }

    /// Gives up memory that others wait for. Returns true if that takes closing the connection, whose client has stalled.
    pub(super) fn make_way(&self) -> bool {
        let holds_up_long = self.medium_requests.is_in_the_way() || self.long_requests.is_in_the_way();
        let holds_up_requests = holds_up_long || self.short_requests.is_in_the_way();
        if holds_up_requests {
            self.in_the_way.notify_waiters();
        }
        // A request stays open for as long as its response finds no room.
        let holds_up_any = holds_up_requests || self.responses.is_in_the_way();
        !self.is_gone()
            && (holds_up_long && self.receiving.has_stalled() || holds_up_any && self.sending.has_stalled())
    }

    pub fn is_gone(&self) -> bool {
        self.gone.is_cancelled()
    }

    fn request_bytes(&self) -> usize {
        self.short_requests.held() + self.medium_requests.held() + self.long_requests.held()
    }

    /// Whether the client is so slow to read that unsent bytes take over a quarter of the limit.
    fn is_backed_up(&self) -> bool {
        self.unsent.bytes() > self.limit / 4
    }

    async fn wait_until(&self, condition: impl Fn() -> bool) {
        while !condition() {
            self.memory_freed.notified().await;
        }
    }
}

fn cost(size: Size, fields: usize) -> usize {
    size.len + REQUEST_OVERHEAD + fields * FIELD_OVERHEAD
}

impl Permit {
    pub fn peer(&self) -> &Rc<Peer> {
        &self.peer
    }

    /// Gives back what the request does not need, now that its fields are known.
    pub(super) fn settle(&self, size: Size, request: &Frame) {
        self.request.resize(cost(size, request.fields.iter().len()));
    }

    /// Counts more memory for this request if there is room, or if it is little. Returns whether it did.
    pub fn try_grow(&self, more: usize) -> bool {
        let bytes = self.request.bytes() + more;
        if more <= REQUEST_OVERHEAD {
            self.request.resize(bytes);
        }
        self.request.try_resize(bytes)
    }

    /// Waits for room for a response, or for a copy, of this length. That replaces what the request had reserved.
    pub async fn reserve(&self, bytes: usize) {
        self.reserved.take();
        let held = self.peer.responses.take(bytes).await;
        self.reserved.replace(Some(held));
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.peer.memory_freed.notify_waiters();
    }
}
