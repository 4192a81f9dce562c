//! The types that openraft works with, and the plain ones that stand for them in files and frames.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use bytes::Bytes;
use openraft::entry::{RaftEntry, RaftPayload};
use openraft::impls::leader_id_adv::LeaderId;
use openraft::{BasicNode, EntryPayload};
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

openraft::declare_raft_types!(pub Types: D = Appends, R = (), Entry = Entry);

pub type LogId = openraft::LogId<LeaderId<u64, u64>>;
pub type Vote = openraft::type_config::alias::VoteOf<Types>;
pub type Membership = openraft::Membership<u64, BasicNode>;
pub type StoredMembership = openraft::type_config::alias::StoredMembershipOf<Types>;

/// What the leader proposes: all that has been appended to its log since the last entry.
#[derive(Clone, Copy, Debug)]
pub struct Appends;

impl fmt::Display for Appends {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("appends")
    }
}

/// One entry of Raft's log. Each is a stretch of the commit log, which ends with a seal.
#[derive(Clone, Debug)]
pub struct Entry {
    pub id: LogId,
    pub membership: Option<Membership>,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub enum Content {
    /// The leader has just made the entry, and has yet to seal it.
    Unsealed,
    /// It is in this node's log, up to this offset.
    EndsAt(u64),
    /// It is on its way to another node.
    Raw { start: u64, bytes: Bytes, digest: Digest },
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}

impl RaftEntry for Entry {
    type CommittedLeaderId = LeaderId<u64, u64>;
    type Payload = EntryPayload<Appends, Membership>;

    fn new(id: LogId, payload: Self::Payload) -> Self {
        Self { id, membership: payload.get_membership(), content: Content::Unsealed }
    }

    fn log_id_parts(&self) -> (&Self::CommittedLeaderId, u64) {
        (&self.id.leader_id, self.id.index)
    }

    fn get_membership(&self) -> Option<Membership> {
        self.membership.clone()
    }
}

/// A [`LogId`], with the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id {
    pub term: u64,
    pub leader: u64,
    pub index: u64,
}

impl Id {
    /// The term and the leader, in their order.
    pub fn made_by(self) -> (u64, u64) {
        (self.term, self.leader)
    }
}

impl From<LogId> for Id {
    fn from(id: LogId) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
    }
}

impl From<Id> for LogId {
    fn from(id: Id) -> Self {
        Self::new(LeaderId { term: id.term, node_id: id.leader }, id.index)
    }
}

/// Shows which log a node has: two logs are the same up to an entry if they have the same digest for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Witness {
    pub id: Id,
    pub digest: Digest,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    /// A random number that is the same in all entries of one leader's term. It is 0 in those of an earlier release.
    pub spell: u32,
    /// The CRC-32 of the entry's seal.
    pub crc: u32,
}

/// A [`Vote`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ballot {
    pub term: u64,
    pub node: u64,
    /// Whether a majority has granted it.
    pub is_granted: bool,
}

impl Ballot {
    /// Whether it is for the leader that made an entry, or for a later one.
    pub fn covers(self, id: Id) -> bool {
        (self.term, self.node) >= (id.term, id.leader)
    }

    /// No entry that a node with this vote has taken can be later than this.
    pub fn latest_possible(self) -> Id {
        Id { term: self.term, leader: self.node, index: u64::MAX }
    }
}

impl From<Vote> for Ballot {
    fn from(vote: Vote) -> Self {
        Self { term: vote.leader_id.term, node: vote.leader_id.node_id, is_granted: vote.committed }
    }
}

impl From<Ballot> for Vote {
    fn from(ballot: Ballot) -> Self {
        Self { leader_id: LeaderId { term: ballot.term, node_id: ballot.node }, committed: ballot.is_granted }
    }
}

/// A [`Membership`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    /// There are two sets while the cluster goes from one to the other.
    voters: Vec<BTreeSet<u64>>,
    addresses: BTreeMap<u64, String>,
}

impl From<&Membership> for Members {
    fn from(membership: &Membership) -> Self {
        let addresses = membership.nodes().map(|(&id, node)| (id, node.addr.clone())).collect();
        Self { voters: membership.get_joint_config().clone(), addresses }
    }
}

impl Members {
    pub fn has_only_voter(&self, node: u64) -> bool {
        self.voters.iter().flatten().all(|&voter| voter == node)
    }

    /// As they are saved, with the entry that has them.
    pub fn stored_at(self, id: Id) -> Result<StoredMembership> {
        Ok(StoredMembership::new(Some(id.into()), self.try_into()?))
    }
}

impl TryFrom<Members> for Membership {
    type Error = Error;

    fn try_from(members: Members) -> Result<Self> {
        let nodes = members.addresses.into_iter().map(|(id, address)| (id, BasicNode::new(address)));
        let nodes: BTreeMap<u64, BasicNode> = nodes.collect();
        Self::new(members.voters, nodes)
            .map_err(|cause| Error::invalid(format!("the membership makes no sense: {cause}")))
    }
}

/// Encodes one of the plain types.
pub fn encode(value: &impl Serialize, out: Vec<u8>) -> Result<Vec<u8>> {
    postcard::to_extend(value, out).map_err(|cause| Error::invalid(format!("cannot encode a value: {cause}")))
}

/// Runs a call that may wait for the disk, on a thread where it holds up no heartbeat.
pub async fn blocking<T: Send + 'static>(call: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(call).await;
    outcome.unwrap_or_else(|cause| {
        Err(Error::new(ErrorKind::Failed, format!("replication has failed: {cause}")))
    })
}
