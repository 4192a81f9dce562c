//! A replica, seen as a sequence of entries.
//!
//! Invariant: the acknowledged offset is always the end of an entry, so it tells after a restart what was applied.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use tokio::sync::RwLock;

use super::doubt;
use super::saved::Saved;
use super::seal::{self, Link, MEMBERS, Seal, skipped_to};
use crate::log::{self, Cursor, Log};
use crate::mapped::Segments;
use crate::replication::types::{Content, Digest, Entry, Id, Members, Witness, blocking, encode};
use crate::store::{Hold, Incoming, Seed, StateFile};
use crate::sync::{Waited, Watermark, any_of, lock};
use crate::{Error, ErrorKind, LogOffset, Options, Replica, Result};

/// A node whose disk is full tries this often, in case retention makes room. Then it stops, so that no ticket waits for
/// it, and another node can lead.
const TRIES: u32 = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// Entries further behind the end than this may have to come from the disk.
const CACHED_BYTES: u64 = 16 << 20;
/// A read that has met damage is tried this often, while that is being mended.
const MENDING_PAUSE: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub struct RaftLog {
    replica: Replica,
    hold: Arc<Hold>,
    /// Held while the state is saved. `known` has what it holds.
    file: Mutex<StateFile>,
    known: Mutex<Known>,
    /// Held for writing while the log is truncated or replaced, so that tasks await that and do not block.
    truncating: RwLock<()>,
    /// How long a read waits for damage to be mended. It does not wait until this is set.
    pub mending_patience: OnceLock<Duration>,
    /// The first damage that a read has given up on. openraft keeps only the text of an error.
    pub damage: OnceLock<Error>,
}

#[derive(Debug)]
struct Known {
    saved: Saved,
    /// The seals that have not been purged.
    entries: Option<Entries>,
}

#[derive(Clone, Copy, Debug)]
struct Entries {
    first_index: u64,
    last: Seal,
}

impl Entries {
    fn seal(self, segments: &Segments, index: u64) -> Result<Option<Seal>> {
        let is_there = (self.first_index..=self.last.id.index).contains(&index);
        is_there.then(|| self.last.first_that(segments, |at, _| at >= index)).transpose()
    }
}

impl RaftLog {
    pub fn open(dir: &Path, options: Options, node: u64) -> Result<Arc<Self>> {
        doubt::note_lost_tail(dir, &options, node)?;
        let hold = Arc::new(Hold {
            expired: Watermark::new(0),
            wanted: Watermark::new(0),
            released: Watermark::new(0),
        });
        let replica = Replica::open_with(dir, options, Some(Arc::clone(&hold)))?;
        let Log { segments, offsets, .. } = replica.log();
        let root = replica.store().disk().root();
        let (mut file, state) = StateFile::load(replica.store().disk())?;
        let saved = doubt::load(&file, state.as_deref(), root, node)?;
        let saved =
            saved.unwrap_or_else(|| Saved { node, base: offsets.written().get(), ..Saved::default() });
        // A crash may have left the state in one of the files, or in the page cache alone. It is about to be acted on.
        file.save(&saved.encode()?)?;
        let applied = saved.base.max(saved.members_end).max(offsets.acknowledged().get());
        if segments.start() > saved.base || offsets.written().get() < applied {
            let what = format!("its log should reach from offset {} to {applied}", saved.base);
            return Err(Error::damaged(root, what));
        }
        replica.acknowledge(LogOffset(applied))?;
        hold.released.advance(saved.base);

        let mut last = (applied > saved.base).then(|| Seal::ending_at(segments, applied)).transpose()?;
        let mut cursor = Cursor::new(applied);
        while let Some(found) = cursor.next(segments, offsets.written().get())? {
            last = Seal::of(found.view).or(last);
        }
        let first_index = saved.purged.map_or(0, |purged| purged.index + 1);
        let known = Known { saved, entries: last.map(|last| Entries { first_index, last }) };
        Ok(Arc::new(Self {
            replica,
            hold,
            file: Mutex::new(file),
            known: Mutex::new(known),
            truncating: RwLock::new(()),
            mending_patience: OnceLock::new(),
            damage: OnceLock::new(),
        }))
    }

