//! Packed bodies, as RocketMQ's clients make them: a bit of `sys_flag` says that a body is packed, and three more say how.

use std::io::{self, Read, Write};

use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};
use miniz_oxide::inflate::{TINFLStatus, decompress_to_vec_zlib_with_limit};

use crate::Compression;

const PACKED: u32 = 0x1;
const CODEC_BITS: u32 = 0x700;
const LZ4: u32 = 0x100;
const ZSTD: u32 = 0x200;
/// Early clients knew no other, and leave those bits at zero.
const ZLIB: u32 = 0x300;
/// A shorter body seldom shrinks by as much as its frame takes.
pub const MIN_LEN: usize = 64;
/// The store packs no longer body. So it can unpack its own, whatever limit it is opened with later.
pub const MAX_LEN: usize = 4 << 20;

#[inline]
pub fn is_packed(sys_flag: u32) -> bool {
    sys_flag & PACKED != 0
}

/// The flag without the marks of a packed body.
pub fn plain_flag(sys_flag: u32) -> u32 {
    sys_flag & !(PACKED | CODEC_BITS)
}

/// The packed body and its marks. `None` unless it is shorter.
pub fn pack(compression: Compression, body: &[u8]) -> Option<(Vec<u8>, u32)> {
    let (packed, codec) = match compression {
        _ if !(MIN_LEN..=MAX_LEN).contains(&body.len()) => return None,
        Compression::None => return None,
        Compression::Lz4 => (pack_lz4(body).ok()?, LZ4),
        Compression::Zstd => (pack_zstd(body).ok()?, ZSTD),
    };
    (packed.len() < body.len()).then_some((packed, PACKED | codec))
}

/// Unpacks a body, and gives up as soon as that exceeds `limit` bytes. Only that error is `FileTooLarge`.
pub fn unpack(sys_flag: u32, packed: &[u8], limit: usize) -> io::Result<Vec<u8>> {
    let own_limit = limit.max(MAX_LEN);
    match sys_flag & CODEC_BITS {
        0 | ZLIB => decompress_to_vec_zlib_with_limit(packed, limit).map_err(|error| match error.status {
            TINFLStatus::HasMoreOutput => too_long(limit),
            _ => io::Error::other(error.to_string()),
        }),
        LZ4 => read_within(FrameDecoder::new(packed), own_limit),
        ZSTD => unpack_zstd(packed, own_limit),
        other => Err(io::Error::other(format!("its sys_flag names no known codec ({other:#x})"))),
    }
}

fn pack_lz4(body: &[u8]) -> io::Result<Vec<u8>> {
    let frame = FrameInfo::new().block_size(BlockSize::Max64KB);
    let mut encoder = FrameEncoder::with_frame_info(frame, Vec::with_capacity(body.len() / 2));
    encoder.write_all(body)?;
    Ok(encoder.finish()?)
}

#[cfg(feature = "zstd")]
fn pack_zstd(body: &[u8]) -> io::Result<Vec<u8>> {
    use std::cell::Cell;

    use zstd::bulk::Compressor;

    thread_local! {
        /// Making one takes longer than packing a small body.
        static KEPT: Cell<Option<Compressor<'static>>> = const { Cell::new(None) };
    }
    let kept = KEPT.try_with(Cell::take).ok().flatten();
    let mut compressor = kept.map_or_else(|| Compressor::new(1), Ok)?;
    let packed = compressor.compress(body);
    // A thread that is ending keeps nothing.
    let _ = KEPT.try_with(|kept| kept.set(Some(compressor)));
    packed
}

#[cfg(feature = "zstd")]
fn unpack_zstd(packed: &[u8], limit: usize) -> io::Result<Vec<u8>> {
    let mut decoder = zstd::Decoder::with_buffer(packed)?;
    // A frame names the memory that unpacking it takes. No level below 20 asks for more than 8 MiB.
    decoder.window_log_max(limit.next_power_of_two().ilog2().max(23))?;
    read_within(decoder, limit)
}

#[cfg(not(feature = "zstd"))]
fn pack_zstd(body: &[u8]) -> io::Result<Vec<u8>> {
    unpack_zstd(body, 0)
}

#[cfg(not(feature = "zstd"))]
fn unpack_zstd(_: &[u8], _: usize) -> io::Result<Vec<u8>> {
    Err(io::Error::other("this build of uringlog lacks the feature zstd"))
}

fn read_within(decoder: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    decoder.take(limit as u64 + 1).read_to_end(&mut plain)?;
    if plain.len() > limit { Err(too_long(limit)) } else { Ok(plain) }
}

fn too_long(limit: usize) -> io::Error {
    io::Error::new(
        io::ErrorKind::FileTooLarge,
        format!("it has more than the {limit} bytes that a message may have"),
    )
}
