//! Copying one replica's whole log to another, which is too far behind to append what it lacks.

use std::ops::Range;
use std::sync::PoisonError;

use super::Replica;
use super::scrub::{Checked, check_file};
use crate::format::catalog::Catalog;
use crate::format::names::INCOMING_PREFIX;
use crate::io::{Access, File, Io};
use crate::log;
use crate::mapped::{FreeSpace, Segments};
use crate::store::install::{self, Plan, path_beside};
use crate::store::{Pinned, Seed, open, pin_log};
use crate::{Error, IoBackend, Raw, Result};

/// A segment that is being received is synced each time that it has grown by this much, so that no sync takes long.
const SYNC_STEP: u64 = 32 << 20;

/// The acknowledged part of a log. It stays readable whatever retention does.
#[derive(Debug)]
pub struct Outgoing {
    pub seed: Seed,
    pub segments: Segments,
}

impl Outgoing {
    pub fn range(&self) -> Range<u64> {
        self.segments.start()..self.seed.mark.offset
    }

    pub fn read(&self, from: u64, max_len: usize) -> Result<Raw> {
        log::read_raw(&self.segments, from..self.range().end, max_len)
    }
}

/// The segments of another log, as they come in. They stay if the copy is interrupted, and the next one goes on there.
#[derive(Debug)]
pub struct Incoming {
    io: Io,
    free_space: FreeSpace,
    segment_size: u64,
    received: Range<u64>,
    synced: u64,
    /// The segment that is being written, and its start.
    last: Option<(File, u64)>,
}

impl Incoming {
    /// Where the next bytes must start.
    pub fn end(&self) -> u64 {
        self.received.end
    }

    /// Checks and writes the next raw bytes.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let disk = self.io.disk();
        self.free_space.check(disk, &disk.path(log::DIR), bytes.len() as u64)?;
        for run in log::check_raw(self.received.end, bytes, self.segment_size, usize::MAX)? {
            for (offset, blank) in log::blanks(run.after..run.offset, self.segment_size) {
                self.write_at(offset, &blank)?;
            }
            let mut done = run.offset;
            let until = |offset: u64| (offset - run.offset) as usize;
            // A filler's zeros stay a hole.
            for filler in run.records.iter().filter(|view| view.is_thinned()) {
                let body = filler.body_offsets();
                self.write_at(done, &run.bytes[until(done)..until(body.start)])?;
                done = body.end;
            }
            self.write_at(done, &run.bytes[until(done)..])?;
            self.received.end = run.offset + run.bytes.len() as u64;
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
        let dir = self.io.disk().path(log::DIR);
        self.io.sync_dir(&dir)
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
    fn resume(&mut self) -> Result<()> {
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
        // Each segment was synced before the next was begun, so only the last can be torn.
        let Some(last) = last else { return Ok(()) };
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
        Ok(Outgoing { seed, segments })
    }

    /// Begins or goes on to receive a log that starts at `start`. There may be only one such copy at a time.
    pub(crate) fn receive_log(&self, start: u64) -> Result<Incoming> {
        let disk = self.store.disk();
        let segment_size = self.log().segments.size();
        if !start.is_multiple_of(segment_size) || start >= 1 << 62 {
            return Err(Error::invalid(format!("no segment of {segment_size} bytes starts at {start}")));
        }
        let mut incoming = Incoming {
            io: Io::new(disk.clone(), IoBackend::Syscall)?,
            free_space: FreeSpace::new(self.store.options()),
            segment_size,
            received: start..start,
            synced: start,
            last: None,
        };
        incoming.resume()?;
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
