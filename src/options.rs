//! What a user can set when opening a store.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use crate::io::Faults;
use crate::{Error, Flush, IoBackend, Result, Warm, WritePath};

const MIB: u64 = 1 << 20;
pub(crate) const SEGMENT_SIZES: RangeInclusive<u64> = 4096..=i32::MAX as u64;

/// Settings for [`Store::open`](crate::Store::open). The defaults are durable.
///
/// File sizes apply to a new store; an existing store keeps its own.
/// Values are checked when the store is opened.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) flush: Flush,
    pub(crate) io: IoBackend,
    pub(crate) write_path: WritePath,
    pub(crate) warm: Warm,
    pub(crate) create: bool,
    pub(crate) segment_size: u64,
    pub(crate) max_message_size: u64,
    pub(crate) max_unsynced_bytes: u64,
    pub(crate) min_free_bytes: Option<u64>,
    pub(crate) segment_timeout: Duration,
    pub(crate) flush_interval: Duration,
    pub(crate) flush_min_bytes: u64,
    pub(crate) flush_thorough_interval: Duration,
    pub(crate) mlock: bool,
    pub(crate) store_host: SocketAddr,
    pub(crate) faults: Option<Arc<dyn Faults>>,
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
            max_message_size: 4 * MIB,
            max_unsynced_bytes: 256 * MIB,
            min_free_bytes: None,
            segment_timeout: Duration::from_secs(5),
            flush_interval: Duration::from_millis(500),
            flush_min_bytes: 16 * 1024,
            flush_thorough_interval: Duration::from_secs(10),
            mlock: false,
            store_host: (Ipv4Addr::LOCALHOST, 10911).into(),
            faults: None,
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
        /// The largest body, in bytes, up to 256 MiB. A whole record or batch may be 64 KiB more,
        /// and must fit a segment. Default: 4 MiB.
        max_message_size: u64,
        /// Appends wait while this many bytes are unsynced. Default: 256 MiB.
        max_unsynced_bytes: u64,
        /// Free space to leave on the disk; appends are refused rather than use it.
        /// Default: 64 MiB, or a twentieth of the filesystem if that is less.
        min_free_bytes: u64,
        /// How long an append waits for the next segment. Default: 5 s.
        segment_timeout: Duration,
        /// Under [`Flush::Interval`], the period of the timer. Default: 500 ms.
        flush_interval: Duration,
        /// Under [`Flush::Interval`], the timer syncs only if this many bytes are unsynced. Default: 16 KiB.
        flush_min_bytes: u64,
        /// Under [`Flush::Interval`], how long fewer bytes than that may stay unsynced. Default: 10 s.
        flush_thorough_interval: Duration,
        /// Keep the pages of the segment being written in memory. Failure is a warning. Default: false.
        mlock: bool,
        /// The address written into each record, and so into message ids. Default: `127.0.0.1:10911`.
        store_host: SocketAddr,
    }

    /// The value of [`flush`](Self::flush).
    pub fn get_flush(&self) -> Flush {
        self.flush
    }

    /// The value of [`write_path`](Self::write_path).
    pub fn get_write_path(&self) -> WritePath {
        self.write_path
    }

    /// The value of [`warm`](Self::warm).
    pub fn get_warm(&self) -> Warm {
        self.warm
    }

    /// The value of [`segment_size`](Self::segment_size).
    pub fn get_segment_size(&self) -> u64 {
        self.segment_size
    }

    /// The value of [`max_message_size`](Self::max_message_size).
    pub fn get_max_message_size(&self) -> u64 {
        self.max_message_size
    }

    pub(crate) fn validate(&self) -> Result<()> {
        within("the segment size", self.segment_size, SEGMENT_SIZES)?;
        within("the maximum message size", self.max_message_size, 1..=256 * MIB)?;
        within("the bound on unsynced bytes", self.max_unsynced_bytes, 1..=1 << 40)?;
        if self.flush_interval.is_zero() {
            return Err(Error::invalid("the flush interval must be above zero"));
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