    pub fn replica(&self) -> &Replica {
        &self.replica
    }

    pub fn hold(&self) -> &Hold {
        &self.hold
    }

    pub fn saved<T>(&self, look: impl FnOnce(&Saved) -> T) -> T {
        look(&lock(&self.known).saved)
    }

    /// Changes the state durably. Nobody sees the change before that.
    pub async fn save(self: &Arc<Self>, change: impl FnOnce(&mut Saved) + Send + 'static) -> Result<()> {
        let this = Arc::clone(self);
        blocking(move || {
            let mut file = lock(&this.file);
            let mut saved = this.saved(Saved::clone);
            change(&mut saved);
            file.save(&saved.encode()?)?;
            lock(&this.known).saved = saved;
            Ok(())
        })
        .await
    }

    /// The last entry, or else the last that has been purged, and where it ends.
    pub fn last(&self) -> (Option<Id>, u64) {
        let Known { saved, entries } = &*lock(&self.known);
        entries.map_or((saved.purged, saved.base), |entries| (Some(entries.last.id), entries.last.end))
    }

    /// Whether the log has all that this node may ever have promised.
    pub fn is_complete(&self) -> bool {
        self.last().0 >= self.saved(Saved::must_reach)
    }

    /// Whether damage has taken entries that the log has not got again.
    pub fn has_lost(&self) -> bool {
        self.last().0 < self.saved(|saved| saved.may_have_had)
    }

    /// The last entry that is acknowledged.
    pub fn acknowledged(&self) -> Result<Option<Id>> {
        let (purged, base) = self.saved(|saved| (saved.purged, saved.base));
        let _held = self.truncating.try_read().map_err(|_| busy())?;
        self.replica.with_log(|log| match log.offsets.acknowledged().get() {
            end if end > base => Ok(Some(Seal::ending_at(&log.segments, end)?.id)),
            _ => Ok(purged),
        })
    }

    /// The witness for the entry with an index, and whether that is acknowledged. It never waits, and is `None` if that
    /// cannot be told now.
    pub fn witness(&self, index: u64) -> Option<(Witness, bool)> {
        let (purged, digest) = self.saved(|saved| (saved.purged, saved.purged_digest));
        if let Some(id) = purged.filter(|purged| purged.index == index) {
            return Some((Witness { id, digest: digest? }, true));
        }
        let seal = self.seal_now(index).ok()??;
        Some((seal.witness(), seal.end <= self.replica.log().offsets.acknowledged().get()))
    }

    /// The last acknowledged entry of each of the latest leaders, in order.
    pub fn history(&self) -> Vec<Witness> {
        let last = self.acknowledged().ok().flatten().and_then(|id| self.witness(id.index));
        // This is read second, so that it has every leader before the last.
        let mut history = self.saved(|saved| saved.history.clone());
        history.extend(
            last.map(|(last, _)| last).filter(|last| history.last().is_none_or(|known| known.id < last.id)),
        );
        history
    }

    /// `None` if the entry has been purged, or has not been written.
    pub async fn seal(&self, index: u64) -> Result<Option<Seal>> {
        self.look(|segments, entries| entries.seal(segments, index)).await
    }

    /// As [`seal`](Self::seal), but it fails where that would wait.
    pub fn seal_now(&self, index: u64) -> Result<Option<Seal>> {
        let _held = self.truncating.try_read().map_err(|_| busy())?;
        let Some(entries) = lock(&self.known).entries else { return Ok(None) };
        self.replica.with_log(|log| entries.seal(&log.segments, index))
    }

