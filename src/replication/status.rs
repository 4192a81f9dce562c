//! What a node knows of its cluster.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::format::prometheus::Page;

/// What a node does in its cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Role {
    /// Its directory was empty, and it has neither founded a cluster nor been admitted to one.
    Joining,
    /// It copies the log, and has no vote until it has caught up.
    Learner,
    /// It copies the log, and votes.
    Follower,
    /// It has asked the others to let it lead.
    Candidate,
    /// It takes the appends, as long as it hears from a majority.
    Leader,
}

impl Role {
    const ALL: [Self; 5] = [Self::Joining, Self::Learner, Self::Follower, Self::Candidate, Self::Leader];
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Joining => "joining",
            Self::Learner => "learner",
            Self::Follower => "follower",
            Self::Candidate => "candidate",
            Self::Leader => "leader",
        })
    }
}

/// From [`Node::status`](super::Node::status) or [`Operator::status`](super::Operator::status).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The random number that tells this cluster from others. `None` while the node is joining.
    pub group: Option<u64>,
    /// The node that has answered.
    pub node: u64,
    /// What that does.
    pub role: Role,
    /// It grows with each election.
    pub term: u64,
    /// The node that takes appends, if this one knows of any.
    pub leader: Option<u64>,
    /// Why none does, otherwise.
    pub problem: Option<String>,
    /// The log offset up to which this node's readers see.
    pub acknowledged: u64,
    /// In order of their ids.
    pub members: Vec<Member>,
}

/// One node of a cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Member {
    /// Its id.
    pub id: u64,
    /// Its address for replication.
    pub address: String,
    /// Whether it counts towards a majority. It is false while that is being changed.
    pub is_voter: bool,
    /// How many bytes of the log it is not known to have. Only the leader can tell, and only once it has heard from it.
    pub lag_bytes: Option<u64>,
    /// How long ago it last answered the leader. Only the leader can tell, and only once it has.
    pub silent_for: Option<Duration>,
    /// How long ago the node that has answered last heard from it, or else how long that has been running.
    pub unheard_for: Duration,
    /// Whether it has said that its log is not the leader's. It then stops.
    pub has_diverged: bool,
    /// How many [erasures](crate::Store::erase_topic) it is not known to have finished.
    pub pending_erasures: u64,
    /// What an operator should know of it, as sentences: damage, a wrong clock, or settings that differ.
    pub problems: Vec<String>,
}

/// Who takes appends, as one node knew it at one time. From [`Node::leadership`](super::Node::leadership).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Leadership {
    /// `None` if the node knew of none.
    pub leader: Option<u64>,
    /// The number of that leader's election, or 0. A later leader has a higher one, or the same and a higher id.
    pub term: u64,
    /// How often the two had changed since the node's start.
    pub changes: u64,
}

impl Status {
    /// The role, the term and each node's lag, silence and problems, in Prometheus's text format.
    pub fn to_prometheus(&self) -> String {
        let mut page = Page { text: String::new(), labels: &[] };
        page.family("replication_role", "It is 1 for this node's role.", "gauge");
        for role in Role::ALL {
            page.sample("replication_role", &[("role", &role.to_string())], u64::from(role == self.role));
        }
        page.values(&[
            ("replication_term", "The number of the last election.", self.term),
            ("replication_leader", "The id of the node that takes appends, or 0.", self.leader.unwrap_or(0)),
            (
                "replication_acknowledged_offset",
                "The end of what a majority is known to have.",
                self.acknowledged,
            ),
        ]);
        page.family(
            "replication_lag_bytes",
            "On the leader, the bytes of log that a follower lacks.",
            "gauge",
        );
        for member in self.members.iter().filter(|member| member.id != self.node) {
            if let Some(lag) = member.lag_bytes {
                page.sample("replication_lag_bytes", &[("node", &member.id.to_string())], lag);
            }
        }
        page.family("replication_silent_seconds", "How long this node has not heard from another.", "gauge");
        for member in self.members.iter().filter(|member| member.id != self.node) {
            page.sample(
                "replication_silent_seconds",
                &[("node", &member.id.to_string())],
                member.unheard_for.as_secs_f64(),
            );
        }
        page.family(
            "replication_problems",
            "How many problems the cluster's status names for a node.",
            "gauge",
        );
        for member in &self.members {
            page.sample("replication_problems", &[("node", &member.id.to_string())], member.problems.len());
        }
        page.text
    }
}
