//! What a node keeps beside its log, in `uringlog.replica.0` and `.1`.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::replication::types::{Ballot, Digest, Id, Members, StoredMembership, Witness, encode};

const VERSION: u8 = 2;
/// It lacks the last three fields, and was written to only one of the files.
const FIRST_VERSION: u8 = 1;
const MAX_HISTORY: usize = 128;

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
    /// The digest of the entry `purged`.
    pub purged_digest: Option<Digest>,
    /// Set after damage: the node may have told a leader that it has the entries up to this one.
    pub may_have_had: Option<Id>,
    /// The last entry of each of the latest leaders that another has followed, in order. It outlasts retention.
    pub history: Vec<Witness>,
}

impl Saved {
    pub fn encode(&self) -> Result<Vec<u8>> {
        encode(self, vec![VERSION])
    }

    /// `None` if the bytes are not known to hold the latest state.
    pub fn decode(bytes: &[u8], lacks_copy: bool) -> Option<Self> {
        match bytes.split_first()? {
            (&VERSION, fields) => postcard::from_bytes(fields).ok(),
            (&FIRST_VERSION, fields) if !lacks_copy => {
                postcard::from_bytes(&[fields, &[0, 0, 0]].concat()).ok()
            }
            _ => None,
        }
    }

    pub fn membership(&self) -> Result<StoredMembership> {
        self.members.clone().map_or(Ok(StoredMembership::default()), |(id, members)| members.stored_at(id))
    }

    /// Adds the last entry of a leader's term, unless that has been done.
    pub fn end_spell(&mut self, last: Witness) {
        if self.history.last().is_none_or(|known| known.id < last.id) {
            self.history.push(last);
        }
        self.history.drain(..self.history.len().saturating_sub(MAX_HISTORY));
    }

    /// The node neither stands for election nor votes for another, until that has this entry or a later one.
    pub fn must_reach(&self) -> Option<Id> {
        self.admitted_by.max(self.may_have_had)
    }
}
