//! Finding out that two nodes' logs have diverged.
//!
//! Raft takes two entries with the same term and index to be the same. That does not hold for a copy of a directory that
//! has run apart from its cluster. So nodes compare digests too. Such a copy cannot win an election, and stops when a
//! leader calls.
//!
//! An entry that has been purged is judged by the history of leaders. A copy has had an election of its own, so its
//! history differs there, even if it has the same terms.

use super::storage::RaftLog;
use super::types::{Ballot, Digest, Id, Witness};
use crate::Result;

/// Fails if this node's log contradicts an entry of a leader's, whose digest may not be known.
pub fn check_entry(log: &RaftLog, leader: Ballot, id: Id, digest: Option<Digest>) -> Result<()> {
    let contradicts = match log.witness(id.index) {
        Some((own, _)) if own.id == id => digest.is_some_and(|digest| digest != own.digest),
        Some((_, is_acknowledged)) => is_acknowledged && is_current(log, leader),
        None if log.saved(|saved| saved.purged).is_some_and(|purged| id.index < purged.index) => {
            is_current(log, leader)
                && digest.is_some_and(|digest| excludes(&log.history(), Witness { id, digest }))
        }
        None => false,
    };
    if contradicts { Err(log.divergence(id.index)) } else { Ok(()) }
}

/// Fails if a snapshot lacks what this node has acknowledged. `earlier` is its history before the leader of `last`.
pub fn check_snapshot(log: &RaftLog, leader: Ballot, earlier: &[Witness], last: Witness) -> Result<()> {
    let [Some(own), _] = witnesses(log) else { return Ok(()) };
    let is_outlived = own.id.index > last.id.index && own.id < last.id;
    if is_current(log, leader) && (is_outlived || excludes(&[earlier, &[last]].concat(), own)) {
        return Err(log.divergence(own.id.index));
    }
    Ok(())
}

/// What a voter shows the candidate.
pub fn witnesses(log: &RaftLog) -> [Option<Witness>; 2] {
    [log.acknowledged().ok().flatten(), log.last().0].map(|id| Some(log.witness(id?.index)?.0))
}

/// Whether this node, as a candidate, has all that a voter has acknowledged, and no other entry under the same id.
pub fn accepts_voter(log: &RaftLog, [acknowledged, last]: [Option<Witness>; 2]) -> bool {
    let own = |theirs: Witness| log.witness(theirs.id.index).map(|(own, _)| own);
    let reaches = |theirs: Witness| log.last().0.is_some_and(|last| last.index >= theirs.id.index);
    let has = |theirs: Witness| match own(theirs) {
        Some(own) => own == theirs,
        None => reaches(theirs) && !excludes(&log.history(), theirs),
    };
    acknowledged.is_none_or(has)
        && last.is_none_or(|theirs| own(theirs).is_none_or(|own| own.id != theirs.id || own == theirs))
}

/// A leader that has been deposed may have other entries than those that are acknowledged.
fn is_current(log: &RaftLog, leader: Ballot) -> bool {
    log.saved(|saved| saved.vote.is_none_or(|vote| leader.covers(vote.latest_possible())))
}

/// Whether a history shows that its log has another entry at the index of this one.
fn excludes(history: &[Witness], entry: Witness) -> bool {
    let Some(at) = history.iter().position(|last| last.id.index >= entry.id.index) else { return false };
    let last = history[at];
    let is_before_history = at == 0 && entry.id.made_by() < last.id.made_by();
    !is_before_history && (last.id.made_by(), last.digest.spell) != (entry.id.made_by(), entry.digest.spell)
}
