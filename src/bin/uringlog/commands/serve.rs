//! `serve`: runs the library's server on a store, until a signal or a failure stops it.

mod args;
mod tls;

use std::path::Path;
use std::thread;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use uringlog::server::{Config, Moved, Running, Server, StopHandle};
use uringlog::{Options, Store};

use super::handover;
use crate::config::Broker;
use crate::{invalid_is_usage, terminal};
pub use args::ServeArgs;

/// Descriptors that connections must leave to the store, to its readers and to scrapers.
const SPARE_DESCRIPTORS: u64 = 128;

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
    // A long recovery or take-over must not be ended by the signal that only asks for a reload.
    let signals = Signals::new([SIGHUP])?;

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
        let reloaded = node.clone();
        let reload_node = move || reloaded.reload_certificates();
        let start = |server: Server| server.start_node(node.clone());
        let served = serve(server, &format!("node {id}"), signals, reload_node, start);
        node.close()?;
        return served;
    }
    let store = Store::open(&args.dir, options).map_err(invalid_is_usage)?;
    let name = server.name_for(&store)?;
    let served = serve(server, &name, signals, || (), |server| server.start(store.clone()));
    store.close()?;
    served
}

/// The server would do this too, but by then the store could have delivered a message that a broker has delivered.
fn take_over(dir: &Path, options: Options, config: &Config) -> Result<()> {
    let store = Store::open(dir, handover::for_moving(options)).map_err(invalid_is_usage)?;
    let moved = uringlog::server::take_over(&store, config)?;
    store.close()?;
    if let Some(moved) = moved.filter(|moved| *moved != Moved::default()) {
        handover::print(&mut std::io::stderr().lock(), "taken over", &moved)?;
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
    obey_signals(signals, running.stop_handle(), reload)?;

    if let Some(address) = metrics {
        terminal::say(format_args!("metrics at http://{address}/metrics"));
    }
    let transport = if running.uses_io_uring() { "io_uring" } else { "epoll" };
    terminal::say(format_args!("listening on {local} as {name}, with {transport}"));
    Ok(running.wait()?)
}

/// Starts a thread that waits for the signals. It ends with the process.
fn obey_signals(mut signals: Signals, server: StopHandle, reload: impl Fn() + Send + 'static) -> Result<()> {
    let wait = move || {
        let mut is_stopping = false;
        for signal in signals.forever() {
            match signal {
                SIGHUP => reload(),
                SIGTERM if !std::mem::replace(&mut is_stopping, true) => server.stop(),
                _ => server.stop_now(),
            }
        }
    };
    thread::Builder::new()
        .name("signals".into())
        .spawn(wait)
        .context("cannot start the server's threads; check ulimit -u and pids.max")?;
    Ok(())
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
