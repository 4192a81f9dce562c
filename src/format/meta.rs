//! The small files in a store's root: ours, which are versioned and checksummed, and RocketMQ's checkpoint.

use bytes::Buf;

use super::record::SEGMENT_SIZES;

/// The format version that this build writes, and the newest that it reads.
pub const VERSION: u32 = 3;
const MAGIC: [u8; 8] = *b"uringlog";

/// The frame around each of our files. Later versions keep it, so that this one can refuse them by number.
#[derive(Debug, PartialEq, Eq)]
pub struct Envelope<'a> {
    pub version: u32,
    /// Of two copies, the one with the higher sequence is the newer.
    pub sequence: u64,
    pub payload: &'a [u8],
}

impl<'a> Envelope<'a> {
    /// Where the payload starts.
    pub const HEAD_LEN: usize = 28;
    /// The bytes around the payload.
    pub const FRAME_LEN: usize = Self::HEAD_LEN + size_of::<u32>();

    pub fn encode(&self) -> Vec<u8> {
        let (head, crc) = self.frame();
        [&head[..], self.payload, &crc].concat()
    }

    /// The bytes before the payload, and those after it.
    pub fn frame(&self) -> (Vec<u8>, [u8; 4]) {
        let mut head = MAGIC.to_vec();
        head.extend(self.version.to_be_bytes());
        head.extend(self.sequence.to_be_bytes());
        head.extend((self.payload.len() as u64).to_be_bytes());
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&head);
        hasher.update(self.payload);
        (head, hasher.finalize().to_be_bytes())
    }

    /// A checksum of the sequence and the payload, which tells this copy from others.
    pub fn digest(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&self.sequence.to_be_bytes());
        hasher.update(self.payload);
        hasher.finalize()
    }

    /// Bytes after the checksum are left over from a longer copy, and are ignored.
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let mut reader = bytes;
        if reader.split_off(..MAGIC.len())? != MAGIC {
            return None;
        }
        let version = reader.try_get_u32().ok()?;
        let sequence = reader.try_get_u64().ok()?;
        let len = reader.try_get_u64().ok()?;
        let payload = reader.split_off(..len.try_into().ok()?)?;
        let covered = &bytes[..bytes.len() - reader.len()];
        let crc = reader.try_get_u32().ok()?;
        (crc == crc32fast::hash(covered)).then_some(Self { version, sequence, payload })
    }
}

/// A point up to which the log is known to be durable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    pub offset: u64,
    /// The CRC of the bytes just before `offset`. It shows that the log is still the one that was marked.
    pub anchor: u32,
}

impl Mark {
    pub fn encode(self) -> Vec<u8> {
        [&self.offset.to_be_bytes()[..], &self.anchor.to_be_bytes()].concat()
    }

    pub fn decode(reader: &mut &[u8]) -> Option<Self> {
        Some(Self {
            offset: reader.try_get_u64().ok().filter(|&offset| offset < 1 << 62)?,
            anchor: reader.try_get_u32().ok()?,
        })
    }
}

/// The first three fields of RocketMQ's `checkpoint`: store times up to which each part is flushed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BrokerCheckpoint {
    pub log_ms: i64,
    pub queues_ms: i64,
    pub index_ms: i64,
}

impl BrokerCheckpoint {
    pub const FILE_LEN: u64 = 4096;

    pub fn encode(self) -> Vec<u8> {
        [self.log_ms, self.queues_ms, self.index_ms].map(i64::to_be_bytes).concat()
    }

    pub fn decode(reader: &mut &[u8]) -> Option<Self> {
        Some(Self {
            log_ms: reader.try_get_i64().ok()?,
            queues_ms: reader.try_get_i64().ok()?,
            index_ms: reader.try_get_i64().ok()?,
        })
    }
}

/// What the log remembers from one open to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ManifestData {
    pub segment_size: u64,
    pub durable: Mark,
    /// No later record may have an earlier store time.
    pub last_store_ms: i64,
    /// Whether the store was closed, with `durable` as the log's end.
    pub closed: bool,
    /// What the last close wrote to `checkpoint`. Any other value there but zeros was written by a broker.
    pub broker: BrokerCheckpoint,
}

impl ManifestData {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = self.segment_size.to_be_bytes().to_vec();
        out.extend(self.durable.encode());
        out.extend(self.last_store_ms.to_be_bytes());
        out.push(self.closed.into());
        out.extend(self.broker.encode());
        out
    }

    pub fn decode(payload: &[u8]) -> Option<Self> {
        let mut reader = payload;
        Some(Self {
            segment_size: reader.try_get_u64().ok().filter(|size| SEGMENT_SIZES.contains(size))?,
            durable: Mark::decode(&mut reader)?,
            last_store_ms: reader.try_get_i64().ok()?,
            closed: reader.try_get_u8().ok()? != 0,
            broker: BrokerCheckpoint::decode(&mut reader)?,
        })
    }
}
