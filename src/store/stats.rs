//! A snapshot of what a store holds and has done.

use super::Store;
use super::read::live_offsets;
use crate::log::Log;
use crate::{Error, Histogram, IoBackend, LogOffset, QueueOffset, Result};

/// From [`Store::stats`]. Counts run from when the store was opened.
/// They are of this process alone, so a read-only store's say nothing about the appends and syncs of a writer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// The backend that really syncs the log, never `Auto`. `None` for a read-only store.
    pub io: Option<IoBackend>,
    /// The first offset that the log still holds.
    pub min_offset: LogOffset,
    /// The end of the last append.
    pub written: LogOffset,
    /// The end of what survives a power cut.
    pub durable: LogOffset,
    /// The end of what will never be taken back. Only in a [`Replica`](crate::Replica) can it be below `durable`.
    pub acknowledged: LogOffset,
    /// The end of what is in the queues and the index. With no reader waiting, it may trail by 256 KiB.
    pub dispatched: LogOffset,
    /// Bytes in each segment.
    pub segment_size: u64,
    /// Messages appended.
    pub appended: u64,
    /// Appends that had to wait, or would have had to.
    pub stalls: u64,
    /// Syncs of the log's records. One that spans a roll counts once.
    pub syncs: u64,
    /// Of those, the ones that blocked producers made on their own threads. Under [`IoBackend::Auto`] they
    /// bypass the ring.
    pub direct_syncs: u64,
    /// The bytes of log that the syncs covered.
    pub synced_bytes: u64,
    /// How long each sync took, in microseconds.
    pub sync_micros: Histogram,
    /// How many appends each sync covered. A batch counts as one.
    pub group_sizes: Histogram,
    /// Segments that are mapped, with deleted ones that a [`Record`](crate::Record) still holds.
    pub mapped_files: u64,
    /// The address space that those take.
    pub mapped_bytes: u64,
    /// Acknowledged timed messages that wait to be delivered.
    pub waiting: u64,
    /// [Erasures](Store::erase_topic) that have been ordered, and that this copy of the log has not finished.
    pub pending_erasures: u64,
    /// Why the log cannot grow for now, as on a full disk. Appends fail with this, or soon will.
    pub refusal: Option<Error>,
}

/// One queue, from [`Store::queues`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueInfo {
    /// The topic.
    pub topic: String,
    /// The queue within the topic.
    pub queue: u32,
    /// The first message that has not expired.
    pub min_offset: QueueOffset,
    /// The offset that the next message gets.
    pub max_offset: QueueOffset,
}

impl Store {
    /// Every queue that has had a message since its topic was last deleted, in order of topic and id.
    ///
    /// # Errors
    /// [`Damaged`](crate::ErrorKind::Damaged) if the log's tail cannot be read, or an I/O error.
    pub fn queues(&self) -> Result<Vec<QueueInfo>> {
        let source = self.source();
        source.catch_up()?;
        source.check_end()?;
        let mut queues = Vec::new();
        for queue in source.state().queues() {
            let bounds = live_offsets(source.state(), &queue)?;
            if queue.exists() {
                queues.push(QueueInfo {
                    topic: queue.topic.clone(),
                    queue: queue.id,
                    min_offset: QueueOffset(bounds.start),
                    max_offset: QueueOffset(bounds.end),
                });
            }
        }
        Ok(queues)
    }

    /// Gives [`Stats::refusal`]. It never waits for the disk.
    pub(crate) fn check_room(&self) -> Result<()> {
        self.writer().map_or(Ok(()), |writer| writer.sequencer().check_room())
    }

    /// The store's offsets and counters at this moment.
    pub fn stats(&self) -> Stats {
        let source = self.source();
        let Log { segments, offsets, .. } = source.log();
        let writer = self.writer().ok();
        let appended = writer.map_or(0, |writer| writer.sequencer().appended());
        if writer.is_some() && source.state().urgent().get() > source.state().dispatched().get() {
            // If this fails, the count of timers is a little older.
            let _ = source.catch_up();
        }
        // The offsets are read from the lowest up, so that they are in order.
        let dispatched = source.state().dispatched().get();
        let acknowledged = offsets.acknowledged().get();
        let durable = offsets.durable().get();
        let in_file = offsets.in_file().get();
        let written = offsets.written().get().max(in_file);
        let syncs = writer.map(|writer| writer.flusher().counts()).unwrap_or_default();
        let mapped_files = segments.mapped_files();
        let pending_erasures = source.state().pending_erasures();
        Stats {
            pending_erasures,
            refusal: self.check_room().err(),
            io: writer.map(|writer| writer.backend()),
            min_offset: LogOffset(segments.start()),
            written: LogOffset(written),
            durable: LogOffset(durable),
            acknowledged: LogOffset(acknowledged),
            dispatched: LogOffset(dispatched),
            segment_size: segments.size(),
            appended,
            stalls: writer.map_or(0, |writer| writer.sequencer().back_pressure().stalls()),
            syncs: syncs.micros.count(),
            direct_syncs: syncs.by_producers,
            synced_bytes: syncs.bytes,
            sync_micros: syncs.micros,
            group_sizes: syncs.appends,
            mapped_files,
            waiting: source.state().tables().timers.len() as u64,
            mapped_bytes: mapped_files * segments.size(),
        }
    }
}
