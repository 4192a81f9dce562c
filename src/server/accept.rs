//! The server's life: taking connections and running the background tasks, until it is told to stop.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::node::Node;
use super::peer::Peer;
use super::requests::Reply;
use super::socket::Socket;
use super::{connection, metrics, positions, routes, transactions};

/// How often positions and new topics are saved.
const SAVE_EVERY: Duration = Duration::from_secs(1);
/// How long stopping waits for positions to be saved.
const LAST_SAVE: Duration = Duration::from_secs(10);

pub async fn serve(
    node: &Rc<Node>,
    listener: TcpListener,
    scrapes: Option<TcpListener>,
    on_ring: bool,
) -> Result<()> {
    let mut tasks = JoinSet::new();
    tasks.spawn_local(keep_house(Rc::clone(node)));
    tasks.spawn_local(transactions::keep_asking(Rc::clone(node)));
    scrapes.map(|scrapes| tasks.spawn_local(metrics::serve(Rc::clone(node), scrapes)));
    for name_server in &node.args.namesrv {
        tasks.spawn_local(routes::keep_registered(Rc::clone(node), name_server.clone()));
    }
    while let Some((stream, address)) = accept(node, &listener).await {
        while tasks.try_join_next().is_some() {}
        if node.peers.borrow().len() >= node.args.max_connections as usize {
            node.warn(format_args!(
                "refusing {address}: there are {} connections already",
                node.args.max_connections
            ));
        } else if let Ok(socket) = Socket::new(stream, on_ring) {
            let address = SocketAddr::new(address.ip().to_canonical(), address.port());
            let peer =
                Rc::new(Peer::new(address, node.args.max_in_flight as usize, node.stopping.child_token()));
            node.peers.borrow_mut().push(Rc::clone(&peer));
            tasks.spawn_local(connection::serve(Rc::clone(node), peer, socket));
        }
    }
    drop(listener);
    while tasks.join_next().await.is_some() {}
    let began = Instant::now();
    save(node, || began.elapsed() < LAST_SAVE).await.map_err(|refusal| anyhow!(refusal.remark))?;
    if let unsaved @ 1.. = node.positions.unsaved() {
        tracing::warn!(
            "{unsaved} positions were not saved in time; their groups will get some messages again"
        );
    }
    Ok(())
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

async fn keep_house(node: Rc<Node>) {
    while node.pause(SAVE_EVERY).await {
        node.locks.expire();
        save(&node, || !node.stopping.is_cancelled())
            .await
            .unwrap_or_else(|refusal| node.warn(refusal.remark));
    }
}

async fn save(node: &Node, goes_on: impl Fn() -> bool) -> Reply<()> {
    node.topics.save().await.and(positions::save(node, goes_on).await)
}
