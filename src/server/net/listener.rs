//! Accepts connections until the server stops.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use futures::future::select_all;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinSet, spawn_local};
use tokio::time::sleep;

use super::connection;
use super::peer::{ConnectionId, Peer};
use super::service::Service;
use super::socket::Socket;
use super::transport::Transport;

/// The wait after a failed accept. Its usual cause is a lack of descriptors, which takes time to pass.
const RETRY_DELAY: Duration = Duration::from_millis(10);

/// The open connections of one service.
pub struct Connections<S> {
    transport: Rc<Transport>,
    service: Rc<S>,
    tasks: RefCell<JoinSet<()>>,
    last_id: Cell<ConnectionId>,
}

impl<S: Service> Connections<S> {
    pub fn new(transport: Rc<Transport>, service: Rc<S>) -> Self {
        spawn_local(Transport::close_stalled(Rc::downgrade(&transport)));
        Self { transport, service, tasks: RefCell::default(), last_id: Cell::new(0) }
    }

    /// Serves a connection until it ends or the transport is stopping, unless there are too many.
    pub fn add(&self, stream: TcpStream, address: SocketAddr, is_relayed: bool) {
        let transport = &self.transport;
        let mut tasks = self.tasks.borrow_mut();
        // Free the tasks of connections that have ended.
        while tasks.try_join_next().is_some() {}
        let limit = transport.max_connections;
        if transport.peers.count() >= limit {
            transport
                .warnings
                .warn(format_args!("refusing {address}: there are {limit} connections already"));
            return;
        }
        let Ok(socket) = Socket::new(stream, transport.on_ring) else { return };
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        self.last_id.update(|id| id + 1);
        let closing = transport.stopping.child_token();
        let peer = Rc::new(Peer::new(
            self.last_id.get(),
            address,
            is_relayed,
            transport.max_in_flight,
            &transport.memory,
            closing,
        ));
        transport.peers.insert(Rc::clone(&peer));
        tasks.spawn_local(connection::serve(Rc::clone(transport), Rc::clone(&self.service), peer, socket));
    }

    /// Waits until all connections have ended.
    pub async fn join(&self) {
        let mut tasks = self.tasks.take();
        while tasks.join_next().await.is_some() {}
    }
}

/// The next connection on any of the listeners, or `None` once the server is stopping.
pub async fn accept_any(listeners: &[TcpListener], transport: &Transport) -> Option<(TcpStream, SocketAddr)> {
    select_all(listeners.iter().map(|listener| Box::pin(accept(listener, transport)))).await.0
}

/// The next connection, or `None` once the server is stopping.
pub(super) async fn accept(listener: &TcpListener, transport: &Transport) -> Option<(TcpStream, SocketAddr)> {
    loop {
        match transport.stopping.run_until_cancelled(listener.accept()).await? {
            Ok(accepted) => return Some(accepted),
            Err(cause) => transport.warnings.warn(format_args!("cannot accept a connection: {cause}")),
        }
        transport.stopping.run_until_cancelled(sleep(RETRY_DELAY)).await;
    }
}
