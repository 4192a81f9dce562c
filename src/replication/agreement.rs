//! Finding out that two nodes' logs have diverged.
//!
//! Raft takes two entries with the same term and index to be the same. That does not hold for a copy of a directory that
//! has run apart from its cluster. So nodes compare digests too. Such a copy gets no vote, and stops when a leader calls.

use super::storage::RaftLog;
use super::types::{Ballot, Id, Witness};
use crate::Result;

/// Fails if this node's log contradicts an entry of a leader's, whose digest may not be known.
pub fn check_entry(log: &RaftLog, leader: Ballot, id: Id, digest: Option<u32>) -> Result<()> {
    let Some((own, is_acknowledged)) = log.witness(id.index) else { return Ok(()) };
    let contradicts = if own.id == id {
        digest.is_some_and(|digest| digest != own.digest)
    } else {
        // A leader that has been deposed may have other entries.
        is_acknowledged
            && log.saved(|saved| saved.vote.is_none_or(|vote| leader.covers(vote.latest_possible())))
    };
    if contradicts { Err(log.divergence(id.index)) } else { Ok(()) }
}

/// What a voter shows the candidate.
pub fn witnesses(log: &RaftLog) -> [Option<Witness>; 2] {
    [log.acknowledged().ok().flatten(), log.last().0].map(|id| Some(log.witness(id?.index)?.0))
}

/// Whether this node, as a candidate, has all that a voter has acknowledged, and no other entry under the same id.
pub fn accepts_voter(log: &RaftLog, [acknowledged, last]: [Option<Witness>; 2]) -> bool {
    let own = |theirs: Witness| log.witness(theirs.id.index).map(|(own, _)| own);
    let reaches = |theirs: Witness| log.last().0.is_some_and(|last| last.index >= theirs.id.index);
    acknowledged.is_none_or(|theirs| reaches(theirs) && own(theirs).is_none_or(|own| own == theirs))
        && last.is_none_or(|theirs| own(theirs).is_none_or(|own| own.id != theirs.id || own == theirs))
}
