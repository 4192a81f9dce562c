//! `serve`: runs the library's server on a store, until a signal or a failure stops it.

mod args;
mod logging;
mod supervisor;
mod tls;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use libsystemd::daemon::NotifyState;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use uringlog::server::{Config, Moved, Running, Server};
use uringlog::{Options, Recovery, Store};

use super::handover;
use crate::config::Broker;
use crate::invalid_is_usage;
pub use args::ServeArgs;

/// Descriptors that connections must leave to the store, to its readers and to scrapers.
const SPARE_DESCRIPTORS: u64 = 128;

/// To be called before anything else. From then on, the signal that only asks for a reload cannot end the process.
pub fn begin(args: &ServeArgs) -> Result<()> {
    signal_hook::flag::register(SIGHUP, Arc::default())?;
    args.log.start();
    tracing::info!("starting uringlog {} on {}", env!("CARGO_PKG_VERSION"), args.dir.display());
    Ok(())
}

pub fn run(args: ServeArgs, base: Options, broker: &Broker) -> Result<()> {
    #[cfg(feature = "replication")]
    let node_config = args.node.to_config(args.insecure)?;
    #[cfg(not(feature = "replication"))]
    let node_config: Option<()> = None;
    // A follower has a second socket for each client, to the leader.
    let descriptors_each = if node_config.is_some() { 2 } else { 1 };
    let config =
        args.to_config(broker)?.max_connections(fit_descriptors(args.max_connections, descriptors_each)?);
    let server = Server::bind(config.clone())?;
    // A reload that is asked for during a long recovery is made afterwards.
    let signals = Signals::new([SIGHUP])?;
    if args.dir.join("abort").exists() {
        tracing::info!("recovering the store, which was not closed");
    }

    let options = args.store.apply(base).store_host(server.advertised_addr());
    if handover::is_brokers(&args.dir) {
        // What waits was delayed by the broker's levels, whatever `--delay-levels` sets for the future.
        let brokers = match &broker.delay_levels {
            Some(levels) => config.clone().delay_levels(levels.iter().copied()),
            None => config.clone(),
        };
        take_over(&args.dir, options.clone(), &brokers)?;
    }
    #[cfg(feature = "replication")]
    if let Some((node_config, id)) = node_config.zip(args.node.node_id) {
        let node =
            uringlog::replication::Node::start(&args.dir, options, node_config).map_err(invalid_is_usage)?;
        log_recovery(node.store());
        let reloaded = node.clone();
        let reload_node = move || reloaded.reload_certificates();
        let start = |server: Server| server.start_node(node.clone());
        let served = serve(server, &format!("node {id}"), signals, reload_node, start);
        node.close()?;
        return served.inspect(|()| tracing::info!("stopped"));
    }
    let store = Store::open(&args.dir, options).map_err(invalid_is_usage)?;
    log_recovery(&store);
    let name = server.name_for(&store)?;
    let served = serve(server, &name, signals, || (), |server| server.start(store.clone()));
    store.close()?;
    served.inspect(|()| tracing::info!("stopped"))
}

fn log_recovery(store: &Store) {
    if let Some(recovery) = store.recovery().filter(|recovery| !recovery.clean || recovery.rebuilt) {
        let Recovery { end, erased_bytes, dispatched_bytes, .. } = recovery;
        tracing::info!(
            "recovered: the log ends at {end}, {erased_bytes} bytes were cut off, and {dispatched_bytes} were replayed"
        );
    }
}

/// The server would do this too, but by then the store could have delivered a message that a broker has delivered.
fn take_over(dir: &Path, options: Options, config: &Config) -> Result<()> {
    let store = Store::open(dir, handover::for_moving(options)).map_err(invalid_is_usage)?;
    let moved = uringlog::server::take_over(&store, config)?;
    store.close()?;
    if let Some(moved) = moved.filter(|moved| *moved != Moved::default()) {
        let mut text = Vec::new();
        handover::print(&mut text, "taken over", &moved)?;
        String::from_utf8(text)?.lines().for_each(|line| tracing::info!("{line}"));
    }
    Ok(())
}

fn serve(
    server: Server,
    name: &str,
    signals: Signals,
    reload_node: impl Fn() + Send + 'static,
    start: impl FnOnce(Server) -> uringlog::Result<Running>,
) -> Result<()> {
    let local = server.local_addr();
    let metrics = server.metrics_addr();
    // A signal that comes while the server starts is kept until it can be stopped.
    signals.add_signal(SIGTERM)?;
    signals.add_signal(SIGINT)?;
    let files = server.reload_handle();
    let running = start(server)?;
    let reload = move || {
        files.reload();
        reload_node();
    };
    if let Some(address) = metrics {
        tracing::info!("metrics at http://{address}/metrics");
    }
    let transport = if running.uses_io_uring() { "io_uring" } else { "epoll" };
    let status = format!("listening on {local} as {name}, with {transport}");
    supervisor::notify(&[NotifyState::Ready, NotifyState::Status(status.clone())]);
    supervisor::feed_watchdog(running.heartbeat())?;
    supervisor::obey_signals(signals, running.stop_handle(), reload)?;
    tracing::info!("{status}");
    let served = running.wait();
    if served.is_err() {
        supervisor::notify(&[NotifyState::Stopping]);
    }
    Ok(served?)
}

/// Raises the limit on descriptors, and returns how many connections it allows.
fn fit_descriptors(connections: u32, descriptors_each: u64) -> Result<u32> {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // If this fails, the present limit applies.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let allowed = getrlimit(Resource::Nofile)
        .current
        .unwrap_or(u64::MAX)
        .saturating_sub(SPARE_DESCRIPTORS)
        .div_euclid(descriptors_each)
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
