//! The life of the network thread: it puts the parts together, runs them, and saves what is left when they stop.

use std::io;
use std::rc::Rc;

use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::background;
use super::config::Config;
use super::health::{self, Health, Heartbeat};
use super::memory_limit;
use super::metrics::Metrics;
use super::net::http::Page;
use super::net::{Runtime, TlsAcceptor, Warnings, http, listener};
use super::serving::{Host, Serving};
use super::shared::access::Accounts;
use super::shared::{Identity, Work};
use crate::certificates::Watched;
use crate::{Error, ErrorKind, IoBackend, Result, Store};

/// What a server has before it has a store.
#[derive(Debug)]
pub struct Bound {
    pub config: Config,
    pub identity: Identity,
    pub heartbeat: Heartbeat,
    pub tls: TlsAcceptor,
    pub accounts: Option<Watched<Accounts>>,
    pub listener: std::net::TcpListener,
    pub vip_listener: Option<std::net::TcpListener>,
    pub metrics_listener: Option<std::net::TcpListener>,
}

/// The server's sockets, on the network thread.
pub struct Listeners {
    pub clients: Vec<TcpListener>,
    pub metrics: Option<TcpListener>,
}

/// Sets the network thread up, and has it `serve`.
pub fn run(
    bound: Bound,
    store: &Store,
    serve: impl AsyncFnOnce(Host, Listeners) -> Result<()>,
) -> Result<()> {
    let runtime = choose_runtime(store, bound.config.max_connections)?;
    let Bound { mut config, identity, heartbeat, tls, accounts, listener, vip_listener, metrics_listener } =
        bound;
    let memory_limit = memory_limit::settle(&mut config);
    let served = runtime.block_on(async {
        let clients = [listener].into_iter().chain(vip_listener).map(TcpListener::from_std);
        let clients = clients.collect::<io::Result<_>>().map_err(cannot_start_tokio)?;
        let metrics = metrics_listener.map(TcpListener::from_std).transpose().map_err(cannot_start_tokio)?;
        let listeners = Listeners { clients, metrics };
        let metrics = Rc::new(Metrics::default());
        let on_ring = runtime.is_ring();
        let health = Rc::new(Health::new(store.clone()));
        let warnings = Warnings::default();
        let host = Host {
            config,
            identity,
            tls,
            accounts,
            memory_limit,
            on_ring,
            metrics,
            health: Rc::clone(&health),
            warnings,
        };
        tokio::select! {
            served = serve(host, listeners) => served,
            never = health.run(&heartbeat) => match never {},
        }
    });
    // If the store has failed or has been closed, that is the cause of whatever else went wrong.
    store.check_writable()?;
    served
}

/// The network uses the ring if the store does, since the store has found that it works here.
fn choose_runtime(store: &Store, max_connections: u32) -> Result<Runtime> {
    if store.stats().io == Some(IoBackend::Uring) {
        match Runtime::ring(max_connections) {
            Ok(runtime) => return Ok(runtime),
            Err(cause) if store.options().io == IoBackend::Uring => {
                let text = format!("cannot set up io_uring for the network: {cause}");
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
            Err(cause) => {
                tracing::warn!("io_uring is unavailable for the network ({cause}); falling back to epoll");
            }
        }
    }
    Runtime::epoll().map_err(cannot_start_tokio)
}

/// Serves a lone store until `stopping` is cancelled. `on_ready` is called once every thread has started, with whether
/// the sockets use io_uring.
pub async fn serve_alone(
    host: Host,
    listeners: Listeners,
    store: &Store,
    stopping: CancellationToken,
    on_ready: impl FnOnce(bool),
) -> Result<()> {
    let transport = host.transport(stopping.clone());
    let mut serving = Serving::start(&host, host.identity.clone(), store, &transport, &stopping)?;
    let shared = Rc::clone(&serving.shared);
    if let Some(listener) = listeners.metrics {
        let shared = Rc::clone(&shared);
        let metrics = Rc::clone(&host.metrics);
        let health = Rc::clone(&host.health);
        let tls = host.tls.clone();
        let render = async move |page: Page| match page {
            Page::Health => health::to_page(health.check()),
            Page::Ready => health::to_page(health.check_room()),
            Page::Metrics => {
                let readers = shared.groups.readers();
                let of_store =
                    shared.store.run(Work::List, |store| store.to_prometheus_with(&[], readers)).await;
                let text = of_store.map_err(|error| error.to_string())?;
                Ok(metrics.add_to(text, shared.peers.count(), Some(&shared), &tls.expiries()))
            }
        };
        serving.tasks.spawn("serves metrics", http::serve_pages(listener, Rc::clone(&transport), render));
    }
    let connections = listener::Connections::new(Rc::clone(&transport), Rc::clone(&serving.router));
    on_ready(host.on_ring);
    while let Some((stream, address)) = listener::accept_any(&listeners.clients, &transport).await {
        connections.add(stream, address, false);
    }
    drop(listeners.clients);
    connections.join().await;
    let ran = serving.join().await;
    ran.and(background::save_before_exit(&shared).await)
}

fn cannot_start_tokio(cause: io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot start tokio: {cause}"))
}
