//! One simulated machine: its disk, its clock, and the node that runs on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;
use std::{fmt, io};

use super::network::{Network, address};
use crate::clock::{Clock, TimeSource};
use crate::io::{Faults, Op};
use crate::replication::{Config, Node};
use crate::tests::simulator::{Promise, Simulator};
use crate::tests::support::{Gate, SEGMENT, Snapshot, tiny};
use crate::{IoBackend, Options, WritePath};

/// At half of this, the heartbeats of five unoptimised nodes take more than a busy host can spare.
pub const ELECTION_TIMEOUT: Duration = Duration::from_millis(100);
pub const KEPT_SEGMENTS: u64 = 6;
pub const HOUR_MS: i64 = 3_600_000;

pub struct Host {
    pub id: u64,
    pub node: Option<Node>,
    pub disk: Arc<Disk>,
    pub clock: Arc<SteppedClock>,
    network: Network,
}

/// A simulated disk that can hang.
pub struct Disk {
    pub simulator: Arc<Simulator>,
    pub gate: Gate,
}

#[derive(Debug, Default)]
pub struct SteppedClock(pub AtomicI64);

impl TimeSource for SteppedClock {
    fn now_ms(&self) -> i64 {
        Clock::default().now_ms() + self.0.load(Ordering::Relaxed)
    }
}

pub fn options() -> Options {
    let sizes = tiny().queue_file_size(4000).index_slots(50).index_entries(400);
    sizes.retention_bytes(KEPT_SEGMENTS * SEGMENT).retention_age(Duration::from_millis(HOUR_MS as u64))
}

impl Host {
    pub fn new(id: u64, network: &Network, files: &Snapshot, seed: u64) -> Self {
        Self { id, node: None, disk: Disk::new(files, seed), clock: Arc::default(), network: network.clone() }
    }

    pub fn start(&mut self, size: u64, path: WritePath) {
        self.network.change(|state| _ = state.silent.remove(&self.id));
        let config = Config::new(self.id, (1..=size).map(|id| (id, address(id))));
        let mut config = config.election_timeout(ELECTION_TIMEOUT);
        config.carrier = self.network.plug(self.id);
        let options = options().io(IoBackend::Syscall).write_path(path);
        let clock = Clock::new(self.clock.clone());
        // The simulated disk sees each sync. The real one beneath it would only add its own delays.
        let options = Options { faults: Some(self.disk.clone()), skips_syncs: true, clock, ..options };
        let started = Node::start(self.disk.simulator.store(), options, config);
        self.node = Some(started.unwrap_or_else(|error| panic!("node {} does not start: {error}", self.id)));
    }

    /// From now on, nothing that the node does reaches its disk or the network.
    pub fn freeze(&self, is_silent: bool) {
        self.network.change(|state| {
            *state.deaths.entry(self.id).or_default() += 1;
            state.silent.extend(is_silent.then_some(self.id));
        });
        self.disk.simulator.state().kill_at = 0;
    }

    /// As `kill -9`: the page cache stays.
    pub fn kill(&mut self) {
        self.freeze(false);
        self.bury();
        self.disk.simulator.state().kill_at = u64::MAX;
    }

    /// Returns the files that are left.
    pub fn cut_power(&mut self) -> Snapshot {
        self.freeze(true);
        self.bury();
        self.disk.simulator.cut_power();
        self.disk.simulator.state().images.pop().unwrap().files
    }

    pub fn put_files(&mut self, files: &Snapshot, seed: u64) {
        self.disk = Disk::new(files, seed);
    }

    /// Ends the threads of a node that is frozen. They fail, since their disk does.
    fn bury(&mut self) {
        self.disk.gate.shut(false);
        if let Some(node) = self.node.take() {
            drop(node.store().close());
            drop(node.close());
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Disk {
    fn new(files: &Snapshot, seed: u64) -> Arc<Self> {
        Arc::new(Self { simulator: Simulator::new(files, seed, Promise::default()), gate: Gate::default() })
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Disk")
    }
}

/// A file without a name goes by its directory's, and no power cut leaves anything of it.
fn is_unnamed(op: &Op<'_>) -> bool {
    matches!(op, Op::Write(path, _) | Op::Sync(path, _) if path.is_dir())
}

impl Faults for Disk {
    fn around(&self, op: Op<'_>, run: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
        if is_unnamed(&op) { run() } else { self.simulator.around(op, run) }
    }

    fn submit(&self, op: Op<'_>, unused: u64) -> (u64, io::Result<()>) {
        self.gate.pass();
        if is_unnamed(&op) { (unused, Ok(())) } else { self.simulator.submit(op, unused) }
    }

    fn complete(&self, op: Op<'_>, number: u64, result: io::Result<()>) -> io::Result<()> {
        if is_unnamed(&op) { result } else { self.simulator.complete(op, number, result) }
    }
}
