//! One operation for the kernel. It owns all that it refers to, so it can stay in flight while its caller goes on.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{Advice, MmapMut, MmapRaw};

use super::{File, Op, ZEROS, sys};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Populate {
    Read,
    Write,
}

#[derive(Debug)]
pub enum Request {
    /// Reserves blocks for a range that holds no data yet.
    Allocate {
        file: File,
        range: Range<u64>,
    },
    /// Faults in a range of a file's mapping, which must start on a page boundary.
    Populate {
        file: File,
        map: Arc<MmapRaw>,
        range: Range<usize>,
        how: Populate,
    },
    /// If the file was opened for durable writes, the bytes are durable when this completes.
    Write {
        file: File,
        offset: u64,
        data: Data,
    },
    /// `fdatasync`, with the kernel's own arguments. [`Span`] says what they cover.
    SyncData {
        file: File,
        span: Span,
    },
    /// `msync` of a range of a file's mapping. The ring has no such operation.
    SyncMapping {
        file: File,
        map: Arc<MmapRaw>,
        range: Range<usize>,
    },
    SyncDir {
        dir: File,
    },
}

/// The bytes of a write.
#[derive(Debug)]
pub enum Data {
    /// At most as many as [`ZEROS`] has.
    Zeros(usize),
    /// The start of a buffer.
    Buffer { bytes: Box<[u8]>, len: usize },
    /// Whole blocks of a mapping, and then perhaps one more block from a buffer of its own.
    Blocks { map: Arc<MmapRaw>, range: Range<usize>, last: Option<MmapMut> },
}

/// The offset and the length that a sync on the ring takes.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub offset: u64,
    pub len: u32,
}

impl Span {
    pub const WHOLE_FILE: Self = Self { offset: 0, len: 0 };

    /// A range that is empty, or too long for the field, becomes the whole file.
    pub fn of(range: Range<u64>) -> Self {
        match u32::try_from(range.end - range.start) {
            Ok(len @ 1..) => Self { offset: range.start, len },
            _ => Self::WHOLE_FILE,
        }
    }

    /// What the kernel syncs. A length of 0 means the whole file only at offset 0, and elsewhere one byte.
    fn covers(self) -> Range<u64> {
        match self {
            Self { offset: 0, len: 0 } => 0..u64::MAX,
            Self { offset, len } => offset..offset + u64::from(len.max(1)),
        }
    }
}

impl Data {
    /// Where the bytes lie in memory. The pointers are valid for as long as `self` lives, wherever it is moved.
    pub(super) fn parts(&self) -> [libc::iovec; 2] {
        let part =
            |start: *const u8, len: usize| libc::iovec { iov_base: start.cast_mut().cast(), iov_len: len };
        let of = |bytes: &[u8]| part(bytes.as_ptr(), bytes.len());
        match self {
            Self::Zeros(len) => [of(&ZEROS[..*len]), of(&[])],
            Self::Buffer { bytes, len } => [of(&bytes[..*len]), of(&[])],
            Self::Blocks { map, range, last } => {
                debug_assert!(range.end <= map.len());
                let blocks = part(map.as_ptr().wrapping_add(range.start), range.len());
                match last {
                    Some(last) if range.is_empty() => [of(last), of(&[])],
                    Some(last) => [blocks, of(last)],
                    None => [blocks, of(&[])],
                }
            }
        }
    }

    pub fn len(&self) -> usize {
        self.parts().iter().map(|part| part.iov_len).sum()
    }
}

impl Request {
    pub fn file(&self) -> &File {
        match self {
            Self::Allocate { file, .. }
            | Self::Populate { file, .. }
            | Self::Write { file, .. }
            | Self::SyncData { file, .. }
            | Self::SyncMapping { file, .. }
            | Self::SyncDir { dir: file } => file,
        }
    }

    pub(super) fn is_sync(&self) -> bool {
        matches!(self, Self::SyncData { .. } | Self::SyncMapping { .. } | Self::SyncDir { .. })
    }

    /// What the kernel will do, worked out from the arguments that it gets.
    pub(super) fn op(&self) -> Op<'_> {
        let path = self.file().path();
        match self {
            Self::Allocate { .. } => Op::Allocate(path),
            Self::Populate { .. } => Op::Warm(path),
            Self::Write { file, offset, data } => {
                let range = *offset..offset + data.len() as u64;
                if file.writes_durably() { Op::WriteDurably(path, range) } else { Op::Write(path, range) }
            }
            Self::SyncData { span, .. } => Op::Sync(path, span.covers()),
            Self::SyncMapping { range, .. } => Op::Sync(path, range.start as u64..range.end as u64),
            Self::SyncDir { .. } => Op::SyncDir(path),
        }
    }

    /// Does the work by a plain syscall. That has no ranged `fdatasync`, so such a sync covers the whole file.
    pub(super) fn run_directly(&self) -> io::Result<()> {
        let file = self.file().raw();
        match self {
            Self::Allocate { range, .. } => sys::fallocate(file, range.clone()),
            Self::Populate { map, range, how, .. } => {
                let advice =
                    if *how == Populate::Write { Advice::PopulateWrite } else { Advice::PopulateRead };
                map.advise_range(advice, range.start, range.len())
            }
            Self::Write { offset, data, .. } => sys::write_all(file, data.parts(), *offset),
            Self::SyncData { .. } => file.sync_data(),
            Self::SyncMapping { map, range, .. } => map.flush_range(range.start, range.len()),
            Self::SyncDir { .. } => file.sync_all(),
        }
    }
}
