//! The bound on the memory of all connections together.
//!
//! The limit is split into a buffer for each connection, and a budget for each use. So one use cannot crowd out another.
//! In a budget each connection has a small part of its own, and beyond that it draws on a part that all share.
//!
//! Invariant: a shared part is overdrawn by at most one grant, and somebody waits only while it is used up. Nobody waits
//! for a budget while holding some of it, so waiting ends once the holders have finished or been closed.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use tokio::sync::{Notify, oneshot};

/// Reads gain nothing from a longer buffer.
const MAX_BUFFER: usize = 128 << 10;
/// A request of up to this length arrives within seconds, or has stalled. So it does not wait behind longer ones.
pub(super) const MAX_MEDIUM: usize = 256 << 10;

#[derive(Debug)]
pub struct Memory {
    /// The length of a connection's input buffer.
    pub buffer: usize,
    /// For open requests that fit that buffer.
    pub(super) short_requests: Rc<Budget>,
    /// For the others of up to [`MAX_MEDIUM`] bytes, from when they have filled the buffer.
    pub(super) medium_requests: Rc<Budget>,
    /// The same for those that are longer still.
    pub(super) long_requests: Rc<Budget>,
    /// For responses, and for what a handler builds on the way to one.
    pub(super) responses: Rc<Budget>,
    /// For what the server remembers of a connection's groups.
    pub(super) memberships: Rc<Budget>,
}

impl Memory {
    pub fn new(limit: usize, connections: usize) -> Self {
        let sixteenth = limit / 16;
        let budget = |own: usize, shared: usize| {
            Rc::new(Budget {
                own: own * sixteenth / connections,
                shared: shared * sixteenth,
                ..Budget::default()
            })
        };
        Self {
            buffer: (3 * sixteenth / connections).min(MAX_BUFFER),
            short_requests: budget(1, 2),
            medium_requests: budget(0, 1),
            long_requests: budget(0, 3),
            responses: budget(1, 3),
            memberships: budget(1, 1),
        }
    }

    /// Whether anything waits for memory.
    pub(super) fn is_short(&self) -> bool {
        let budgets = [&self.short_requests, &self.medium_requests, &self.long_requests, &self.responses];
        budgets.map(|budget| budget.is_awaited()).contains(&true)
    }
}

#[derive(Debug, Default)]
pub(super) struct Budget {
    own: usize,
    shared: usize,
    /// What all connections hold beyond their own parts.
    used: Cell<usize>,
    waiting: RefCell<VecDeque<Waiter>>,
    serves_newest: Cell<bool>,
}

#[derive(Debug)]
struct Waiter {
    share: Rc<Share>,
    bytes: usize,
    grant: oneshot::Sender<Held>,
}

impl Budget {
    fn is_awaited(&self) -> bool {
        let mut waiting = self.waiting.borrow_mut();
        waiting.retain(|waiter| !waiter.grant.is_closed());
        !waiting.is_empty()
    }

    /// Serves the oldest and the newest in turn. So a newcomer need not wait until a crowd of stalled clients has been
    /// let in and closed again, and yet everyone's turn comes.
    fn serve_waiting(&self) {
        while self.used.get() < self.shared {
            let mut waiting = self.waiting.borrow_mut();
            let next = if self.serves_newest.get() { waiting.pop_back() } else { waiting.pop_front() };
            drop(waiting);
            let Some(Waiter { share, bytes, grant }) = next else { return };
            if !grant.is_closed() {
                self.serves_newest.update(|newest| !newest);
                // One thread runs both ends, so the receiver is still there.
                let _ = grant.send(share.hold(bytes));
            }
        }
    }
}

/// What one connection holds of a budget.
#[derive(Debug)]
pub(super) struct Share {
    budget: Rc<Budget>,
    held: Cell<usize>,
    freed: Notify,
}

impl Share {
    pub fn new(budget: &Rc<Budget>) -> Rc<Self> {
        Rc::new(Self { budget: Rc::clone(budget), held: Cell::new(0), freed: Notify::new() })
    }

    pub fn held(&self) -> usize {
        self.held.get()
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.budget.used.get() < self.budget.shared || self.has_own_room(bytes)
    }

    /// Whether it draws on the shared part while something waits for that.
    pub fn is_in_the_way(&self) -> bool {
        !self.has_own_room(0) && !self.budget.waiting.borrow().is_empty()
    }

    /// Waits for room, and takes it.
    pub async fn take(self: &Rc<Self>, bytes: usize) -> Held {
        if self.has_room(bytes) {
            return self.hold(bytes);
        }
        let (grant, granted) = oneshot::channel();
        self.budget.waiting.borrow_mut().push_back(Waiter { share: Rc::clone(self), bytes, grant });
        let own_room = async {
            while !self.has_own_room(bytes) {
                self.freed.notified().await;
            }
        };
        tokio::select! {
            biased;
            Ok(held) = granted => held,
            () = own_room => self.hold(bytes),
        }
    }

    /// Counts memory, whether or not there is room.
    pub fn hold(self: &Rc<Self>, bytes: usize) -> Held {
        let held = Held { share: Rc::clone(self), bytes: Cell::new(0) };
        held.resize(bytes);
        held
    }

    fn has_own_room(&self, bytes: usize) -> bool {
        self.held.get() + bytes <= self.budget.own
    }
}

/// Memory that counts until this is dropped.
#[derive(Debug)]
pub(super) struct Held {
    share: Rc<Share>,
    bytes: Cell<usize>,
}

impl Held {
    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    /// Changes the count, whether or not there is room.
    pub fn resize(&self, bytes: usize) {
        let Share { budget, held, freed } = &*self.share;
        let old_bytes = self.bytes.replace(bytes);
        let was_beyond = held.get().saturating_sub(budget.own);
        held.update(|held| held - old_bytes + bytes);
        budget.used.update(|used| used - was_beyond + held.get().saturating_sub(budget.own));
        if bytes < old_bytes {
            freed.notify_waiters();
            budget.serve_waiting();
        }
    }

    /// Changes the count if there is room, and returns whether there was.
    pub fn try_resize(&self, bytes: usize) -> bool {
        let has_room = bytes <= self.bytes() || self.share.has_room(bytes - self.bytes());
        if has_room {
            self.resize(bytes);
        }
        has_room
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[test]
fn waiters_are_served_from_both_ends_and_an_own_part_never_waits() {
    use futures::FutureExt;

    let budget = Rc::new(Budget { own: 10, shared: 100, ..Budget::default() });
    let [hog, small, oldest, middle, newest] = [(); 5].map(|()| Share::new(&budget));
    let mut held = hog.take(500).now_or_never().unwrap();
    let mut waiting = [&oldest, &middle, &newest].map(|share| Box::pin(share.take(200)));
    assert!(waiting.iter_mut().all(|take| take.now_or_never().is_none()));
    assert!(small.take(10).now_or_never().is_some() && small.take(11).now_or_never().is_none());
    assert!(hog.is_in_the_way() && !small.is_in_the_way());
    for turn in [0, 2, 1] {
        drop(held);
        assert_eq!(budget.used.get(), 190);
        held = (&mut waiting[turn]).now_or_never().unwrap();
    }
    drop(held);
    assert!(budget.used.get() == 0 && !budget.is_awaited());
}
