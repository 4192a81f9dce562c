//! What the tasks of one node share.

use std::collections::{BTreeMap, HashMap};
use std::fmt::{Debug, Display};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use openraft::async_runtime::WatchReceiver;
use openraft::{Instant as _, RaftMetrics, ServerState};
use tokio::sync::watch;

use super::clock::ClusterClock;
use super::config::Config;
use super::link::wire::{Identity, Report};
use super::link::{Connection, Dialer};
use super::status::Leadership;
use super::storage::{Machine, RaftLog};
use super::types::Types;
use crate::clock::TimeSource;
use crate::sync::{Watermark, lock};
use crate::{Error, Result};

pub type Raft = openraft::Raft<Types, Machine>;

/// The same warning is not logged again within this time.
const WARNING_PAUSE: Duration = Duration::from_secs(60);
const MAX_WARNINGS: usize = 64;
const MAX_KNOWN: usize = 256;

/// Who takes appends, as far as this node knows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lead {
    Here {
        term: u64,
    },
    There {
        node: u64,
    },
    /// With the reason.
    Nowhere(String),
}

/// All that does not need Raft, which in turn needs this.
pub struct Local {
    pub config: Config,
    pub address: String,
    pub log: Arc<RaftLog>,
    pub dialer: Dialer,
    pub lead: watch::Sender<Lead>,
    /// What each other node has last said of itself.
    pub known: Mutex<BTreeMap<u64, Identity>>,
    /// When a leader last got this node to follow it.
    pub followed_at: Mutex<Option<Instant>>,
    /// What keeps a node that is joining out of the cluster.
    pub joining_problem: Mutex<String>,
    pub leadership: Mutex<Leadership>,
    /// Follows `leadership.changes`. It is closed when the node stops.
    pub lead_changes: Watermark,
    pub is_handing_over: watch::Sender<bool>,
    /// Held by a server while it serves the store, and then by whoever hands over the lead.
    pub serving: tokio::sync::Mutex<()>,
    /// Set while the node's server is stopping.
    pub is_leaving: AtomicBool,
    pub is_hung: AtomicBool,
    pub divergence: OnceLock<Error>,
    /// Damage that no other node has helped to mend yet.
    pub unmended: Mutex<Option<Error>>,
    pub clock: Arc<ClusterClock>,
    /// A checksum of each setting that all nodes should share, by its name.
    pub settings: Mutex<BTreeMap<String, u32>>,
    /// Each other node's last report, and when it was asked for.
    pub reports: Mutex<BTreeMap<u64, (Report, Instant)>>,
    /// The connection for read barriers, and the node that it leads to.
    pub to_leader: tokio::sync::Mutex<Option<(u64, Connection)>>,
    pub may_have_incoming: AtomicBool,
    pub snapshots_being_sent: AtomicUsize,
    /// Entries before this index are no longer sent, so that Raft can purge them.
    pub sends_after: AtomicU64,
    /// Held while a snapshot is received and installed.
    pub receiving: Arc<tokio::sync::Mutex<()>>,
    /// Held while the membership is changed.
    pub changing: tokio::sync::Mutex<()>,
    serves_at: String,
    started: Instant,
    warned: Mutex<HashMap<String, Instant>>,
}

impl Local {
    pub fn new(
        config: Config,
        address: String,
        log: Arc<RaftLog>,
        dialer: Dialer,
        clock: Arc<ClusterClock>,
    ) -> Self {
        let serves_at = log.replica().store().options().store_host.to_string();
        let starting = "this node is starting";
        Self {
            config,
            address,
            log,
            dialer,
            lead: watch::Sender::new(Lead::Nowhere(starting.into())),
            known: Mutex::default(),
            followed_at: Mutex::default(),
            joining_problem: Mutex::new(starting.into()),
            leadership: Mutex::default(),
            lead_changes: Watermark::new(0),
            is_handing_over: watch::Sender::new(false),
            serving: tokio::sync::Mutex::default(),
            is_leaving: AtomicBool::new(false),
            is_hung: AtomicBool::new(false),
            divergence: OnceLock::new(),
            unmended: Mutex::default(),
            clock,
            settings: Mutex::default(),
            reports: Mutex::default(),
            to_leader: tokio::sync::Mutex::default(),
            may_have_incoming: AtomicBool::new(true),
            snapshots_being_sent: AtomicUsize::new(0),
            sends_after: AtomicU64::new(0),
            receiving: Arc::default(),
            changing: tokio::sync::Mutex::default(),
            serves_at,
            started: Instant::now(),
            warned: Mutex::default(),
        }
    }

    pub fn cluster_id(&self) -> Option<u64> {
        self.log.saved(|saved| saved.cluster)
    }

    /// Whether this node may stand for election.
    pub fn may_lead(&self) -> bool {
        let is_unfit = self.is_leaving.load(Ordering::Relaxed) || self.is_hung.load(Ordering::Relaxed);
        // On its way through the log, a node also passes memberships in which it had a vote.
        self.log.is_complete() && self.clock.is_trusted() && self.divergence.get().is_none() && !is_unfit
    }

    /// Whether another node has said since this time that it could take over the lead.
    pub fn could_lead(&self, node: u64, since: Instant) -> bool {
        lock(&self.reports).get(&node).is_some_and(|(report, asked)| report.could_lead && *asked >= since)
    }

    /// Whether another node has reported lately, and its disk does not hang.
    pub fn answers(&self, node: u64) -> bool {
        let is_recent = |asked: &Instant| asked.elapsed() < self.config.election_timeout * 2;
        lock(&self.reports).get(&node).is_some_and(|(report, asked)| is_recent(asked) && !report.is_hung)
    }

