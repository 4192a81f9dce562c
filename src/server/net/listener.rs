//! Accepts connections until the server stops.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use futures::future::select_all;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::connection;
use super::peer::Peer;
use super::service::Service;
use super::socket::Socket;
use super::transport::Transport;

/// The wait after a failed accept. Its usual cause is a lack of descriptors, which takes time to pass.
const RETRY_DELAY: Duration = Duration::from_millis(10);

/// Returns when the server is stopping and all connections have ended.
pub async fn serve(listeners: Vec<TcpListener>, transport: Rc<Transport>, service: Rc<impl Service>) {
    let mut connections = JoinSet::new();
    let mut last_id = 0;
    while let Some((stream, address)) = accept_any(&listeners, &transport).await {
        // Free the tasks of connections that have ended.
        while connections.try_join_next().is_some() {}
        let limit = transport.max_connections;
        if transport.peers.count() >= limit {
            transport
                .warnings
                .warn(format_args!("refusing {address}: there are {limit} connections already"));
            continue;
        }
        let Ok(socket) = Socket::new(stream, transport.on_ring) else { continue };
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        last_id += 1;
        let closing = transport.stopping.child_token();
        let peer = Rc::new(Peer::new(last_id, address, transport.max_in_flight, closing));
        transport.peers.insert(Rc::clone(&peer));
        connections.spawn_local(connection::serve(Rc::clone(&transport), Rc::clone(&service), peer, socket));
    }
    drop(listeners);
    while connections.join_next().await.is_some() {}
}

async fn accept_any(listeners: &[TcpListener], transport: &Transport) -> Option<(TcpStream, SocketAddr)> {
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
