//! What the transport needs from the code that answers requests.

use std::rc::Rc;

use super::peer::{ConnectionId, Permit};
use crate::rocketmq::remoting::frame::Frame;

pub trait Service: 'static {
    /// What the service keeps for each connection.
    type Session: Default;

    /// Starts on a frame. The connection reads its next frame when this returns, so anything that need not keep its
    /// order goes on in a task. The request counts as open until `permit` is dropped.
    async fn begin(self: &Rc<Self>, session: &Rc<Self::Session>, frame: Frame, permit: Permit);

    /// The connection will bring no more frames. This may be called twice.
    async fn disconnect(&self, connection: ConnectionId);
}
