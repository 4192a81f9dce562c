//! Copying one replica's whole log to another, which is too far behind to append what it lacks.
//!
//! Only the records travel. Each says where it lies, so the receiver makes the blanks and the fillers between them.

use std::ops::Range;
use std::sync::PoisonError;

use super::Replica;
use super::scrub::{Checked, check_file};
use crate::format::catalog::Catalog;
use crate::format::filler::Filler;
use crate::format::names::INCOMING_PREFIX;
use crate::format::record::{self, FIXED_LEN, View};
use crate::format::sync_stamp::Salt;
use crate::io::{Access, File, Io};
use crate::log::{self, Cursor};
use crate::mapped::{FreeSpace, Segments};
use crate::store::install::{self, Plan, path_beside};
use crate::store::{Pinned, Seed, open, pin_log};
use crate::{Error, IoBackend, LogOffset, Raw, Result};

/// A segment that is being received is synced each time that it has grown by this much, so that no sync takes long.
const SYNC_STEP: u64 = 32 << 20;
/// The receiver makes and syncs each segment that a part covers, however few records that has.
const SEGMENTS_PER_PART: u64 = 16;

/// The stretch of log that a copy covers.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub start: u64,
    pub end: u64,
    /// No segment has been thinned from here on.
    pub whole_from: u64,
}

/// The acknowledged part of a log. It stays readable whatever retention does.
#[derive(Debug)]
pub struct Outgoing {
    pub seed: Seed,
    pub segments: Segments,
    pub extent: Extent,
}

impl Outgoing {
    /// The records from `from` on, up to the one that brings them to `max_len` bytes. If they are few, the part may end
    /// after them, where a segment starts.
    pub fn read(&self, from: u64, max_len: usize) -> Result<Raw> {
        let limit = self.extent.end.min(self.segments.floor(from) + SEGMENTS_PER_PART * self.segments.size());
        let mut bytes = Vec::new();
        let mut cursor = Cursor::new(from);
        while let Some(view) = cursor.next_checked(&self.segments, limit)? {
            bytes.extend_from_slice(view.bytes());
            if bytes.len() >= max_len {
                return Ok(Raw { bytes, end: LogOffset(view.end()) });
            }
        }
        Ok(Raw { bytes, end: LogOffset(limit) })
    }
}

/// The segments of another log, as they come in. They stay if the copy is interrupted, and the next one goes on there.
#[derive(Debug)]
pub struct Incoming {
    io: Io,
    free_space: FreeSpace,
    segment_size: u64,
    received: Range<u64>,
    /// Where the sender's log ends.
    until: u64,
    synced: u64,
    /// The segment that is being written, and its start.
    last: Option<(File, u64)>,
}

impl Incoming {
    /// Where the next bytes must start.
    pub fn end(&self) -> u64 {
        self.received.end
    }

    /// Checks and writes the next records, and the blanks from the last of them up to `end`.
    pub fn write(&mut self, mut bytes: &[u8], end: u64) -> Result<()> {
        let disk = self.io.disk();
        self.free_space.check(disk, &disk.path(log::DIR), bytes.len() as u64)?;
        while !bytes.is_empty() {
            let first = self.parse(bytes, self.received.end)?;
            let mut len = first.bytes().len();
            // Those that follow it at once go in the same write.
            while let Some(rest) = bytes.get(len..).filter(|rest| !rest.is_empty())
                && record::claimed_offset(rest) == first.offset() + len as u64
            {
                len += self.parse(rest, first.offset() + len as u64)?.bytes().len();
            }
            self.fill_up_to(first)?;
            self.write_at(first.offset(), &bytes[..len])?;
            self.received.end = first.offset() + len as u64;
            bytes = &bytes[len..];
        }
        if end != self.received.end {
            if !(self.received.end..=self.until).contains(&end) || !end.is_multiple_of(self.segment_size) {
                return Err(Error::invalid(format!("a part of the log's copy cannot end at {end}")));
            }
            self.write_blanks(end)?;
            self.received.end = end;
        }
        if self.received.end >= self.synced + SYNC_STEP {
            self.sync()?;
        }
        Ok(())
    }

    /// Makes the segments durable. They must reach to `end`.
    pub fn finish(&mut self, end: u64) -> Result<()> {
        if self.received.end != end {
            let text = format!("the copy of the log ends at {}, and should reach {end}", self.received.end);
            return Err(Error::invalid(text));
        }
        self.sync()?;
        self.sync_dir()
    }

    fn sync_dir(&mut self) -> Result<()> {
        let dir = self.io.disk().path(log::DIR);
        self.io.sync_dir(&dir)
    }