    /// The first entry that ends at or after a log offset.
    pub async fn reaching(&self, offset: u64) -> Result<Option<Seal>> {
        let find = |segments: &Segments, entries: Entries| {
            entries
                .last
                .first_that(segments, |index, end| index >= entries.first_index && end >= offset)
                .map(Some)
        };
        self.look(find).await
    }

    /// The entries that are there of those with these indices, without their bytes.
    pub async fn entries(&self, indices: Range<u64>) -> Result<Vec<Entry>> {
        let entry = |segments: &Segments, seal: Seal| {
            let membership = seal.members(segments)?.map(TryInto::try_into).transpose()?;
            Ok(Entry { id: seal.id.into(), membership, content: Content::EndsAt(seal.end) })
        };
        self.look(|segments, all| {
            seals(segments, all, indices.clone())?.into_iter().map(|it| entry(segments, it)).collect()
        })
        .await
    }

    /// The first of the entries with these indices, with their bytes: as many as it takes to reach `max_len`.
    pub async fn raw_entries(self: &Arc<Self>, indices: Range<u64>, max_len: u64) -> Result<Vec<Entry>> {
        self.once_mended(|| self.read_entries(indices.clone(), max_len)).await
    }

    async fn read_entries(self: &Arc<Self>, indices: Range<u64>, max_len: u64) -> Result<Vec<Entry>> {
        let _held = self.truncating.read().await;
        let Some(all) = lock(&self.known).entries else { return Ok(Vec::new()) };
        let mut seals = self.replica.with_log(|log| seals(&log.segments, all, indices))?;
        let start = seals.first().map_or(all.last.end, |first| first.start);
        seals.retain(|seal| seal.start < start + max_len);
        let this = Arc::clone(self);
        let read = move || {
            let entry = |segments: &Segments, seal: &Seal| {
                let bytes = log::read_raw(segments, seal.start..seal.end, usize::MAX)?.bytes.into();
                let membership = seal.members(segments)?.map(TryInto::try_into).transpose()?;
                Ok(Entry {
                    id: seal.id.into(),
                    membership,
                    content: Content::Raw { start: seal.start, bytes, digest: seal.witness().digest },
                })
            };
            this.replica.with_log(|log| seals.iter().map(|seal| entry(&log.segments, seal)).collect())
        };
        if all.last.end - start > CACHED_BYTES { blocking(read).await } else { read() }
    }

    /// Writes the next entry, and returns its end.
    pub async fn write(self: &Arc<Self>, entry: &Entry) -> Result<u64> {
        let (_, start) = self.last();
        let mut tries = 1;
        let end = loop {
            let written = match &entry.content {
                Content::Raw { start: theirs, bytes, .. } if *theirs == start => {
                    self.copy(start, bytes).await
                }
                Content::Unsealed => self.append_seal(entry, start).await,
                _ => {
                    return Err(Error::invalid(format!(
                        "entry {entry} does not start at log offset {start}"
                    )));
                }
            };
            match written {
                // This node still took an append of its own.
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) if matches!(error.kind(), ErrorKind::NoSpace | ErrorKind::Io) && tries < TRIES => {
                    tries += 1;
                    // Retention would wait for a part of an entry to be acknowledged.
                    if matches!(entry.content, Content::Raw { .. }) {
                        self.truncate_at(start).await?;
                    }
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                written => break written?,
            }
        };
        let log = self.replica.log();
        log.offsets.requested().advance(end);
        any_of([(log.offsets.in_file(), end)]).await;
        let last = self.replica.with_log(|log| Seal::ending_at(&log.segments, end))?;
        if last.id != entry.id.into() {
            return Err(Error::invalid(format!("the bytes of entry {entry} end with the seal of another")));
        }
        let previous = self.last_digest().zip(last.link.map(|link| link.previous));
        if previous.is_some_and(|(own, theirs)| theirs != 0 && theirs != own.crc) {
            self.truncate_at(start).await?;
            return Err(self.divergence(last.id.index.saturating_sub(1)));
        }
        let entries = &mut lock(&self.known).entries;
        *entries = Some(Entries { first_index: entries.map_or(last.id.index, |all| all.first_index), last });
        Ok(end)
    }

