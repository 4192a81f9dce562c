//! What a node keeps beside its log, in `uringlog.replica.0` and `.1`.

use serde::{Deserialize, Serialize};

use crate::replication::types::{Ballot, Id, Members, StoredMembership, encode};

const VERSION: u8 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saved {
    pub node: u64,
    /// `None` until the node has founded a cluster, or has been admitted to one.
    pub cluster: Option<u64>,
    /// Set on the founder until all its peers vote. It takes no appends until then.
    pub is_founding: bool,
    /// The entry that admitted this node. It may have forgotten earlier promises, so it helps no node that lacks this.
    pub admitted_by: Option<Id>,
    pub vote: Option<Ballot>,
    pub purged: Option<Id>,
    /// The log offset at which the entry after `purged` starts.
    pub base: u64,
    /// The last membership that has been applied.
    pub members: Option<(Id, Members)>,
    /// The log offset at which its entry ends.
    pub members_end: u64,
}

impl Saved {
    pub fn encode(&self) -> Vec<u8> {
        encode(self, vec![VERSION])
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(&[VERSION])?).ok()
    }

    pub fn membership(&self) -> StoredMembership {
        let stored = |(id, members): (Id, Members)| StoredMembership::new(Some(id.into()), members.into());
        self.members.clone().map(stored).unwrap_or_default()
    }
}
