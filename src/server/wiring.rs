//! The life of the network thread: it puts the parts together, runs them, and saves what is left when they stop.

use std::io;
use std::rc::Rc;

use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::background;
use super::config::Config;
use super::metrics::Metrics;
use super::net::{Pacer, Peers, Runtime, TlsAcceptor, Transport, Warnings, http, listener};
use super::notify::Notifier;
use super::registration::Registration;
use super::router::Router;
use super::state::access::Accounts;
use super::state::{Identity, Network, State};
use super::tasks::BackgroundTasks;
use super::transaction_checks::TransactionChecker;
use crate::{Error, ErrorKind, IoBackend, Result, Store};

/// What a server has before it has a store.
#[derive(Debug)]
pub struct Bound {
    pub config: Config,
    pub identity: Identity,
    pub tls: TlsAcceptor,
    pub accounts: Option<Accounts>,
    pub listener: std::net::TcpListener,
    pub vip_listener: Option<std::net::TcpListener>,
    pub metrics_listener: Option<std::net::TcpListener>,
}

/// Serves until `stopping` is cancelled. `on_ready` is called once every thread has started, with whether the
/// sockets use io_uring.
pub fn run(
    bound: Bound,
    store: &Store,
    stopping: CancellationToken,
    on_ready: impl FnOnce(bool),
) -> Result<()> {
    let runtime = choose_runtime(store, bound.config.max_connections)?;
    let served = runtime.block_on(serve(bound, store, runtime.is_ring(), stopping, on_ready));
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

async fn serve(
    bound: Bound,
    store: &Store,
    on_ring: bool,
    stopping: CancellationToken,
    on_ready: impl FnOnce(bool),
) -> Result<()> {
    let Bound { config, identity, tls, accounts, listener, vip_listener, metrics_listener } = bound;
    let listeners = [listener].into_iter().chain(vip_listener).map(TcpListener::from_std);
    let listeners = listeners.collect::<io::Result<_>>().map_err(cannot_start_tokio)?;
    let metrics_listener =
        metrics_listener.map(TcpListener::from_std).transpose().map_err(cannot_start_tokio)?;

    let peers = Rc::new(Peers::default());
    let warnings = Warnings::default();
    let input_pacer = Rc::new(Pacer::new(on_ring));
    let group_pacer = Rc::new(Pacer::new(on_ring));
    let metrics = Rc::new(Metrics::new());
    let transport = Rc::new(Transport {
        max_connections: config.max_connections as usize,
        max_frame_size: config.max_frame_size as usize,
        max_in_flight: config.max_in_flight as usize,
        idle_timeout: config.idle_timeout,
        tls,
        on_ring,
        peers: Rc::clone(&peers),
        input_pacer: Rc::clone(&input_pacer),
        stopping: stopping.clone(),
        warnings: warnings.clone(),
    });
    let network = Network { identity, peers: Rc::clone(&peers), input_pacer, warnings };
    let state = Rc::new(State::load(&config, accounts, network, store, stopping.clone())?);

    let mut tasks = BackgroundTasks::new(stopping.clone());
    background::start(&mut tasks, &state, &stopping);
    let notifier =
        Notifier { state: Rc::clone(&state), peers: Rc::clone(&peers), pacer: Rc::clone(&group_pacer) };
    tasks.spawn("notifies consumers", notifier.run(stopping.clone()));
    let checker = TransactionChecker {
        state: Rc::clone(&state),
        peers,
        pacer: Rc::clone(&group_pacer),
        interval: config.transaction_check,
        stopping: stopping.clone(),
    };
    tasks.spawn("checks transactions", checker.run());
    if let Some(listener) = metrics_listener {
        let task = serve_metrics(listener, Rc::clone(&transport), Rc::clone(&metrics), Rc::clone(&state));
        tasks.spawn("serves metrics", task);
    }
    for name_server in &config.name_servers {
        let registration = Registration::new(
            name_server,
            state.identity.clone(),
            Rc::clone(&state.topics),
            stopping.clone(),
        )?;
        tasks.spawn("registers with a NameServer", registration.run());
    }

    on_ready(on_ring);
    let router = Rc::new(Router { state: Rc::clone(&state), metrics, group_pacer });
    listener::serve(listeners, transport, router).await;
    debug_assert!(stopping.is_cancelled(), "only stopping ends the listener");
    let ran = tasks.join().await;
    let saved = background::save_before_exit(&state).await;
    state.store.check().and(ran).and(saved)
}

async fn serve_metrics(
    listener: TcpListener,
    transport: Rc<Transport>,
    metrics: Rc<Metrics>,
    state: Rc<State>,
) {
    let peers = Rc::clone(&transport.peers);
    http::serve_metrics(listener, transport, async move || metrics.render(&state, &peers).await).await;
}

fn cannot_start_tokio(cause: io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot start tokio: {cause}"))
}
