//! What a user can set when opening a store.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use crate::clock::Clock;
use crate::format::entry::ENTRY_LEN;
use crate::format::index::Shape;
use crate::format::record::SEGMENT_SIZES;
use crate::io::Faults;
use crate::{Error, Flush, IoBackend, Result, Warm, WritePath};

const MIB: u64 = 1 << 20;
/// Each segment that is not wholly synced keeps a descriptor open, so their number is bounded too.
pub(crate) const MAX_UNSYNCED_SEGMENTS: u64 = 16;
/// On the direct write path, unsynced bytes are in the process's own memory.
const MAX_UNSYNCED_DIRECT: u64 = 32 * MIB;

/// Settings for [`Store::open`](crate::Store::open). The defaults are durable.
///
/// File sizes apply to a new store; an existing store keeps its own.
/// Values are checked when the store is opened.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    /// What [`flush`](Self::flush()) has set.
    pub flush: Flush,
    pub(crate) io: IoBackend,
    /// What [`write_path`](Self::write_path()) has set.
    pub write_path: WritePath,
    /// What [`warm`](Self::warm()) has set.
    pub warm: Warm,
    pub(crate) create: bool,
    /// What [`segment_size`](Self::segment_size()) has set.
    pub segment_size: u64,
    pub(crate) queue_file_size: u64,
    pub(crate) index_slots: u32,
    pub(crate) index_entries: u32,
    /// What [`max_message_size`](Self::max_message_size()) has set.
    pub max_message_size: u64,
    pub(crate) retention_age: Option<Duration>,
    pub(crate) retention_bytes: Option<u64>,
    pub(crate) retention_consumed: bool,
    pub(crate) segment_age: Option<Duration>,
    pub(crate) delete_when_full: bool,
    /// Whether the topics' settings and deletions remove anything by themselves.
    pub(crate) follows_topics: bool,
    pub(crate) min_free_percent: u8,
    pub(crate) max_unsynced_bytes: u64,
    pub(crate) min_free_bytes: Option<u64>,
    pub(crate) segment_timeout: Duration,
    pub(crate) min_sync_interval: Duration,
    /// What [`flush_interval`](Self::flush_interval()) has set.
    pub flush_interval: Duration,
    pub(crate) flush_min_bytes: u64,
    pub(crate) flush_thorough_interval: Duration,
    pub(crate) sync_after_write: bool,
    pub(crate) mlock: bool,
    pub(crate) cache_size: Option<u64>,
    pub(crate) recycle: bool,
    pub(crate) store_host: SocketAddr,
    /// A checkpoint is due once the log has grown by this many bytes,
    pub(crate) checkpoint_bytes: u64,
    /// or this long after it first grew,
    pub(crate) checkpoint_interval: Duration,
    /// or once this many queue entries or keys wait in memory.
    pub(crate) pending_limit: usize,
    /// With this many bytes waiting, a second sync starts while the first is under way.
    pub(crate) overlap_bytes: u64,
    pub(crate) skips_syncs: bool,
    pub(crate) deliver_timed: bool,
    /// Only tests set this.
    pub(crate) faults: Option<Arc<dyn Faults>>,
    pub(crate) clock: Clock,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            flush: Flush::default(),
            io: IoBackend::default(),
            write_path: WritePath::default(),
            warm: Warm::default(),
            create: true,
            segment_size: 1024 * MIB,
            queue_file_size: 6_000_000,
            index_slots: Shape::DEFAULT.slots,
            index_entries: Shape::DEFAULT.entries,
            max_message_size: 4 * MIB,
            retention_age: None,
            retention_bytes: None,
            retention_consumed: false,
            segment_age: None,
            delete_when_full: false,
            follows_topics: true,
            min_free_percent: 0,
            max_unsynced_bytes: 256 * MIB,
            min_free_bytes: None,
            segment_timeout: Duration::from_secs(5),
            min_sync_interval: Duration::ZERO,
            flush_interval: Duration::from_millis(500),
            flush_min_bytes: 16 * 1024,
            flush_thorough_interval: Duration::from_secs(10),
            sync_after_write: false,
            mlock: false,
            cache_size: None,
            recycle: true,
            store_host: (Ipv4Addr::LOCALHOST, 10911).into(),
            checkpoint_bytes: 192 * MIB,
            checkpoint_interval: Duration::from_secs(5),
            pending_limit: 128 << 10,
            overlap_bytes: MIB,
            skips_syncs: false,
            deliver_timed: true,
            faults: None,
            clock: Clock::default(),
        }
    }
}

