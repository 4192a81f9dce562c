//! What comes of an attempt to append.

use crate::{LogOffset, MessageId, QueueOffset};

/// Where an append went. For a batch, the offsets are those of its first message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// Where the record starts in the log.
    pub offset: LogOffset,
    /// Where the last record ends.
    pub end: LogOffset,
    /// The position in the queue. A batch's messages take consecutive ones.
    /// `None` if the record has none: it waits for its time or for a decision, or is no message.
    pub queue_offset: Option<QueueOffset>,
    /// RocketMQ's offset message id.
    pub id: MessageId,
    /// The store time, in Unix milliseconds.
    pub store_ms: i64,
}

/// A receipt without its id, which is quicker to pass on.
#[derive(Clone, Copy, Debug)]
pub struct Placed {
    pub offset: u64,
    pub end: u64,
    pub queue_offset: Option<QueueOffset>,
    pub store_ms: i64,
}

/// The outcome of one attempt to append.
#[derive(Clone, Copy, Debug)]
pub enum Attempt<T = Receipt> {
    Appended(T),
    Stalled(Stall),
}

/// What an append has to wait for, with the value that the matching watermark must reach.
#[derive(Clone, Copy, Debug)]
pub enum Stall {
    /// Too many bytes are unsynced. It waits for the durable offset.
    Unsynced(u64),
    /// The log's owner has too much left to acknowledge. It waits for the acknowledged offset.
    Unacknowledged(u64),
    /// Dispatch is too far behind. It waits for the lag limit.
    Lagging(u64),
    /// The log would outgrow its size before retention has caught up. It waits for the size limit.
    Oversize(u64),
    /// No buffer of the write path is free. It waits for the in-file offset.
    Staging(u64),
    /// The next segment, or the next step of blocks, is not ready. It waits for the segment pool's next notification.
    Segment(u64),
    /// The allocator's thread is writing zeros where the append would go. It waits for the same notification.
    Warming(u64),
}
