//! What the server has to do with whoever runs it: signals, and systemd's notifications and watchdog.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use libsystemd::daemon::{self, NotifyState};
use signal_hook::consts::{SIGHUP, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::signal_name;
use uringlog::server::{Heartbeat, StopHandle};

/// A heartbeat that is older than this has stopped.
const MAX_HEARTBEAT_AGE: Duration = Duration::from_secs(1);

/// Does nothing outside systemd.
pub fn notify(states: &[NotifyState]) {
    if let Err(cause) = daemon::notify(false, states) {
        tracing::warn!("cannot notify systemd: {cause}");
    }
}

/// If systemd has a watchdog, starts a thread that feeds it for as long as the server's network thread runs.
pub fn feed_watchdog(heartbeat: Heartbeat) -> Result<()> {
    let Some(limit) = daemon::watchdog_enabled(false) else { return Ok(()) };
    start_thread("watchdog", move || {
        loop {
            if heartbeat.age() < MAX_HEARTBEAT_AGE.max(limit / 2) {
                // If this keeps failing, systemd says so.
                let _ = daemon::notify(false, &[NotifyState::Watchdog]);
            }
            thread::sleep(limit / 4);
        }
    })
}

/// Starts a thread that waits for the signals.
pub fn obey_signals(
    mut signals: Signals,
    server: StopHandle,
    reload: impl Fn() + Send + 'static,
) -> Result<()> {
    start_thread("signals", move || {
        let mut is_stopping = false;
        for signal in signals.forever() {
            if signal == SIGHUP {
                tracing::info!("reloading any accounts and certificates on SIGHUP");
                reload();
                continue;
            }
            tracing::info!("stopping on {}", signal_name(signal).unwrap_or_default());
            notify(&[NotifyState::Stopping]);
            if signal == SIGTERM && !is_stopping {
                server.stop()
            } else {
                server.stop_now()
            }
            is_stopping = true;
        }
    })
}

/// It ends with the process.
fn start_thread(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = thread::Builder::new().name(name.into()).spawn(work);
    started.map(drop).context("cannot start the server's threads; check ulimit -u and pids.max")
}