    /// Acknowledges the log up to the end of an entry that a majority has, once this node has it too.
    pub async fn acknowledge(&self, end: u64) -> Result<()> {
        let _held = self.truncating.read().await;
        self.await_durable(end).await?;
        self.replica.log().offsets.epochs().inspect(|epochs| epochs.acknowledge(end));
        Ok(())
    }

    pub async fn await_durable(&self, end: u64) -> Result<()> {
        let log = self.replica.log();
        match any_of([(log.offsets.durable(), end)]).await {
            Waited::Reached => Ok(()),
            Waited::Closed | Waited::TimedOut => Err(log.offsets.stop_error()),
        }
    }

    /// Erases the entries from this index on.
    pub async fn truncate(self: &Arc<Self>, index: u64) -> Result<()> {
        let Some(all) = lock(&self.known).entries else { return Ok(()) };
        let Some(first_gone) = self.seal(index.max(all.first_index)).await? else { return Ok(()) };
        let kept = match first_gone.id.index.checked_sub(1) {
            Some(index) => self.seal(index).await?,
            None => None,
        };
        lock(&self.known).entries = kept.map(|last| Entries { last, ..all });
        self.truncate_at(first_gone.start).await
    }

    /// Forgets the entries up to this one, and lets retention delete them.
    pub async fn purge(self: &Arc<Self>, id: Id) -> Result<()> {
        if self.saved(|saved| saved.purged >= Some(id)) {
            return Ok(());
        }
        let (last, end) = self.last();
        let seal = self.seal(id.index).await?;
        let base = match seal {
            Some(seal) => seal.end,
            None if last.is_some_and(|last| last.index < id.index) => end,
            None => self.saved(|saved| saved.base),
        };
        let digest = seal.filter(|seal| seal.id == id).map(|seal| seal.witness().digest);
        self.save(move |saved| (saved.purged, saved.purged_digest, saved.base) = (Some(id), digest, base))
            .await?;
        let mut known = lock(&self.known);
        let left = known.entries.filter(|all| all.last.id.index > id.index);
        known.entries = left.map(|all| Entries { first_index: all.first_index.max(id.index + 1), ..all });
        drop(known);
        self.hold.released.advance(base);
        Ok(())
    }

    /// Replaces the log by one that has been received. Its last entry is `last`.
    pub async fn install(
        self: &Arc<Self>,
        incoming: Incoming,
        seed: Seed,
        last: Witness,
        members: (Id, Members),
        history: Vec<Witness>,
    ) -> Result<()> {
        let _held = self.truncating.write().await;
        let this = Arc::clone(self);
        blocking(move || {
            let mut file = lock(&this.file);
            let base = seed.mark.offset;
            let saved = this.saved(Saved::clone);
            let saved = Saved {
                purged: Some(last.id),
                purged_digest: Some(last.digest),
                base,
                members: Some(members),
                members_end: base,
                history,
                ..saved
            };
            this.replica.install_log(incoming, seed, saved.encode()?)?;
            *file = StateFile::load(this.replica.store().disk())?.0;
            *lock(&this.known) = Known { saved, entries: None };
            this.hold.released.advance(base);
            Ok(())
        })
        .await
    }

    /// The error for a log whose entry with this index is not the leader's, although it must be.
    pub fn divergence(&self, index: u64) -> Error {
        let what = format!(
            "its log has diverged from the leader's by entry {index}, as a copy does that has run apart from its \
             cluster; keep what you need of it, and empty the directory"
        );
        Error::damaged(self.replica.store().disk().root(), what)
    }

    fn last_digest(&self) -> Option<Digest> {
        let Known { saved, entries } = &*lock(&self.known);
        entries.map(|entries| entries.last.witness().digest).or(saved.purged_digest)
    }

