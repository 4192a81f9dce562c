//! The server's own requests to clients that await a response.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::rocketmq::remoting::frame::Frame;
use crate::server::net::{ConnectionId, Peer};

/// A broker waits as long.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Calls {
    /// By the connection, and the number that the response repeats.
    open: RefCell<HashMap<(ConnectionId, i32), oneshot::Sender<Frame>>>,
    last: Cell<i32>,
}

impl Calls {
    /// `None` if the client is slow to read, leaves, or does not answer in time.
    pub async fn call(&self, peer: &Peer, request: Frame) -> Option<Frame> {
        self.last.update(|last| last.wrapping_add(1));
        let key = (peer.id, self.last.get());
        if !peer.try_send(Frame { opaque: key.1, ..request }) {
            return None;
        }
        let (sender, response) = oneshot::channel();
        self.open.borrow_mut().insert(key, sender);
        let response = peer.closing.run_until_cancelled(timeout(TIMEOUT, response)).await;
        self.open.borrow_mut().remove(&key);
        response?.ok()?.ok()
    }

    /// Takes a client's response. One that nobody awaits is dropped.
    pub fn answer(&self, connection: ConnectionId, response: Frame) {
        if let Some(sender) = self.open.borrow_mut().remove(&(connection, response.opaque)) {
            drop(sender.send(response));
        }
    }
}
