//! A window of prepared pages that slides ahead of the tail.
//!
//! One store through a mapping dirties a whole page-cache folio, and each folio costs a fault and a
//! write-protect. So small spans want small folios, and large spans large ones. A buffered write makes
//! a folio as large as itself, which is how the size is chosen here.

use std::ops::Range;

use super::file::Backing;
use super::folios::PIECE;
use super::{Layout, LogProgress, MappedFile, SegmentPool, Segments};
use crate::io::{Access, File, Io, Populate, page_size};
use crate::{ErrorKind, IoBackend, Options, Result, Warm};

/// Each chunk may cost a sync, which holds up one of the log's.
const MIN_CHUNK: u64 = 1 << 20;
/// Populating holds the process's mapping lock, so it goes in pieces no larger than this.
const MAX_CHUNK: u64 = 4 << 20;
const CHUNKS_AHEAD: u64 = 3;
/// Below this many bytes for each sync, the disk has bandwidth to spare for writing blocks beforehand.
const SMALL_SPAN: u64 = 32 << 10;
/// The folio at the tail is written twice, so folios are this many times smaller than a span.
const FOLIOS_PER_SPAN: u64 = 16;

/// What to do to the next chunk, in this order.
#[derive(Clone, Copy, Debug, Default)]
struct Plan {
    /// Write zeros, this many at a time.
    fill: Option<u64>,
    /// But leave out what lies this near to the tail, which could get there meanwhile and have to wait.
    margin: usize,
    populate: Option<Populate>,
    sync: bool,
}

#[derive(Debug)]
pub struct Warmer {
    method: Warm,
    backing: Backing,
    durable: bool,
    /// Whether the log's syncs leave the dirty pages ahead of the tail alone.
    ranged: bool,
    /// False once the kernel has turned out to be older than 5.14, which brought populating.
    can_populate: bool,
    /// The end of the window.
    warmed: u64,
    /// A descriptor of its own. Through the flusher's, a sync here could use up a writeback error.
    file: Option<File>,
}

impl Warmer {
    pub fn new(options: &Options, layout: Layout, backend: IoBackend, end: u64) -> Self {
        Self {
            method: options.warm,
            backing: layout.backing,
            durable: options.flush.is_durable(),
            ranged: backend != IoBackend::Syscall,
            can_populate: true,
            warmed: end,
            file: None,
        }
    }

    pub fn restart_at(&mut self, end: u64) {
        self.warmed = end;
        self.file = None;
    }

    /// Warms one chunk below `limit`, if one is due. Returns the written offset at which the next is.
    pub fn step(
        &mut self,
        io: &mut Io,
        segments: &Segments,
        pool: &SegmentPool,
        log: &dyn LogProgress,
        limit: u64,
    ) -> Result<u64> {
        let written = log.written().get();
        let span = log.span_bytes().max(written.saturating_sub(log.durable().get()));
        let chunk = (span * 8).next_power_of_two().clamp(MIN_CHUNK, MAX_CHUNK);
        let from = self.warmed.max(written);
        let Some(file) = segments.get(from).filter(|_| self.method != Warm::Off && from < limit) else {
            return Ok(u64::MAX);
        };
        if from <= written + chunk * CHUNKS_AHEAD {
            let chunk_end = file.start() + (from - file.start() + 1).next_multiple_of(chunk);
            let range = from..chunk_end.min(file.end()).min(limit);
            self.warmed = range.end;
            let plan = match self.plan(span) {
                plan if file.is_recycled() && self.method == Warm::Auto => self.for_recycled(plan),
                plan => Plan { margin: (span * 2).min(MAX_CHUNK) as usize, ..plan },
            };
            match self.warm(io, &file, pool, range, plan) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Failed => return Err(error),
                Err(error) => tracing::debug!("a chunk stays cold: {error}"),
            }
        }
        Ok(self.warmed.saturating_sub(chunk * CHUNKS_AHEAD))
    }

    fn plan(&self, span: u64) -> Plan {
        let page = page_size() as u64;
        let mapped = self.backing == Backing::File;
        if self.backing == Backing::Memory {
            return Plan { populate: Some(Populate::Write), ..Plan::default() };
        }
        let filled = Plan { fill: Some(page), ..Plan::default() };
        // Faults make the smallest folios. The staged path cannot take them, and has no need to.
        let dirty = if mapped { Plan { populate: Some(Populate::Write), ..Plan::default() } } else { filled };
        // Its sync would only write-protect mapped pages again, one by one.
        let zeroed = Plan { sync: true, ..filled };
        let clean = Plan { populate: Some(Populate::Read), ..Plan::default() };
        match self.method {
            Warm::Read => clean,
            Warm::Write => dirty,
            Warm::Zero => zeroed,
            _ if self.durable && span < SMALL_SPAN => zeroed,
            _ if !mapped => Plan::default(),
            _ if self.durable && !self.ranged => clean,
            _ => {
                let folio = (span / FOLIOS_PER_SPAN).next_power_of_two().min(PIECE);
                Plan { fill: Some(folio).filter(|&folio| folio > page), ..dirty }
            }
        }
    }

    /// A recycled file's blocks are written already. But a fault would read them, so each page that it has not kept is
    /// filled first, even if an append has to wait for that.
    fn for_recycled(&self, plan: Plan) -> Plan {
        if self.backing == Backing::Memory {
            return plan;
        }
        let populate = (self.backing == Backing::File && self.ranged).then_some(Populate::Write);
        let fill = plan.fill.or(Some(page_size() as u64));
        Plan { fill, margin: 0, populate, sync: false }
    }

    fn warm(
        &mut self,
        io: &mut Io,
        map: &MappedFile,
        pool: &SegmentPool,
        mut offsets: Range<u64>,
        plan: Plan,
    ) -> Result<()> {
        let file = match self.file.take() {
            Some(file) if file.path() == map.path() => self.file.insert(file),
            _ => self.file.insert(io.disk().open(map.path(), Access::Write)?),
        };
        if let Some(folio) = plan.fill {
            for start in offsets.clone().step_by(PIECE as usize) {
                let piece = start..offsets.end.min(start + PIECE);
                let position = start - map.start();
                let kept = map.folios.as_ref().filter(|_| map.is_recycled());
                if kept.is_some_and(|kept| kept.suit(position, folio))
                    && map.is_cached(start)
                    && map.is_cached(piece.end - 1)
                {
                    continue;
                }
                let filled = map.fill_ahead(piece.clone(), plan.margin, |range| {
                    kept.inspect(|_| file.drop_cache(range.clone()));
                    map.folios.iter().for_each(|folios| folios.set(position, folio));
                    io.fill(file, range, folio)
                });
                pool.notifications().bump();
                if !filled? && map.is_recycled() {
                    offsets.start = piece.end;
                }
            }
        }
        if let Some(how) = plan.populate.filter(|_| self.can_populate) {
            match map.populate(io, offsets.clone(), how) {
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                    tracing::warn!(
                        "pages are not populated ahead of the tail, which needs Linux 5.14: {error}"
                    );
                    self.can_populate = false;
                }
                other => other?,
            }
        }
        if plan.sync {
            map.sync_through(io, file, offsets)?;
        }
        Ok(())
    }
}
