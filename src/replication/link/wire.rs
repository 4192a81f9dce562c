//! What nodes say to each other. A frame is a big-endian length of 4 bytes, and one of these in postcard's encoding.
//!
//! That encoding goes by position. So a release that changes a variant needs another [`PROTOCOL`]. The [`Hello`] and the
//! [`Refusal`] must never change, so that any two releases can tell each other that they differ.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::replication::status::Status;
use crate::replication::types::{Ballot, Digest, Id, Members, Witness};
use crate::{Error, ErrorKind};

/// It opens the first frame of every connection.
pub const PROTOCOL: [u8; 10] = *b"uringlog/2";

/// The first frame of a connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub protocol: [u8; 10],
    /// `None` for an operator.
    pub from: Option<Identity>,
    /// The node that the caller means to reach.
    pub to: Option<u64>,
}

/// What a node says of itself. It answers a [`Hello`] with this.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub node: u64,
    pub cluster: Option<u64>,
    pub address: String,
    pub segment_size: u64,
    /// Where its server takes clients. It is empty if it has none.
    pub serves_at: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Only a node of the same cluster may make these.
    Raft(RaftRequest),
    Status,
    /// Only the leader takes these.
    Change(Change),
    Report,
    /// Asks the leader for an offset that covers all that has been acknowledged until now.
    Barrier,
    /// Asks a node of the same cluster for the intact bytes from this log offset on.
    Bytes {
        from: u64,
    },
}

/// What each node asks each other one for, several times a second.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub cluster: Option<u64>,
    /// What its own clock shows.
    pub time_ms: i64,
    pub has_messages: bool,
    /// If it leads, its vote and its last entry.
    pub leads: Option<(Ballot, Id)>,
    /// Whether it follows a leader, and could take over from that.
    pub could_lead: bool,
    /// Whether it has lost entries, and has not got them again.
    pub has_lost: bool,
    pub is_hung: bool,
    pub has_diverged: bool,
    /// It has carried out the erasures that were ordered before this log offset.
    pub erased_before: u64,
    /// Why its log cannot grow.
    pub refusal: Option<String>,
    pub problems: Vec<String>,
    /// A checksum of each setting that all nodes should share, by its name.
    pub settings: BTreeMap<String, u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RaftRequest {
    Append {
        vote: Ballot,
        previous: Option<Id>,
        previous_digest: Option<Digest>,
        committed: Option<Id>,
        entries: Vec<RawEntry>,
    },
    Vote {
        vote: Ballot,
        last: Option<Id>,
        is_trial: bool,
        handed_over_by: Option<Ballot>,
    },
    TakeLead {
        vote: Ballot,
        to: u64,
        last: Option<Id>,
    },
    Snapshot(SnapshotPart),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RawEntry {
    pub id: Id,
    pub members: Option<Members>,
    pub start: u64,
    pub bytes: Bytes,
    pub digest: Digest,
}

/// The parts of one snapshot come on one connection, in this order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SnapshotPart {
    Begin { start: u64, end: u64, whole_from: u64 },
    Log { records: Bytes, end: u64 },
    Catalog(Bytes),
    Tables(Bytes),
    End { vote: Ballot, last: Witness, history: Vec<Witness>, members: (Id, Members), end: u64, anchor: u32 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// A node with an empty directory asks to be let in.
    Admit {
        node: u64,
        address: String,
    },
    Add {
        node: u64,
        address: String,
    },
    Remove {
        node: u64,
    },
    Transfer {
        to: Option<u64>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Refused(Refusal),
    Done,
    Welcome(Identity),
    Matches(Option<Id>),
    Lacks(Id),
    /// The node's own vote, in answer to an append with a lower one, or to a snapshot.
    HasVoted(Ballot),
    Vote {
        vote: Ballot,
        last: Option<Id>,
        is_granted: bool,
        /// For its last entry that is acknowledged, and for its last of all.
        witnesses: [Option<Witness>; 2],
    },
    Status(Status),
    Admitted {
        cluster: u64,
        by: Id,
    },
    /// Only the leader can do this, and it has this address.
    AskLeader(String),
    Report(Report),
    /// A barrier, or where a snapshot is to go on.
    Offset(u64),
    Bytes(Bytes),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub text: String,
    /// Whether the request or the caller's settings are wrong, so that trying again cannot help.
    pub is_final: bool,
}

impl From<Error> for Answer {
    fn from(error: Error) -> Self {
        Self::Refused(Refusal { text: error.to_string(), is_final: error.kind() == ErrorKind::InvalidInput })
    }
}

impl Answer {
    /// The error for an answer that the caller did not hope for.
    pub fn into_error(self) -> Error {
        match self {
            Self::Refused(Refusal { text, is_final: true }) => Error::invalid(text),
            Self::Refused(Refusal { text, is_final: false }) => Error::not_leader(None, text),
            _ => Error::new(ErrorKind::Io, "a node has given an answer that does not fit the request"),
        }
    }
}

#[cfg(any(test, fuzzing))]
pub fn exercise(bytes: &[u8]) {
    fn survives<T: Serialize + serde::de::DeserializeOwned + PartialEq>(bytes: &[u8]) -> bool {
        let Ok(value) = postcard::from_bytes::<T>(bytes) else { return true };
        crate::replication::types::encode(&value, Vec::new())
            .is_ok_and(|it| postcard::from_bytes(&it) == Ok(value))
    }
    assert!(survives::<Hello>(bytes) && survives::<Request>(bytes) && survives::<Answer>(bytes));
}

#[test]
fn raft_requests_keep_their_bytes() {
    let vote = Ballot { term: 7, node: 2, is_granted: true };
    let id = Id { term: 7, leader: 2, index: 9 };
    let entries = vec![RawEntry {
        id,
        members: None,
        start: 5,
        bytes: Bytes::from_static(&[42]),
        digest: Digest { spell: 8, crc: 6 },
    }];
    let cases: [(RaftRequest, &[u8]); 4] = [
        (
            RaftRequest::Append { vote, previous: None, previous_digest: None, committed: Some(id), entries },
            &[0, 0, 7, 2, 1, 0, 0, 1, 7, 2, 9, 1, 7, 2, 9, 0, 5, 1, 42, 8, 6],
        ),
        (
            RaftRequest::Vote { vote, last: Some(id), is_trial: false, handed_over_by: Some(vote) },
            &[0, 1, 7, 2, 1, 1, 7, 2, 9, 0, 1, 7, 2, 1],
        ),
        (RaftRequest::TakeLead { vote, to: 3, last: None }, &[0, 2, 7, 2, 1, 3, 0]),
        (RaftRequest::Snapshot(SnapshotPart::Begin { start: 5, end: 6, whole_from: 7 }), &[0, 3, 0, 5, 6, 7]),
    ];
    for (request, bytes) in cases {
        assert_eq!(postcard::from_bytes(bytes), Ok(Request::Raft(request)));
    }
}
