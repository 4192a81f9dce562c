//! Taking connections, until the server is told to stop.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::connection;
use super::node::Node;
use super::peer::Peer;
use super::socket::Socket;

/// Returns when the server is stopping and all connections have ended.
pub async fn serve(node: &Rc<Node>, listener: TcpListener, on_ring: bool) {
    let mut tasks = JoinSet::new();
    let mut last_id = 0;
    while let Some((stream, address)) = accept(node, &listener).await {
        while tasks.try_join_next().is_some() {}
        if node.peers.borrow().len() >= node.args.max_connections as usize {
            node.warn(format_args!(
                "refusing {address}: there are {} connections already",
                node.args.max_connections
            ));
        } else if let Ok(socket) = Socket::new(stream, on_ring) {
            let address = SocketAddr::new(address.ip().to_canonical(), address.port());
            last_id += 1;
            let limit = node.args.max_in_flight as usize;
            let peer = Rc::new(Peer::new(last_id, address, limit, node.stopping.child_token()));
            node.peers.borrow_mut().insert(peer.id, Rc::clone(&peer));
            tasks.spawn_local(connection::serve(Rc::clone(node), peer, socket));
        }
    }
    drop(listener);
    while tasks.join_next().await.is_some() {}
}

/// `None` once the server is stopping.
pub async fn accept(node: &Node, listener: &TcpListener) -> Option<(TcpStream, SocketAddr)> {
    loop {
        match node.stopping.run_until_cancelled(listener.accept()).await? {
            Ok(accepted) => return Some(accepted),
            Err(cause) => node.warn(format_args!("cannot accept a connection: {cause}")),
        }
        node.pause(Duration::from_millis(10)).await;
    }
}
