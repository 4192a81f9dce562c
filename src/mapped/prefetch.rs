//! Reading ahead for a reader that has a backlog. It knows from its queue which bytes it will need.
//!
//! Records that lie close together are read in whole huge pages, several at a time on the ring. Records that lie far
//! apart are asked for one by one. All this is only advice, so errors are left to the read that needs the bytes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use super::{MappedFile, Segments};
use crate::IoBackend;
use crate::io::{Access, Completion, Disk, Io, MAX_FOLIO};
use crate::sync::{Watermark, deadline_after, lock};

/// Records lie close together if they make up one part in this many of the log.
const DENSE: u64 = 32;
/// That is judged by this many.
const SAMPLE: usize = 64;
/// A reader that has shown that it goes on gets this much more.
const AHEAD: u64 = 16 << 20;
const IN_FLIGHT: usize = 4;
/// The smallest page that a hypervisor maps.
const PAGE: usize = 4096;
/// This many chunks are remembered, and wait at most.
const MAX_CHUNKS: usize = 64;
/// The thread ends when it has had nothing to do for this long.
const IDLE: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub struct Prefetcher {
    disk: Disk,
    backend: IoBackend,
    work: Mutex<Work>,
    requests: Watermark,
}

#[derive(Debug, Default)]
struct Work {
    /// Each chunk's log offset, and its segment, which this does not keep from being deleted.
    waiting: VecDeque<(u64, Weak<MappedFile>)>,
    /// The latest chunks that have been asked for.
    recent: VecDeque<u64>,
    has_thread: bool,
}

impl Prefetcher {
    pub fn new(disk: Disk, backend: IoBackend) -> Arc<Self> {
        Arc::new(Self { disk, backend, work: Mutex::default(), requests: Watermark::new(0) })
    }

    /// Says that the records at these log offsets will be read soon, and if the reader `goes_on`, more like them.
    pub fn expect(
        self: &Arc<Self>,
        segments: &Segments,
        records: impl DoubleEndedIterator<Item = Range<u64>> + Clone,
        goes_on: bool,
    ) {
        let (Some(first), Some(Range { end, .. })) = (records.clone().next(), records.clone().next_back())
        else {
            return;
        };
        let add =
            |(bytes, _): (u64, u64), record: Range<u64>| (bytes + (record.end - record.start), record.end);
        let (sampled_bytes, sample_end) = records.clone().take(SAMPLE).fold((0, 0), add);
        if sample_end.saturating_sub(first.start) <= sampled_bytes.saturating_mul(DENSE) {
            let span = end.saturating_sub(first.start);
            let len = span.min(AHEAD) + if goes_on { AHEAD } else { 0 };
            return self.expect_all(segments, first.start..first.start + len);
        }
        let is_cold = |offset: u64| segments.get(offset).is_some_and(|file| !file.is_cached(offset));
        if is_cold(first.start) || is_cold(end - 1) {
            for record in records {
                segments
                    .get(record.start)
                    .inspect(|file| file.prefetch(record.start..record.end.min(record.start + AHEAD)));
            }
        }
    }

    fn expect_all(self: &Arc<Self>, segments: &Segments, offsets: Range<u64>) {
        let mut next = offsets.start;
        while let Some(file) = segments.get(next).filter(|_| next < offsets.end) {
            let start = next - (next - file.start()) % MAX_FOLIO;
            let settled = file.bytes_from(start).len() as u64;
            let len = settled.min(MAX_FOLIO);
            next = file.end().min(start + MAX_FOLIO);
            if len == 0 || file.is_cached(start + len - 1) {
                continue;
            }
            if len == MAX_FOLIO {
                self.ask_for(start, &file);
            } else {
                // Appends may go on here, and each would write the whole of a large folio.
                file.prefetch(start..start + len);
            }
        }
    }

    fn ask_for(self: &Arc<Self>, chunk: u64, file: &Arc<MappedFile>) {
        let mut work = lock(&self.work);
        if work.recent.contains(&chunk) || work.waiting.len() >= MAX_CHUNKS {
            return;
        }
        if !work.has_thread {
            let this = Arc::clone(self);
            if thread::Builder::new().name("ul-prefetch".into()).spawn(move || this.run()).is_err() {
                return;
            }
            work.has_thread = true;
        }
        work.recent.truncate(MAX_CHUNKS - 1);
        work.recent.push_front(chunk);
        work.waiting.push_back((chunk, Arc::downgrade(file)));
        drop(work);
        self.requests.bump();
    }

    fn run(&self) {
        let mut io = Io::new(self.disk.clone(), self.backend).ok();
        let mut advised: Vec<Weak<MappedFile>> = Vec::new();
        loop {
            let next_request = self.requests.get() + 1;
            if let Some(io) = &mut io {
                self.read_waiting(io, &mut advised);
            }
            self.requests.wait(next_request, deadline_after(IDLE));
            let mut work = lock(&self.work);
            if work.waiting.is_empty() && self.requests.get() < next_request || io.is_none() {
                *work = Work::default();
                break;
            }
        }
        // A later read of one record should not fetch a whole huge page.
        advised.iter().filter_map(Weak::upgrade).for_each(|file| file.end_huge_reads());
    }

    fn read_waiting(&self, io: &mut Io, advised: &mut Vec<Weak<MappedFile>>) {
        let mut in_flight = 0;
        loop {
            let next = if in_flight < IN_FLIGHT { lock(&self.work).waiting.pop_front() } else { None };
            if let Some((chunk, weak)) = next {
                let Some(map) = weak.upgrade() else { continue };
                let Ok(file) = self.disk.open(map.path(), Access::Read) else { continue };
                io.submit(chunk, map.huge_read_request(file, chunk..chunk + MAX_FOLIO));
                in_flight += 1;
                advised.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&weak));
                advised.push(weak);
            } else if in_flight == 0 {
                return;
            } else {
                let Ok(completion) = io.complete() else { return };
                let Some(Completion { tag: chunk, result, .. }) = completion else { continue };
                in_flight -= 1;
                let mut files = advised.iter().filter_map(Weak::upgrade);
                if result.is_ok()
                    && let Some(file) = files.find(|file| (file.start()..file.end()).contains(&chunk))
                {
                    touch(&file, chunk);
                }
            }
        }
    }
}

/// Reads one byte of each page. Under a hypervisor, the first use of a page that has lain free traps, and that takes as long
/// as fetching it did. Here it happens while the disk is busy with the next chunks, and not on the reader's thread.
fn touch(file: &MappedFile, chunk: u64) {
    // A replica's truncation may be erasing these bytes, so they are copied and not borrowed.
    let mut byte = Vec::new();
    for offset in (chunk..chunk + MAX_FOLIO).step_by(PAGE) {
        file.copy(offset..offset + 1, &mut byte);
    }
}
