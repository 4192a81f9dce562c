//! `serve`: RocketMQ's remoting protocol in front of a store.
//!
//! It is a part of the binary, so it can use only the library's public API. One thread runs every connection,
//! and hands whatever may wait for the disk to others.

mod args;
pub mod codes;
mod connection;
pub mod frame;
mod groups;
mod locks;
mod lookup;
mod metrics;
mod node;
mod parcel;
mod peer;
mod positions;
mod pull;
mod requests;
mod retry;
mod routes;
mod send;
mod socket;
mod tls;
mod topics;
mod transactions;

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use uringlog::{IoBackend, Message, Options, Store};

use crate::{Usage, invalid_is_usage, terminal};
pub use args::ServeArgs;
use node::Node;
use peer::Peer;
use requests::Reply;
use socket::{Runtime, Socket};
use tls::Tls;
pub use topics::copy_topics;

/// How often positions and new topics are saved.
const SAVE_EVERY: Duration = Duration::from_secs(1);
/// How long stopping waits for positions to be saved.
const LAST_SAVE: Duration = Duration::from_secs(10);
/// Descriptors that connections must leave to the store, to its readers and to scrapers.
const SPARE_DESCRIPTORS: u64 = 128;

pub fn run(mut args: ServeArgs, base: Options) -> Result<()> {
    let tls = Tls::load(&args.tls)?;
    args.namesrv = args
        .namesrv
        .iter()
        .flat_map(|list| list.split(';'))
        .map(str::trim)
        .filter(|it| !it.is_empty())
        .map(String::from)
        .collect();
    check(&args)?;
    args.max_connections = fit_descriptors(args.max_connections)?;
    let (listener, scrapes) = (listen(args.listen)?, args.metrics.map(listen).transpose()?);
    let (local, metrics) =
        (listener.local_addr()?, scrapes.as_ref().map(std::net::TcpListener::local_addr).transpose()?);
    let address = args.advertise.unwrap_or(local);
    if !local.ip().is_loopback() && !tls.authenticates {
        tracing::warn!(
            "anyone who can reach {local} can read and write every topic; --tls-client-ca lets in only clients with a certificate"
        );
    }

    let options = args.store.apply(base).store_host(address);
    let max_body = options.get_max_message_size();
    let store = Store::open(&args.dir, options).map_err(invalid_is_usage)?;
    // The store has tried the ring's operations already.
    let runtime =
        match (store.stats().io == Some(IoBackend::Uring)).then(|| Runtime::ring(args.max_connections)) {
            Some(Err(cause)) if args.store.io != Some(IoBackend::Uring) => {
                tracing::warn!("io_uring is unavailable for the network ({cause}); falling back to epoll");
                Runtime::plain()?
            }
            Some(ring) => ring.context("cannot set up io_uring for the network")?,
            None => Runtime::plain()?,
        };
    let node = Rc::new(Node::new(args, store.clone(), max_body, address, tls)?);
    let served = runtime.block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let stopping = node.stopping.clone();
        tokio::spawn(async move {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            stopping.cancel();
        });
        metrics.inspect(|address| terminal::say(format_args!("metrics at http://{address}/metrics")));
        terminal::say(format_args!(
            "listening on {local} as {}, with {}",
            node.name,
            if runtime.is_ring() { "io_uring" } else { "epoll" }
        ));
        serve(
            &node,
            TcpListener::from_std(listener)?,
            scrapes.map(TcpListener::from_std).transpose()?,
            runtime.is_ring(),
        )
        .await
    });
    store.close()?;
    served
}

fn check(args: &ServeArgs) -> Result<()> {
    let told = args.advertise.unwrap_or(args.listen);
    ensure!(
        !told.ip().is_unspecified(),
        Usage(format!("clients cannot connect to {told}; give --advertise an address that they can"))
    );
    args.name.iter().try_for_each(|name| {
        Message::new(name, b"")
            .validate()
            .map_err(|error| Usage(format!("--name follows the rules for a topic: {error}")))
    })?;
    for name_server in &args.namesrv {
        let has_port = name_server.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        ensure!(has_port, Usage(format!("the NameServer {name_server} needs a port, such as :9876")));
    }
    Ok(())
}

/// Raises the limit on descriptors, and returns how many connections it allows.
fn fit_descriptors(connections: u32) -> Result<u32> {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // If this fails, the limit as it stands counts.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let allowed = getrlimit(Resource::Nofile)
        .current
        .unwrap_or(u64::MAX)
        .saturating_sub(SPARE_DESCRIPTORS)
        .min(connections.into()) as u32;
    ensure!(
        allowed > 0,
        "the limit on descriptors must be above {SPARE_DESCRIPTORS}; raise it with ulimit -n"
    );
    if allowed < connections {
        tracing::warn!("the limit on descriptors leaves room for {allowed} connections");
    }
    Ok(allowed)
}

fn listen(address: SocketAddr) -> Result<std::net::TcpListener> {
    let listener =
        std::net::TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

async fn serve(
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
async fn accept(node: &Node, listener: &TcpListener) -> Option<(TcpStream, SocketAddr)> {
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
