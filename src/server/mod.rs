//! `serve`: RocketMQ's remoting protocol in front of a store.
//!
//! It is a part of the binary, so it can use only the library's public API. One thread runs every connection,
//! and hands whatever may wait for the disk to others.

#[path = "net/listener.rs"]
mod accept;
#[path = "state/appender.rs"]
mod appender;
#[path = "../bin/uringlog/commands/serve/args.rs"]
mod args;
mod background;
#[path = "../remoting/codes.rs"]
pub mod codes;
#[path = "net/connection.rs"]
mod connection;
mod directory;
#[path = "../remoting/frame/mod.rs"]
pub mod frame;
#[path = "state/groups/roles.rs"]
mod groups;
#[path = "state/locks.rs"]
mod locks;
#[path = "handlers/lookup.rs"]
mod lookup;
#[path = "state/groups/members.rs"]
mod members;
mod metrics;
#[path = "state/store.rs"]
mod node;
mod notify;
#[path = "net/pacer.rs"]
mod pacer;
#[path = "state/batch.rs"]
mod parcel;
#[path = "net/peer.rs"]
mod peer;
#[path = "state/pool.rs"]
mod pool;
#[path = "state/positions.rs"]
mod positions;
#[path = "handlers/pull.rs"]
mod pull;
#[path = "state/queue_ends.rs"]
mod queue_ends;
#[path = "router.rs"]
mod requests;
#[path = "handlers/retry.rs"]
mod retry;
#[path = "registration.rs"]
mod routes;
#[path = "handlers/send.rs"]
mod send;
#[path = "net/socket.rs"]
mod socket;
mod tasks;
#[path = "net/tls.rs"]
mod tls;
#[path = "state/topics/table.rs"]
mod topics;
#[path = "handlers/transactions.rs"]
mod transactions;

use std::net::SocketAddr;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use uringlog::{IoBackend, Message, Options, Store};

use crate::{Usage, invalid_is_usage, terminal};
pub use args::ServeArgs;
use directory::Directory;
use node::Node;
use socket::Runtime;
use tasks::BackgroundTasks;
use tls::Tls;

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
    let directory =
        Directory::open(&args.dir).with_context(|| format!("cannot open {}", args.dir.display()))?;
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
    let node = Rc::new(Node::new(args, store.clone(), directory, max_body, address, tls, runtime.is_ring())?);
    let served = runtime.block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let stopping = node.stopping.clone();
        let mut tasks = BackgroundTasks::new(stopping.clone());
        tasks.spawn("waits for signals", async move {
            tokio::select! {
                _ = terminate.recv() => stopping.cancel(),
                _ = interrupt.recv() => stopping.cancel(),
                () = stopping.cancelled() => {}
            }
        });
        let listener = TcpListener::from_std(listener)?;
        let scrapes = scrapes.map(TcpListener::from_std).transpose()?;
        background::start(&node, &mut tasks, scrapes)?;
        metrics.inspect(|address| terminal::say(format_args!("metrics at http://{address}/metrics")));
        terminal::say(format_args!(
            "listening on {local} as {}, with {}",
            node.name,
            if runtime.is_ring() { "io_uring" } else { "epoll" }
        ));
        accept::serve(&node, listener, runtime.is_ring()).await;
        let ran = tasks.join().await;
        let saved = background::save_before_exit(&node).await;
        ran.and(saved)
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