macro_rules! setters {
    ($($(#[$doc:meta])+ $name:ident: $type:ty,)+) => {$(
        $(#[$doc])+
        pub fn $name(mut self, $name: $type) -> Self {
            self.$name = $name.into();
            self
        }
    )+};
}

impl Options {
    /// Settings for a temporary store in a test. It behaves as any other, but makes no sync at all, so a power cut
    /// can lose or damage it. Its segments have 8 MiB.
    pub fn for_tests() -> Self {
        let small = Self::default().segment_size(8 * MIB).index_slots(1 << 12).index_entries(1 << 20);
        Self { skips_syncs: true, ..small.io(IoBackend::Syscall).warm(Warm::Off) }
    }

    setters! {
        /// When appends are acknowledged. Default: group commit.
        flush: Flush,
        /// The I/O backend. Default: the ring where it works.
        io: IoBackend,
        /// How bytes get into the log's files. Default: through the mapping.
        write_path: WritePath,
        /// How pages ahead of the tail are prepared. Default: chosen from the load.
        warm: Warm,
        /// Whether to create the store when there is none. Default: true.
        create: bool,
        /// Bytes in each log file, from 4 KiB to under 2 GiB. Default: 1 GiB.
        segment_size: u64,
        /// Bytes in each queue file, rounded up to a multiple of 20. Default: 6,000,000.
        queue_file_size: u64,
        /// Hash slots in each index file: RocketMQ's `maxHashSlotNum`. Default: 5,000,000.
        ///
        /// An index file does not state its shape. To open a broker's store whose index has another, set
        /// this and [`index_entries`](Self::index_entries) as the broker has them.
        index_slots: u32,
        /// Entries in each index file: RocketMQ's `maxIndexNum`. Default: 20,000,000.
        index_entries: u32,
        /// Let a segment's messages expire once all its records are older than this. Default: never.
        ///
        /// A topic with [its own](crate::TopicSettings) age, or a compacted one, is left out.
        retention_age: Duration,
        /// Delete the oldest segments while the log is longer than this. Default: never.
        ///
        /// Appends wait for that if need be, so the log's files exceed it by at most four segments, and by what must
        /// stay: timed messages, undecided transactions and other state. It wins over the topics' own settings.
        retention_bytes: u64,
        /// Let a topic expire in a segment once all consumer groups have passed its messages there. Default: false.
        ///
        /// A group that has a position in one queue of a topic must pass them all. A topic that no group reads is kept,
        /// and so is one that has its own age or is compacted.
        retention_consumed: bool,
        /// Start a new segment once the first message of the last is this old, so that retention can delete the
        /// messages of a quiet store too. Default: only when it is full.
        segment_age: Duration,
        /// Delete the oldest segments, expired or not, rather than refuse appends on a full disk. Default: false.
        delete_when_full: bool,
        /// As [`min_free_bytes`](Self::min_free_bytes), as a share of the filesystem. The larger counts. Default: 0.
        min_free_percent: u8,
        /// The largest body, in bytes, up to 256 MiB. A whole record or batch may be 64 KiB more,
        /// and must fit a segment. Default: 4 MiB.
        max_message_size: u64,
        /// Appends wait while this many bytes are unsynced, or 16 segments if that is less, or on the direct
        /// write path 32 MiB. Default: 256 MiB.
        max_unsynced_bytes: u64,
        /// Free space to leave on the disk; appends are refused rather than use it.
        /// Default: 64 MiB, or a twentieth of the filesystem if that is less.
        min_free_bytes: u64,
        /// How long an append waits for the next segment. Default: 5 s.
        segment_timeout: Duration,
        /// Under [`Flush::GroupCommit`], the least time from the start of one sync to the start of the next.
        /// Acknowledgements come up to this much later, and the disk and the processor have less to do.
        /// A large sync does not wait for it, nor does a call that needs the log on disk, such as a flush or saving
        /// positions. A replica ignores it. Default: zero.
        min_sync_interval: Duration,
        /// Under [`Flush::Interval`], the period of the timer. Default: 500 ms.
        flush_interval: Duration,
        /// Under [`Flush::Interval`], the timer syncs only if this many bytes are unsynced. Default: 16 KiB.
        flush_min_bytes: u64,
        /// Under [`Flush::Interval`], how long fewer bytes than that may stay unsynced. Default: 10 s.
        flush_thorough_interval: Duration,
        /// On the direct write path, follow each write with a sync, in place of writing with `O_DSYNC`. Both are equally
        /// durable, and `uringlog compare` tells which is faster on a device. Default: false.
        sync_after_write: bool,
        /// Keep the pages of the segment being written in memory. Failure is a warning. Default: false.
        mlock: bool,
        /// The most page cache to keep for the log behind the tail. Older pages are given back once they are
        /// durable, which makes new pages cheap and leaves other data in the cache. Default: the kernel decides.
        cache_size: u64,
        /// Reuse the segments that retention frees, so that syncs write to blocks that exist. Default: true.
        ///
        /// After a crash, such a store must be opened by uringlog before a RocketMQ broker can use it.
        recycle: bool,
        /// Whether timed messages are delivered. If not, they all wait for a later open, even those whose time has
        /// passed. That suits a tool which must not add messages to the queues. Default: true.
        deliver_timed: bool,
        /// The address written into each record, and so into message ids. Default: `127.0.0.1:10911`.
        store_host: SocketAddr,
    }

    /// Whether any option lets the store delete segments by itself.
    pub fn has_retention(&self) -> bool {
        self.retention_age.is_some()
            || self.retention_bytes.is_some()
            || self.retention_consumed
            || self.delete_when_full
    }

    /// The same, except that the store neither deletes, thins nor rolls a segment by itself, whatever its topics' settings.
    /// That suits a tool which must leave the log as it is.
    pub fn without_retention(&self) -> Self {
        Self {
            retention_age: None,
            retention_bytes: None,
            retention_consumed: false,
            segment_age: None,
            delete_when_full: false,
            follows_topics: false,
            ..self.clone()
        }
    }

    /// Appends wait while this many bytes are unsynced.
    pub(crate) fn unsynced_limit(&self) -> u64 {
        let limit = self.max_unsynced_bytes.min(MAX_UNSYNCED_SEGMENTS * self.segment_size);
        match (self.flush, self.write_path) {
            (Flush::PerAppend, _) => 1,
            (_, WritePath::Direct) => limit.min(MAX_UNSYNCED_DIRECT),
            _ => limit,
        }
    }

    pub(crate) fn rounded_queue_file_size(&self) -> u64 {
        self.queue_file_size.next_multiple_of(ENTRY_LEN)
    }

    pub(crate) fn index_shape(&self) -> Shape {
        Shape { slots: self.index_slots, entries: self.index_entries }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        within("the segment size", self.segment_size, SEGMENT_SIZES)?;
        within("the maximum message size", self.max_message_size, 1..=256 * MIB)?;
        within("the bound on unsynced bytes", self.max_unsynced_bytes, 1..=1 << 40)?;
        within("the queue file size", self.queue_file_size, 1..=i32::MAX as u64 - ENTRY_LEN)?;
        within("the percentage to keep free", self.min_free_percent.into(), 0..=99)?;
        if !self.index_shape().is_valid() {
            return Err(Error::invalid(
                "an index file needs a slot and two entries, and must stay under 2 GiB",
            ));
        }
        if self.flush_interval.is_zero() {
            return Err(Error::invalid("the flush interval must be above zero"));
        }
        if self.segment_age.is_some_and(|age| age.is_zero()) {
            return Err(Error::invalid("the segment age must be above zero"));
        }
        Ok(())
    }
}

fn within(what: &str, value: u64, range: RangeInclusive<u64>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::invalid(format!("{what} must be from {} to {}, not {value}", range.start(), range.end())))
}