    /// The record at the start of `bytes`, which must lie at or after `from`.
    fn parse<'a>(&self, bytes: &'a [u8], from: u64) -> Result<View<'a>> {
        let offset = record::claimed_offset(bytes);
        let position = offset % self.segment_size;
        // Only a filler can stand before it in its segment, and that needs room.
        let gap = position.min(offset.wrapping_sub(from));
        let fits = (from..self.until).contains(&offset) && (gap == 0 || gap > FIXED_LEN as u64);
        match record::parse(bytes, offset, (self.segment_size - position) as usize) {
            Ok(Some(view)) if fits => log::check_received(view).map(|()| view),
            _ => Err(Error::invalid(format!("the copy of the log has no record after log offset {from}"))),
        }
    }

    /// Writes the blanks and the fillers before a record. A filler's zeros stay a hole.
    fn fill_up_to(&mut self, next: View<'_>) -> Result<()> {
        let segment = next.offset() - next.offset() % self.segment_size;
        self.write_blanks(segment)?;
        let thinned = self.received.end.max(segment)..next.offset();
        for filler in Filler::thinned(thinned, next.store_ms(), Salt::of(next.properties())) {
            filler.write_ends(|offset, bytes| self.write_at(offset, bytes))?;
        }
        Ok(())
    }

    fn write_blanks(&mut self, until: u64) -> Result<()> {
        let mut blanks = log::blanks(self.received.end..until, self.segment_size);
        blanks.try_for_each(|(offset, blank)| self.write_at(offset, &blank))
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let start = offset - offset % self.segment_size;
        if let Some((file, _)) = self.last.as_ref().filter(|(_, last)| *last == start) {
            return file.write_at(offset - start, bytes);
        }
        self.sync()?;
        let disk = self.io.disk();
        let file = disk.open(&path_beside(disk, INCOMING_PREFIX, start), Access::Create)?;
        file.set_len(self.segment_size)?;
        self.last.insert((file, start)).0.write_at(offset - start, bytes)
    }

    fn sync(&mut self) -> Result<()> {
        self.synced = self.received.end;
        self.last.as_ref().map_or(Ok(()), |(file, _)| self.io.sync_file(file))
    }

    /// Takes up what an interrupted copy has left, as far as that is of use.
    ///
    /// That is of none unless the rest is whole. It may have a record, such as a key's value, that the sender has thinned away
    /// since, together with a later one that ends it.
    fn resume(&mut self, whole_from: u64) -> Result<()> {
        let disk = self.io.disk().clone();
        let size = self.segment_size;
        let path = |start: u64| path_beside(&disk, INCOMING_PREFIX, start);
        let mut last = None;
        for start in install::list_beside(&disk, INCOMING_PREFIX)? {
            let expected = last.map_or(self.received.start, |last| last + size);
            if start == expected && disk.len(&path(start))? == Some(size) {
                last = Some(start);
            } else {
                disk.remove(&path(start))?;
            }
        }
        let Some(last) = last else { return Ok(()) };
        if last < whole_from {
            return install::discard_beside(&disk, INCOMING_PREFIX).and_then(|()| self.sync_dir());
        }
        // Each segment was synced before the next was begun, so only the last can be torn.
        let mut end = last;
        while let Checked::SoundUntil(next) =
            check_file(&disk, &path(last), size, end..last + size, SYNC_STEP)?
            && next < last + size
        {
            end = next;
        }
        let file = disk.open(&path(last), Access::Write)?;
        // Another leader may still have records where this one had a filler.
        if file.allocated()? < end - last {
            end = last;
        }
        file.erase(end - last..size, false)?;
        self.last = Some((file, last));
        self.received.end = end;
        self.sync()
    }
}

impl Replica {
    pub(crate) fn send_log(&self) -> Result<Outgoing> {
        let source = self.store.source();
        let Pinned { seed, files } = pin_log(source, self.store.options())?;
        let own = &source.log().segments;
        let start = files.first().map_or(seed.mark.offset, |first| first.start());
        let segments = Segments::new(own.dir().to_owned(), own.size(), start);
        files.into_iter().for_each(|file| segments.put(file));
        let extent = Extent { start, end: seed.mark.offset, whole_from: source.state().thinning().reach() };
        Ok(Outgoing { seed, segments, extent })
    }

    /// Begins or goes on to receive a log. There may be only one such copy at a time.
    pub(crate) fn receive_log(&self, Extent { start, end, whole_from }: Extent) -> Result<Incoming> {
        let disk = self.store.disk();
        let segment_size = self.log().segments.size();
        if !start.is_multiple_of(segment_size) || start.max(end) >= 1 << 62 {
            return Err(Error::invalid(format!("no segment of {segment_size} bytes starts at {start}")));
        }
        let mut incoming = Incoming {
            io: Io::new(disk.clone(), IoBackend::Syscall)?,
            free_space: FreeSpace::new(self.store.options()),
            segment_size,
            received: start..start,
            until: end,
            synced: start,
            last: None,
        };
        incoming.resume(whole_from)?;
        Ok(incoming)
    }

    /// Removes what an interrupted copy has left. No copy may be under way.
    pub(crate) fn discard_incoming(&self) -> Result<()> {
        install::discard_beside(self.store.disk(), INCOMING_PREFIX)
    }

    /// Puts a log that has been received and finished in the place of this one, together with the owner's state.
    pub(crate) fn install_log(&self, mut incoming: Incoming, seed: Seed, state: Vec<u8>) -> Result<()> {
        let writer = self.store.writer()?;
        let catalog = Catalog::decode(&seed.catalog)
            .ok_or_else(|| Error::invalid("the copy of the log has no catalog"))?;
        let seed = Seed { catalog: writer.state().with_own_sizes(catalog).encode(), ..seed };
        let plan = Plan { segment_size: incoming.segment_size, start: incoming.received.start, seed, state };
        incoming.last = None;
        let _held = self.truncating.write().unwrap_or_else(PoisonError::into_inner);
        writer.replace_log(|io| {
            plan.save(io)?;
            install::finish_install(io)?;
            open::rebuild(io, self.store.options())
        })
    }
}
