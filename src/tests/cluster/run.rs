//! A simulated cluster under load, and what must hold of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::clients::Clients;
use super::host::Host;
use super::network::{Network, OPERATOR, address};
use crate::replication::{Node, Operator, Role};
use crate::store::Checked;
use crate::tests::support::Snapshot;
use crate::{Error, ErrorKind, LogOffset, Result, WritePath};

const PATIENCE: Duration = Duration::from_secs(30);

pub struct Run {
    pub rng: Rng,
    pub network: Network,
    /// In the order of their ids, which start at 1.
    pub hosts: Vec<Host>,
    /// The nodes whose files may be damaged. Only these may stop by themselves.
    pub damaged: Vec<u64>,
    /// What has been done, for the report of a failure.
    pub history: Vec<String>,
    pub sends: Arc<AtomicBool>,
    clients: Arc<Mutex<Clients>>,
    /// It ends when the run does, or when the clients have seen a fault.
    thread: JoinHandle<()>,
}

impl Run {
    /// No node is started yet.
    pub fn new(files: &[Snapshot], seed: u64) -> Self {
        let network = Network::default();
        let hosts = (1..).zip(files).map(|(id, files)| Host::new(id, &network, files, seed + id)).collect();
        let clients = Arc::new(Mutex::new(Clients::default()));
        let sends = Arc::new(AtomicBool::new(true));
        let (shared, is_sending) = (Arc::downgrade(&clients), sends.clone());
        let thread = thread::spawn(move || {
            while let Some(clients) = shared.upgrade() {
                clients.lock().unwrap().step(is_sending.load(Ordering::Relaxed));
                thread::sleep(Duration::from_millis(4));
            }
        });
        Self {
            rng: Rng::with_seed(seed),
            network,
            hosts,
            damaged: vec![],
            history: vec![],
            sends,
            clients,
            thread,
        }
    }

    pub fn ids(&self) -> Vec<u64> {
        self.hosts.iter().map(|host| host.id).collect()
    }

    pub fn host(&mut self, id: u64) -> &mut Host {
        &mut self.hosts[id as usize - 1]
    }

    pub fn nodes(&self) -> impl Iterator<Item = (u64, &Node)> {
        self.hosts.iter().filter_map(|host| Some((host.id, host.node.as_ref()?)))
    }

    pub fn clients(&self) -> MutexGuard<'_, Clients> {
        self.clients.lock().expect("the clients have seen a fault")
    }

    /// Starts a node without clients.
    pub fn start_unseen(&mut self, id: u64) {
        let size = self.hosts.len() as u64;
        // A node may be started again at any time, so this takes no number from the run's own generator.
        let path = fastrand::choice([WritePath::Mmap, WritePath::Mmap, WritePath::Staged, WritePath::Direct]);
        self.host(id).start(size, path.unwrap());
    }

    pub fn start(&mut self, id: u64) {
        self.start_unseen(id);
        let store = self.host(id).node.as_ref().unwrap().store().clone();
        self.clients().attach(id, &store);
    }

    pub fn start_all(&mut self) {
        for id in self.ids() {
            if self.host(id).node.is_none() {
                self.start(id);
            }
        }
    }

    /// The node that takes appends, if it says so itself.
    pub fn leader(&self) -> Option<u64> {
        let leading = self.nodes().filter(|(id, node)| node.leadership().leader == Some(*id));
        leading.max_by_key(|(_, node)| node.leadership().term).map(|(id, _)| id)
    }

    pub fn await_leader(&mut self) -> u64 {
        self.wait_for("a node leads", |run| run.leader())
    }

    /// Repeats a change until the leader has made it.
    pub fn operate(&mut self, change: impl Fn(&Operator) -> Result<()>) {
        self.wait_for("the operator's change", |run| {
            change(&Operator::over(run.network.plug(OPERATOR), address(run.leader()?), None).unwrap()).ok()
        });
    }

    /// Waits until this many more appends have been acknowledged.
    pub fn await_appends(&mut self, count: u64) {
        let goal = self.clients().acknowledged + count;
        self.wait_for("appends are acknowledged", |run| (run.clients().acknowledged >= goal).then_some(()));
    }

    /// Waits until all nodes vote, have nothing to report, and have the same intact log with all that is acknowledged.
    pub fn settle(&mut self) {
        self.await_appends(1);
        let end = self.clients().end;
        self.wait_for("the cluster is whole", |run| {
            let is_fit = |node: &Node| {
                let status = node.status();
                matches!(status.role, Role::Follower | Role::Leader)
                    && status.acknowledged >= end
                    && status.members.len() == run.hosts.len()
                    && status.members.iter().all(|member| member.is_voter && member.problems.is_empty())
            };
            let start = run.nodes().map(|(_, node)| node.store().stats().min_offset).max()?;
            let len = end.saturating_sub(start.0) as usize;
            let read = |(_, node): (u64, &Node)| {
                (is_fit(node) && is_intact(node)).then(|| node.store().read_raw(start, len).ok())?
            };
            let logs: Vec<_> = run.nodes().map(read).collect::<Option<_>>()?;
            let common = logs.iter().map(|log| log.bytes.len()).min()?;
            assert!(
                logs.iter().all(|log| log.bytes[..common] == logs[0].bytes[..common]),
                "two nodes differ"
            );
            logs.iter().all(|log| log.end >= LogOffset(end)).then_some(())
        });
        self.damaged.clear();
    }

    /// Meanwhile it starts a damaged node again if that has stopped, as a service manager would.
    pub fn wait_for<T>(&mut self, what: &str, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + PATIENCE;
        loop {
            assert!(!self.thread.is_finished(), "the clients have seen a fault");
            if let Some(value) = attempt(self) {
                return value;
            }
            if let Some((id, failure)) = self.failure() {
                assert!(self.damaged.contains(&id), "node {id} has stopped: {failure}");
                self.history.push(format!("node {id} has stopped: {failure}"));
                self.host(id).kill();
                self.start(id);
            }
            assert!(Instant::now() < deadline, "never happened: {what}");
            thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn pass_time(&mut self, time: Duration) {
        let end = Instant::now() + time;
        self.wait_for("time passes", |_| (Instant::now() >= end).then_some(()));
    }

    /// A node that has stopped by itself.
    pub fn failure(&self) -> Option<(u64, Error)> {
        let stopped = |error: &Error| error.kind() != ErrorKind::NotLeader;
        self.nodes()
            .find_map(|(id, node)| Some((id, node.wait_for_leader(Duration::ZERO).err().filter(stopped)?)))
    }
}

/// Whether the disk has every acknowledged record of a node intact.
fn is_intact(node: &Node) -> bool {
    let replica = node.local().log.replica();
    let end = replica.log().offsets.acknowledged().get();
    let mut offset = replica.log().segments.start();
    while offset < end {
        let Ok(Checked::SoundUntil(next)) = replica.check(offset, 1 << 20) else { return false };
        offset = next;
    }
    true
}

impl Drop for Run {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{:?}", self.history.first());
            eprintln!("{}", self.history[self.history.len().saturating_sub(25)..].join("\n"));
            self.nodes().for_each(|(_, node)| eprintln!("{:?}", node.status()));
        }
    }
}
