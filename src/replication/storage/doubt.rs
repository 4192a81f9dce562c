//! What a node may have lost. This is worked out before its log is opened, since recovery erases the signs.
//!
//! A node that has told a leader that it has an entry must never help to elect one that lacks it. So after damage it
//! saves the latest entry that it may have had, and votes as if it still had that.

use std::path::Path;

use super::saved::Saved;
use super::seal::{Seal, max_record_len};
use crate::format::record_crc::{self, Presence};
use crate::log::Found;
use crate::replication::types::{Ballot, Id};
use crate::store::{Closed, StateFile};
use crate::{Error, ErrorKind, Options, Result};

/// What a node may have had if it does not even know its vote.
const ANYTHING: Id = Id { term: u64::MAX, leader: u64::MAX, index: u64::MAX };

/// What the files show of the log's end, from the last seal that is known to be acknowledged.
#[derive(Debug, Default)]
struct Tail {
    last_seal: Option<Seal>,
    /// The latest entry that a majority is known to have.
    settled: Option<Id>,
    has_damage: bool,
    /// The damage may hide further seals.
    ends_in_damage: bool,
    /// A broker has appended to the log.
    has_foreign_record: bool,
}

impl Tail {
    fn read(closed: &Closed, saved: &Saved) -> Result<Self> {
        let known_end = closed.acknowledged().max(saved.base).max(saved.members_end);
        let mut tail = Self::default();
        let from = known_end.saturating_sub(max_record_len());
        closed.scan()?.survey(closed.disk(), from, known_end, |found| match found {
            Found::Damage => (tail.has_damage, tail.ends_in_damage) = (true, true),
            Found::Record(view) => {
                let lacks_crc = record_crc::presence(view.properties()) == Presence::Absent;
                tail.has_foreign_record |= lacks_crc && view.offset() >= known_end;
                if let Some(seal) = Seal::of(view).filter(|seal| seal.end >= known_end) {
                    tail.settled = tail.settled.max(seal.settled());
                    tail.last_seal = Some(seal);
                    tail.ends_in_damage = false;
                }
            }
        })?;
        tail.ends_in_damage |= tail.last_seal.is_none() && known_end > saved.base;
        Ok(tail)
    }

    /// No entry that the node has had is later than this.
    fn latest_possible(&self, saved: &Saved) -> Option<Id> {
        if self.ends_in_damage {
            return saved.vote.map(Ballot::latest_possible);
        }
        self.last_seal.map(|seal| seal.id).or(saved.purged)
    }
}

/// The state in a node's files. `None` for a replica that has not been a node yet.
pub fn load(file: &StateFile, state: Option<&[u8]>, root: &Path, node: u64) -> Result<Option<Saved>> {
    // A node acts only on what is in both files, so one that is empty shows that it has promised nothing.
    if state == Some(&[]) {
        return Ok(None);
    }
    let saved = state.and_then(|state| Saved::decode(state, file.lacks_copy()));
    let what = "its files uringlog.replica.0 and .1 do not tell its last vote";
    let saved = saved.ok_or_else(|| Error::damaged(root, what))?;
    if saved.node != node {
        return Err(Error::invalid(format!("{} belongs to node {}, not {node}", root.display(), saved.node)));
    }
    Ok(Some(saved))
}

/// Saves what the node may lose when recovery cuts off the end of its log.
pub fn note_lost_tail(dir: &Path, options: &Options, node: u64) -> Result<()> {
    let Some(closed) = Closed::lock(dir, options)? else { return Ok(()) };
    let (mut file, state) = StateFile::load(closed.disk())?;
    let Some(mut saved) = load(&file, state.as_deref(), closed.disk().root(), node)? else { return Ok(()) };
    if is_alone(&saved) {
        return Ok(());
    }
    let tail = Tail::read(&closed, &saved)?;
    // A write that was cut short was never reported. But a lost sector looks the same, so what is settled still counts.
    let may_have_had = if tail.has_damage { tail.latest_possible(&saved) } else { tail.settled };
    if may_have_had <= saved.may_have_had {
        return Ok(());
    }
    if tail.has_damage {
        tracing::warn!("the end of this node's log is damaged; it gets that from the others again");
    }
    saved.may_have_had = may_have_had;
    file.save(&saved.encode()?)
}

/// Gives a node that cannot start because of `damage` an empty log, which the others then fill. It returns that error
/// if no other node can, or if the log has messages that they lack.
pub fn set_log_aside(dir: &Path, options: &Options, node: u64, has_peers: bool, damage: Error) -> Result<()> {
    let Some(closed) = Closed::lock(dir, options)? else { return Err(damage) };
    let (mut file, state) = StateFile::load(closed.disk())?;
    let mut saved = match load(&file, state.as_deref(), closed.disk().root(), node) {
        Err(error) if error.kind() == ErrorKind::Damaged && has_peers => {
            Saved { node, may_have_had: Some(ANYTHING), ..Saved::default() }
        }
        Ok(Some(saved)) if !is_alone(&saved) => saved,
        _ => return Err(damage),
    };
    let tail = match Tail::read(&closed, &saved) {
        Err(error) if error.kind() == ErrorKind::Damaged => Tail { ends_in_damage: true, ..Tail::default() },
        tail => tail?,
    };
    if tail.has_foreign_record && saved.cluster.is_some() {
        let what = "another program has written to this node's log, so it differs from the others; empty the directory";
        return Err(Error::damaged(closed.disk().root(), what));
    }
    tracing::warn!("{damage}; this node sets its log aside, and gets it from the others again");
    let first = Id { term: 0, leader: 0, index: 0 };
    saved.may_have_had = saved.may_have_had.max(tail.latest_possible(&saved)).or(Some(first));
    // This is saved first, since a crash can leave the log half gone.
    file.save(&saved.encode()?)?;
    let Saved { cluster, admitted_by, vote, may_have_had, .. } = saved;
    closed
        .set_log_aside(Saved { node, cluster, admitted_by, vote, may_have_had, ..Saved::default() }.encode()?)
}

/// Whether no other node need have what this one has.
fn is_alone(saved: &Saved) -> bool {
    let is_only_voter = saved
        .members
        .as_ref()
        .is_some_and(|(id, members)| Some(*id) >= saved.must_reach() && members.has_only_voter(saved.node));
    let has_not_joined = saved.cluster.is_none() && saved.may_have_had.is_none();
    saved.is_founding || is_only_voter || has_not_joined
}
