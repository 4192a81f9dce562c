//! The named choices of how bytes reach the disk. Each parses from, and prints as, its command-line name.

use std::fmt;
use std::str::FromStr;

use crate::Error;

macro_rules! choice {
    ($(#[$doc:meta])* $name:ident $what:literal { $($(#[$meta:meta])* $variant:ident = $text:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$meta])* $variant,)+
        }

        impl $name {
            /// Every value, the default first.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// The name used on the command line.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)+
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                Self::ALL.iter().copied().find(|value| value.name() == text).ok_or_else(|| {
                    Error::invalid(format!("{text:?} is no {}; use one of: {}", $what, [$($text),+].join(", ")))
                })
            }
        }
    };
}

choice! {
    /// When an append is acknowledged, and when the log is synced.
    Flush "flush strategy" {
        /// Acknowledge when a sync covers the record. One sync serves all who wait.
        #[default]
        GroupCommit = "group-commit",
        /// One sync for each append, and no append until the one before is durable.
        PerAppend = "per-append",
        /// Acknowledge at once, and sync on a timer.
        Interval = "interval",
        /// Acknowledge at once. Sync on `flush`, on `close`, and to keep unsynced bytes bounded.
        None = "none",
    }
}

impl Flush {
    /// Whether an acknowledged message survives a power cut.
    pub fn is_durable(self) -> bool {
        matches!(self, Self::GroupCommit | Self::PerAppend)
    }
}

choice! {
    /// How the store asks the kernel to allocate, warm and sync.
    IoBackend "I/O backend" {
        /// The ring where it works, else syscalls.
        #[default]
        Auto = "auto",
        /// io_uring. Opening fails where it is blocked.
        Uring = "uring",
        /// `fallocate`, `madvise` and whole-file `fdatasync`.
        Syscall = "syscall",
        /// As `Syscall`, but the log is synced through its mapping.
        Msync = "msync",
    }
}

choice! {
    /// How appended bytes get into the log's files.
    WritePath "write path" {
        /// Copy straight into the mapped file. On a copy-on-write filesystem, such as btrfs or ZFS, a full disk would
        /// then raise SIGBUS, so `Staged` is used there.
        #[default]
        Mmap = "mmap",
        /// Collect appends in a bounded pool of buffers, and write those through the I/O backend.
        /// Nothing is stored through a mapping.
        Staged = "staged",
        /// Collect appends in memory, and write them to the device past the page cache, with `O_DIRECT`.
        /// It gives the most durable throughput for the least processor time.
        Direct = "direct",
    }
}

choice! {
    /// How the pages ahead of the log's tail are prepared.
    Warm "warming method" {
        /// Choose the method, and the size of page-cache folios, from the load.
        #[default]
        Auto = "auto",
        /// Prepare nothing.
        Off = "off",
        /// Fault pages in for reading. Dirties nothing.
        Read = "read",
        /// Fault pages in for writing, so that appends take no fault.
        Write = "write",
        /// Write and sync zeros first, so that later syncs change no filesystem metadata.
        /// Doubles the bytes written.
        Zero = "zero",
    }
}

choice! {
    /// How a topic's bodies are packed. RocketMQ's clients have the same marks for these.
    Compression "compression" {
        /// Bodies are stored as they arrive.
        #[default]
        None = "none",
        /// LZ4's frame format, which takes the least time.
        Lz4 = "lz4",
        /// Zstandard at level 1, which takes the least space. It needs the feature `zstd`.
        Zstd = "zstd",
    }
}
