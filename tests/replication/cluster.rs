//! A cluster on loopback addresses of its own.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use uringlog::replication::{Config, Node, Operator, Role};
use uringlog::{ErrorKind, Message, Options, Receipt, Store};

use crate::common::loopback_network;

pub const SEGMENT: u64 = 64 << 10;
pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Cluster {
    pub nodes: BTreeMap<u64, Node>,
    pub options: Options,
    /// The ids that a node is told of when it starts.
    pub peers: Vec<u64>,
    election_timeout: Duration,
    network: String,
    dir: TempDir,
}

pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn bodies(store: &Store) -> Vec<String> {
    store.scan_all().map(|record| String::from_utf8_lossy(record.unwrap().body()).into()).collect()
}

impl Cluster {
    pub fn new(peers: &[u64]) -> Self {
        Self {
            nodes: BTreeMap::new(),
            options: Options::default().index_slots(1 << 12).index_entries(1 << 20).segment_size(SEGMENT),
            peers: peers.to_vec(),
            election_timeout: Duration::from_millis(300),
            network: loopback_network(),
            dir: tempfile::tempdir().unwrap(),
        }
    }

    pub fn of_three() -> Self {
        Self::new(&[1, 2, 3]).started()
    }

    /// Nodes whose leader stays, and has time to hand over, even on a machine that stalls.
    pub fn patient(peers: &[u64]) -> Self {
        Self { election_timeout: Duration::from_secs(3), ..Self::new(peers) }
    }

    pub fn steady() -> Self {
        Self::patient(&[1, 2, 3]).started()
    }

    pub fn started(mut self) -> Self {
        self.peers.clone().into_iter().for_each(|id| self.start(id));
        self.leader();
        self
    }

    pub fn host(&self, id: u64) -> String {
        format!("{}.{id}", self.network)
    }

    pub fn address(&self, id: u64) -> String {
        format!("{}:10920", self.host(id))
    }

    pub fn dir(&self, id: u64) -> PathBuf {
        self.dir.path().join(id.to_string())
    }

    pub fn config(&self, id: u64) -> Config {
        Config::new(id, self.peers.iter().map(|&id| (id, self.address(id))))
            .election_timeout(self.election_timeout)
    }

    pub fn start(&mut self, id: u64) {
        self.start_with(id, self.config(id));
    }

    pub fn start_with(&mut self, id: u64, config: Config) {
        self.nodes.insert(id, Node::start(self.dir(id), self.options.clone(), config).unwrap());
    }

    /// Stops a node without a word to the others.
    pub fn kill(&mut self, id: u64) {
        let node = self.nodes.remove(&id).unwrap();
        node.store().close().unwrap();
        eventually("the node stops", || node.status().problem.filter(|problem| problem.contains("stopped")));
    }

    pub fn operator(&self) -> Operator {
        Operator::new(self.address(*self.nodes.keys().next().unwrap()), None).unwrap()
    }

    pub fn leader(&self) -> u64 {
        let leads = |(&id, node): (&u64, &Node)| (node.status().leader == Some(id)).then_some(id);
        eventually("a node leads", || self.nodes.iter().find_map(leads))
    }

    pub fn follower(&self) -> u64 {
        let leader = self.leader();
        *self.nodes.keys().find(|&&id| id != leader).unwrap()
    }

    /// Calls the leader's store, again if the lead changes meanwhile.
    pub fn on_leader<T>(&self, call: impl Fn(&Store) -> uringlog::Result<T>) -> T {
        eventually("the leader takes the call", || match call(self.nodes[&self.leader()].store()) {
            Err(error) if matches!(error.kind(), ErrorKind::NotLeader | ErrorKind::OutcomeUnknown) => None,
            outcome => Some(outcome.unwrap()),
        })
    }

    /// The body names the producer, so a retry is stored once.
    pub fn put(&self, body: &str) -> Receipt {
        self.on_leader(|store| {
            store.append(Message::new("t", body).numbered(&body[..body.len().min(20)], 0))?.wait()
        })
    }

    /// Appends enough to fill this many segments.
    pub fn fill(&self, segments: u64) {
        let end = self.put(&format!("{:020}", fastrand::u64(..))).end.0 + segments * SEGMENT;
        while self.on_leader(|store| store.append(Message::new("t", &[b'x'; 9000]))?.wait()).end.0 < end {}
    }

    /// Waits until all nodes vote, and have the same log from the latest of their starts on.
    pub fn settle(&self) {
        eventually("the nodes agree", || {
            let all_vote =
                self.nodes.values().all(|node| matches!(node.status().role, Role::Follower | Role::Leader));
            let start = self.nodes.values().map(|node| node.store().stats().min_offset).max()?;
            let logs = self.nodes.values().map(|node| node.store().read_raw(start, usize::MAX).ok());
            let logs = logs.collect::<Option<Vec<_>>>()?;
            let end = self.nodes[&self.leader()].store().stats().written;
            (all_vote && logs.iter().all(|log| *log == logs[0] && log.end == end)).then_some(())
        });
    }

    /// Waits until the leader's status says this of a node.
    pub fn await_problem(&self, id: u64, text: &str) {
        eventually(text, || {
            let member =
                self.nodes[&self.leader()].status().members.into_iter().find(|member| member.id == id)?;
            member.problems.into_iter().find(|problem| problem.contains(text))
        });
    }

    pub fn close_and_verify(self) {
        self.settle();
        self.close_and_verify_each();
    }

    /// For nodes whose logs differ, since each has thinned its own.
    pub fn close_and_verify_each(mut self) {
        for (id, node) in std::mem::take(&mut self.nodes) {
            node.close().unwrap();
            let problems = Store::verify(self.dir(id), self.options.clone(), |_, _| {}).unwrap().problems;
            assert!(problems.is_empty(), "{problems:?}");
        }
    }
}