    /// How long ago a node last reported, or else this one started.
    pub fn unheard_for(&self, node: u64) -> Duration {
        let asked = lock(&self.reports).get(&node).map_or(self.started, |(_, asked)| *asked);
        if node == self.config.id { Duration::ZERO } else { asked.elapsed() }
    }

    /// Where another node's server takes clients.
    #[cfg(feature = "server")]
    pub fn server_of(&self, node: u64) -> Option<std::net::SocketAddr> {
        lock(&self.known).get(&node)?.serves_at.parse().ok()
    }

    #[cfg(feature = "server")]
    pub fn election_timeout(&self) -> Duration {
        self.config.election_timeout
    }

    /// Has `cluster status` show the nodes on which this setting differs.
    pub fn share_setting(&self, name: &str, value: impl Debug) {
        lock(&self.settings).insert(name.to_owned(), crc32fast::hash(format!("{value:?}").as_bytes()));
    }

    /// Tells those who wait who takes appends now.
    pub fn announce(&self, lead: Lead, term: u64) {
        let (leader, term) = match lead {
            Lead::Here { term } => (Some(self.config.id), term),
            Lead::There { node } => (Some(node), term),
            Lead::Nowhere(_) => (None, 0),
        };
        self.lead.send_if_modified(|known| std::mem::replace(known, lead.clone()) != lead);
        let mut known = lock(&self.leadership);
        if (known.leader, known.term) != (leader, term) {
            *known = Leadership { leader, term, changes: known.changes + 1 };
            drop(known);
            self.lead_changes.bump();
        }
    }

    pub fn identity(&self) -> Identity {
        Identity {
            node: self.config.id,
            cluster: self.cluster_id(),
            address: self.address.clone(),
            segment_size: self.log.replica().log().segments.size(),
            serves_at: self.serves_at.clone(),
        }
    }

    /// Checks that another node can be in one cluster with this one, and notes what it says.
    pub fn meet(&self, other: &Identity) -> Result<()> {
        let own = self.identity();
        let Identity { node, address, .. } = other;
        if let Some((ours, theirs)) = own.cluster.zip(other.cluster).filter(|(ours, theirs)| ours != theirs) {
            return Err(Error::invalid(format!(
                "node {node} at {address} belongs to the cluster {theirs:016x}, and node {} to {ours:016x}",
                own.node
            )));
        }
        if own.segment_size != other.segment_size {
            return Err(Error::invalid(format!(
                "node {node} has segments of {} bytes, and node {} of {}; all need the same size, which a \
                 directory keeps until it is emptied",
                other.segment_size, own.node, own.segment_size
            )));
        }
        let mut known = lock(&self.known);
        if known.len() >= MAX_KNOWN {
            known.pop_last();
        }
        known.insert(*node, other.clone());
        Ok(())
    }

    pub async fn dial(&self, node: u64, address: &str) -> Result<(Connection, Identity)> {
        let (connection, identity) = self.dialer.dial(address, Some(self.identity()), Some(node)).await?;
        self.meet(&identity)?;
        Ok((connection, identity))
    }

    /// Logs a warning, unless that has been done lately.
    pub fn warn(&self, warning: impl Display) {
        let text = warning.to_string();
        let mut warned = lock(&self.warned);
        warned.retain(|_, at| at.elapsed() < WARNING_PAUSE);
        if warned.len() < MAX_WARNINGS && !warned.contains_key(&text) {
            tracing::warn!("{text}");
            warned.insert(text, Instant::now());
        }
    }
}

pub struct Cluster {
    pub local: Arc<Local>,
    pub raft: Raft,
    /// The runtime of the node's thread.
    pub runtime: tokio::runtime::Handle,
}

impl Cluster {
    pub fn metrics(&self) -> RaftMetrics<Types> {
        self.raft.metrics().borrow_watched().clone()
    }

    /// The other nodes with their addresses, and the voters. While the log does not tell them yet, they are the peers.
    pub fn others_and_voters(&self) -> (BTreeMap<u64, String>, Vec<u64>) {
        let Local { config, log, .. } = &*self.local;
        let members = self.metrics().membership_config;
        let mut nodes: BTreeMap<u64, String> =
            members.nodes().map(|(&id, node)| (id, node.addr.clone())).collect();
        let mut voters: Vec<u64> = members.voter_ids().collect();
        if voters.is_empty() || !log.is_complete() || log.saved(|saved| saved.is_founding) {
            nodes = config.peers.iter().cloned().chain(nodes).collect();
            voters = nodes.keys().copied().collect();
        }
        nodes.remove(&config.id);
        (nodes, voters)
    }
}

/// On the leader, how long ago a node last answered it.
pub fn silence_of(metrics: &RaftMetrics<Types>, id: u64) -> Option<Duration> {
    let heard = metrics.heartbeat.as_ref()?;
    if id == metrics.id {
        return Some(Duration::ZERO);
    }
    Some(heard.get(&id)?.as_ref()?.elapsed())
}

/// Whether this node leads, and has applied an entry of its own. It then has all that earlier leaders acknowledged.
pub fn is_established(metrics: &RaftMetrics<Types>) -> bool {
    let is_own = metrics.last_applied.is_some_and(|applied| applied.leader_id == metrics.vote.leader_id);
    metrics.state == ServerState::Leader && metrics.current_term > 0 && is_own
}