    async fn look<T: Default>(&self, find: impl Fn(&Segments, Entries) -> Result<T>) -> Result<T> {
        let attempt = || async {
            let _held = self.truncating.read().await;
            let Some(entries) = lock(&self.known).entries else { return Ok(T::default()) };
            self.replica.with_log(|log| find(&log.segments, entries))
        };
        self.once_mended(attempt).await
    }

    /// A read that meets damage marks the place, and `mending.rs` gets those bytes from another node.
    async fn once_mended<T, Read: Future<Output = Result<T>>>(&self, read: impl Fn() -> Read) -> Result<T> {
        let mut deadline = None;
        loop {
            let damage = match read().await {
                Err(error) if error.kind() == ErrorKind::Damaged => error,
                outcome => return outcome,
            };
            let patience = self.mending_patience.get().copied().unwrap_or_default();
            if *deadline.get_or_insert(Instant::now() + patience) <= Instant::now() {
                self.damage.get_or_init(|| damage.clone());
                return Err(damage);
            }
            tokio::time::sleep(MENDING_PAUSE).await;
        }
    }

    async fn copy(self: &Arc<Self>, start: u64, bytes: &[u8]) -> Result<u64> {
        self.replica.lead(false);
        // What follows the last seal is what this node appended while it led, or the part of an entry that a crash left.
        self.truncate_at(start).await?;
        self.replica.append_raw_async(start, bytes).await
    }

    async fn append_seal(&self, entry: &Entry, start: u64) -> Result<u64> {
        let mut members_at = None;
        if let Some(membership) = &entry.membership {
            let note = encode(&Members::from(membership), vec![MEMBERS])?;
            members_at = Some(self.replica.append_note(&note).await?.start);
        }
        let skip = self.seal(skipped_to(entry.id.index)).await?.map(|seal| seal.end);
        let id = entry.id.into();
        let link = Some(self.link(id, start)?);
        let seal = Seal { id, start, end: 0, skip, members_at, link, crc: 0 };
        Ok(self.replica.append_note(&seal.encode()).await?.end)
    }

    /// The link for the seal of the next entry, which starts at `start`.
    fn link(&self, id: Id, start: u64) -> Result<Link> {
        let last = lock(&self.known).entries.map(|entries| entries.last);
        let from = last.and_then(|last| last.link).map_or(start, |link| link.covered);
        let from = from.max(self.saved(|saved| saved.base));
        let is_own = |earlier: &Id| earlier.made_by() == id.made_by();
        // A seal that says less than it could is still true.
        let settled = self.acknowledged().ok().flatten().filter(is_own).map(|settled| settled.index);
        let Digest { spell, crc: previous } = self.last_digest().unwrap_or_default();
        let spell = if self.last().0.as_ref().is_some_and(is_own) { spell } else { fastrand::u32(1..) };
        self.replica.with_log(|log| {
            let covered = log.offsets.in_file().get();
            Ok(Link {
                settled,
                covered,
                spell,
                previous,
                checksum: seal::checksum(&log.segments, from..covered)?,
            })
        })
    }

    async fn truncate_at(self: &Arc<Self>, end: u64) -> Result<()> {
        if self.replica.end().0 == end {
            return Ok(());
        }
        let _held = self.truncating.write().await;
        let this = Arc::clone(self);
        blocking(move || this.replica.truncate(LogOffset(end))).await
    }
}

fn busy() -> Error {
    Error::new(ErrorKind::WouldBlock, "the log is being truncated or replaced")
}

/// The seals that are there of those with these indices, in order.
fn seals(segments: &Segments, all: Entries, indices: Range<u64>) -> Result<Vec<Seal>> {
    let indices = indices.start.max(all.first_index)..indices.end.min(all.last.id.index + 1);
    let mut seals = Vec::new();
    let mut seal = all.last;
    for index in indices.rev() {
        seal = seal.first_that(segments, |at, _| at >= index)?;
        seals.push(seal);
    }
    seals.reverse();
    Ok(seals)
}
