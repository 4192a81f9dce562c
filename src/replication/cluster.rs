//! What the tasks of one node share.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use openraft::async_runtime::WatchReceiver;
use openraft::{Instant as _, RaftMetrics, ServerState};
use tokio::sync::watch;

use super::config::Config;
use super::link::wire::Identity;
use super::link::{Connection, Dialer};
use super::status::{Member, Role, Status};
use super::storage::{Machine, RaftLog};
use super::types::Types;
use crate::sync::lock;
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
    pub is_handing_over: AtomicBool,
    pub snapshots_being_sent: AtomicUsize,
    /// Entries before this index are no longer sent, so that Raft can purge them.
    pub sends_after: AtomicU64,
    /// Held while a snapshot is received and installed.
    pub receiving: Arc<tokio::sync::Mutex<()>>,
    /// Held while the membership is changed.
    pub changing: tokio::sync::Mutex<()>,
    serves_at: String,
    warned: Mutex<HashMap<String, Instant>>,
}

impl Local {
    pub fn new(
        config: Config,
        address: String,
        log: Arc<RaftLog>,
        dialer: Dialer,
        serves_at: String,
    ) -> Self {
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
            is_handing_over: AtomicBool::new(false),
            snapshots_being_sent: AtomicUsize::new(0),
            sends_after: AtomicU64::new(0),
            receiving: Arc::default(),
            changing: tokio::sync::Mutex::default(),
            serves_at,
            warned: Mutex::default(),
        }
    }

    pub fn cluster_id(&self) -> Option<u64> {
        self.log.saved(|saved| saved.cluster)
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
}

impl Cluster {
    pub fn metrics(&self) -> RaftMetrics<Types> {
        self.raft.metrics().borrow_watched().clone()
    }

    pub async fn status(&self) -> Status {
        let Local { config, log, lead, .. } = &*self.local;
        let metrics = self.metrics();
        let cluster = self.local.cluster_id();
        let role = match metrics.state {
            _ if cluster.is_none() => Role::Joining,
            ServerState::Leader => Role::Leader,
            ServerState::Candidate => Role::Candidate,
            ServerState::Follower => Role::Follower,
            ServerState::Learner | ServerState::Shutdown => Role::Learner,
        };
        let (leader, problem) = match lead.borrow().clone() {
            Lead::Here { .. } => (Some(config.id), None),
            Lead::There { node } => (Some(node), None),
            Lead::Nowhere(problem) => (None, Some(problem)),
        };
        let mut members = Vec::new();
        for (&id, node) in metrics.membership_config.nodes() {
            members.push(Member {
                id,
                address: node.addr.clone(),
                is_voter: has_settled_vote(&metrics, id),
                lag_bytes: self.lag_of(&metrics, id).await,
                silent_for: silence_of(&metrics, id),
            });
        }
        let acknowledged = log.replica().log().offsets.acknowledged().get();
        Status {
            group: cluster,
            node: config.id,
            role,
            term: metrics.current_term,
            leader,
            problem,
            acknowledged,
            members,
        }
    }

    async fn lag_of(&self, metrics: &RaftMetrics<Types>, id: u64) -> Option<u64> {
        let log = &self.local.log;
        let matched = *metrics.replication.as_ref()?.get(&id)?;
        let (last, end) = log.last();
        let seal = match matched {
            Some(matched) if last.is_some_and(|last| last.index <= matched.index) => return Some(0),
            Some(matched) => log.seal(matched.index).await.ok()?,
            None => None,
        };
        Some(end.saturating_sub(seal.map_or(log.replica().log().segments.start(), |seal| seal.end)))
    }
}

/// Whether a node votes, and no change of that is under way. Until then the cluster cannot do without any other voter.
fn has_settled_vote(metrics: &RaftMetrics<Types>, id: u64) -> bool {
    let memberships = [&metrics.membership_config, &metrics.committed_membership_config];
    memberships.iter().flat_map(|membership| membership.get_joint_config()).all(|voters| voters.contains(&id))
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
