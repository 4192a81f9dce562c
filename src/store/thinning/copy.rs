//! Writing a sparse copy of a segment, with fillers in the place of what its survey leaves out.

use std::ops::Range;

use super::survey::Survey;
use crate::Result;
use crate::format::encode;
use crate::format::filler::Filler;
use crate::format::sync_stamp::Salt;
use crate::io::{File, Io};
use crate::log::Cursor;
use crate::mapped::Segments;

/// Fewer zeros than this hold no whole block, so they are written.
const MIN_HOLE: u64 = 4096;
const MAX_WRITE: usize = 1 << 20;
/// The copy is synced each time that it has this many more blocks, so that the log's own syncs never wait long behind it.
const SYNC_STEP: u64 = 256;

/// Durably writes the copy to an empty file. `progress` is told each log offset that it has got to, and can stop it.
pub fn write_copy(
    io: &mut Io,
    segments: &Segments,
    survey: &Survey,
    copy: &File,
    progress: impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    let source = &survey.file;
    let start = source.start();
    copy.set_len(source.len() as u64)?;
    let mut out = Output { io, file: copy, start, at: start, buffer: Vec::new(), unsynced: 0, progress };
    let copy_kept = |out: &mut Output<'_, _>, kept: Range<u64>| {
        let bytes = &source.bytes_from(kept.start)[..(kept.end - kept.start) as usize];
        (kept.start..)
            .step_by(MAX_WRITE)
            .zip(bytes.chunks(MAX_WRITE))
            .try_for_each(|(at, chunk)| out.put(at, chunk))
    };
    let mut cursor = Cursor::within(source);
    let mut done = start;
    for gap in &survey.gaps {
        let place = start + u64::from(gap.positions.start)..start + u64::from(gap.positions.end);
        copy_kept(&mut out, done..place.start)?;
        done = place.end;
        if gap.is_stub {
            out.put_filler(&Filler::stub(cursor.at(segments, place.start)?.view))?;
        } else {
            let next = cursor.at(segments, place.end)?.view;
            Filler::thinned(place, next.store_ms(), Salt::of(next.properties()))
                .try_for_each(|it| out.put_filler(&it))?;
        }
    }
    copy_kept(&mut out, done..survey.kept_end)?;
    if survey.is_closed {
        out.put(survey.kept_end, &encode::blank((source.end() - survey.kept_end) as usize))?;
    }
    out.flush()?;
    out.io.sync_file(copy)
}

/// Joins neighbouring pieces into one write, and leaves holes between the others.
struct Output<'a, Progress> {
    io: &'a mut Io,
    file: &'a File,
    /// The log offset of the file's start, and that of the buffer's.
    start: u64,
    at: u64,
    buffer: Vec<u8>,
    /// How many blocks have been written since the last sync.
    unsynced: u64,
    progress: Progress,
}

impl<Progress: FnMut(u64) -> Result<()>> Output<'_, Progress> {
    fn put(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        if offset >= self.at + self.buffer.len() as u64 + MIN_HOLE || self.buffer.len() >= MAX_WRITE {
            self.flush()?;
            self.at = offset;
        }
        self.buffer.resize((offset - self.at) as usize, 0);
        self.buffer.extend_from_slice(bytes);
        Ok(())
    }

    fn put_filler(&mut self, filler: &Filler<'_>) -> Result<()> {
        filler.write_ends(|offset, bytes| self.put(offset, bytes))
    }

    fn flush(&mut self) -> Result<()> {
        (self.progress)(self.at)?;
        self.file.write_at(self.at - self.start, &self.buffer)?;
        self.unsynced += (self.buffer.len() as u64).div_ceil(MIN_HOLE);
        self.buffer.clear();
        if self.unsynced >= SYNC_STEP {
            self.unsynced = 0;
            self.io.sync_file(self.file)?;
        }
        Ok(())
    }
}
