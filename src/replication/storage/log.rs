//! A replica, seen as a sequence of entries.
//!
//! Invariant: the acknowledged offset is always the end of an entry, so it tells after a restart what was applied.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::RwLock;

use super::saved::Saved;
use super::seal::{MEMBERS, Seal, skipped_to};
use crate::log::{self, Cursor, Log};
use crate::mapped::Segments;
use crate::replication::types::{Content, Entry, Id, Members, blocking, encode};
use crate::store::{Hold, Incoming, Seed, StateFile};
use crate::sync::{Waited, Watermark, any_of, lock};
use crate::{Error, ErrorKind, LogOffset, Options, Replica, Result};

/// A node whose disk is full tries this often, in case retention makes room. Then it stops, so that no ticket waits for
/// it, and another node can lead.
const TRIES: u32 = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// Entries further behind the end than this may have to come from the disk.
const CACHED_BYTES: u64 = 16 << 20;

#[derive(Debug)]
pub struct RaftLog {
    replica: Replica,
    hold: Arc<Hold>,
    /// Held while the state is saved. `known` has what it holds.
    file: Mutex<StateFile>,
    known: Mutex<Known>,
    /// Held for writing while the log is truncated or replaced, so that tasks await that and do not block.
    truncating: RwLock<()>,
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
        let hold = Arc::new(Hold { expired: Watermark::new(0), released: Watermark::new(0) });
        let replica = Replica::open_with(dir, options, Some(Arc::clone(&hold)))?;
        let (file, state) = StateFile::load(&replica)?;
        let Log { segments, offsets, .. } = replica.log();
        let root = segments.dir().parent().unwrap_or(segments.dir());
        let saved = match state.as_deref() {
            Some([]) => Some(Saved { node, base: offsets.written().get(), ..Saved::default() }),
            state => state.and_then(Saved::decode),
        };
        let what = "its files uringlog.replica.0 and .1 cannot be read; empty the directory, so that the node rejoins";
        let saved = saved.ok_or_else(|| Error::damaged(root, what))?;
        if saved.node != node {
            return Err(Error::invalid(format!(
                "{} belongs to node {}, not {node}",
                root.display(),
                saved.node
            )));
        }
        let applied = saved.base.max(saved.members_end).max(offsets.acknowledged().get());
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
            file.save(&saved.encode())?;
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

    /// The last entry that is acknowledged.
    pub fn acknowledged(&self) -> Result<Option<Id>> {
        let (purged, base) = self.saved(|saved| (saved.purged, saved.base));
        self.replica.with_log(|log| match log.offsets.acknowledged().get() {
            end if end > base => Ok(Some(Seal::ending_at(&log.segments, end)?.id)),
            _ => Ok(purged),
        })
    }

    /// `None` if the entry has been purged, or has not been written.
    pub async fn seal(&self, index: u64) -> Result<Option<Seal>> {
        self.look(|segments, entries| entries.seal(segments, index)).await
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
            let membership = seal.members(segments)?.map(Into::into);
            Ok(Entry { id: seal.id.into(), membership, content: Content::EndsAt(seal.end) })
        };
        self.look(|segments, all| {
            seals(segments, all, indices)?.into_iter().map(|it| entry(segments, it)).collect()
        })
        .await
    }

    /// The first of the entries with these indices, with their bytes: as many as it takes to reach `max_len`.
    pub async fn raw_entries(self: &Arc<Self>, indices: Range<u64>, max_len: u64) -> Result<Vec<Entry>> {
        let _held = self.truncating.read().await;
        let Some(all) = lock(&self.known).entries else { return Ok(Vec::new()) };
        let mut seals = self.replica.with_log(|log| seals(&log.segments, all, indices))?;
        let start = seals.first().map_or(all.last.end, |first| first.start);
        seals.retain(|seal| seal.start < start + max_len);
        let this = Arc::clone(self);
        let read = move || {
            let entry = |segments: &Segments, seal: &Seal| {
                let bytes = log::read_raw(segments, seal.start..seal.end, usize::MAX)?.bytes.into();
                let membership = seal.members(segments)?.map(Into::into);
                Ok(Entry {
                    id: seal.id.into(),
                    membership,
                    content: Content::Raw { start: seal.start, bytes },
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
                Content::Raw { start: theirs, bytes } if *theirs == start => self.copy(start, bytes).await,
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
        let base = match self.seal(id.index).await? {
            Some(seal) => seal.end,
            None if last.is_some_and(|last| last.index < id.index) => end,
            None => self.saved(|saved| saved.base),
        };
        self.save(move |saved| (saved.purged, saved.base) = (Some(id), base)).await?;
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
        last: Id,
        members: (Id, Members),
    ) -> Result<()> {
        let _held = self.truncating.write().await;
        let this = Arc::clone(self);
        blocking(move || {
            let mut file = lock(&this.file);
            let base = seed.mark.offset;
            let saved = this.saved(Saved::clone);
            let saved =
                Saved { purged: Some(last), base, members: Some(members), members_end: base, ..saved };
            this.replica.install_log(incoming, seed, saved.encode())?;
            *file = StateFile::load(&this.replica)?.0;
            *lock(&this.known) = Known { saved, entries: None };
            this.hold.released.advance(base);
            Ok(())
        })
        .await
    }

    async fn look<T: Default>(&self, find: impl FnOnce(&Segments, Entries) -> Result<T>) -> Result<T> {
        let _held = self.truncating.read().await;
        let Some(entries) = lock(&self.known).entries else { return Ok(T::default()) };
        self.replica.with_log(|log| find(&log.segments, entries))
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
            let note = encode(&Members::from(membership), vec![MEMBERS]);
            members_at = Some(self.replica.append_note(&note).await?.start);
        }
        let skip = self.seal(skipped_to(entry.id.index)).await?.map(|seal| seal.end);
        let seal = Seal { id: entry.id.into(), start, end: 0, skip, members_at };
        Ok(self.replica.append_note(&seal.encode()).await?.end)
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
