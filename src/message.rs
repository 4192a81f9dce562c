//! The message that an append is given. It borrows everything, so building one copies nothing.

use std::net::SocketAddr;
use std::ops::Deref;

use crate::{LogOffset, QueueOffset};

/// A message to append. Its fields are checked by the append, which names any that is illegal.
///
/// Up to two keys and four properties are held without a heap allocation.
#[derive(Clone, Debug)]
#[must_use]
pub struct Message<'a> {
    pub(crate) topic: &'a str,
    pub(crate) body: &'a [u8],
    pub(crate) queue: u32,
    pub(crate) tag: &'a str,
    pub(crate) keys: InlineVec<&'a str, 2>,
    pub(crate) properties: InlineVec<(&'a str, &'a str), 4>,
    pub(crate) flag: i32,
    pub(crate) sys_flag: u32,
    pub(crate) born_ms: Option<i64>,
    pub(crate) born_host: Option<SocketAddr>,
    pub(crate) redeliveries: i32,
    pub(crate) transaction: Transaction,
    /// The producer's name, and the sequence number.
    pub(crate) number: Option<(&'a str, u64)>,
    pub(crate) expected_offset: Option<u64>,
    pub(crate) deliver_at_ms: Option<i64>,
    /// Whether this is one of the store's own state records.
    pub(crate) is_state: bool,
}

/// A record's part in a transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transaction {
    /// An ordinary message.
    #[default]
    None,
    /// Invisible to consumers, and waiting for a decision.
    Prepared,
    /// Delivered like an ordinary message. It decides the prepared record at this offset.
    Committed(LogOffset),
    /// Never delivered. It decides the prepared record at this offset.
    RolledBack(LogOffset),
}

impl Transaction {
    /// The offset to give in a decision whose prepared record is not in this log.
    pub const ELSEWHERE: LogOffset = LogOffset(u64::MAX);

    /// Whether such a record takes a place in its queue.
    pub(crate) fn is_queued(self) -> bool {
        matches!(self, Self::None | Self::Committed(_))
    }

    /// The prepared record that such a record decides.
    pub(crate) fn decides(self) -> Option<LogOffset> {
        match self {
            Self::Committed(prepared) | Self::RolledBack(prepared) => Some(prepared),
            Self::None | Self::Prepared => None,
        }
    }
}

impl<'a> Message<'a> {
    /// A message for queue 0 of `topic`: 1 to 127 characters from `A-Z a-z 0-9 % | _ -`.
    #[inline(always)]
    pub fn new(topic: &'a str, body: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self {
            topic,
            body: body.as_ref(),
            queue: 0,
            tag: "",
            keys: InlineVec::Empty,
            properties: InlineVec::Empty,
            flag: 0,
            sys_flag: 0,
            born_ms: None,
            born_host: None,
            redeliveries: 0,
            transaction: Transaction::None,
            number: None,
            expected_offset: None,
            deliver_at_ms: None,
            is_state: false,
        }
    }

    /// The queue within the topic, below 2³¹. Queues come into being on first use.
    #[inline(always)]
    pub fn queue(mut self, queue: u32) -> Self {
        self.queue = queue;
        self
    }

    /// The tag that readers can filter on. An empty tag is no tag.
    #[inline(always)]
    pub fn tag(mut self, tag: &'a str) -> Self {
        self.tag = tag;
        self
    }

    /// Adds a key to find the message by. A key is not empty and holds no space.
    #[inline(always)]
    pub fn key(self, key: &'a str) -> Self {
        Self { keys: self.keys.with(key), ..self }
    }

    /// Adds a property. Neither part may be empty, or hold the bytes 1 or 2.
    #[inline(always)]
    pub fn property(self, name: &'a str, value: &'a str) -> Self {
        Self { properties: self.properties.with((name, value)), ..self }
    }

    /// A number for the application's own use.
    #[inline(always)]
    pub fn flag(mut self, flag: i32) -> Self {
        self.flag = flag;
        self
    }

    /// RocketMQ's `sysFlag`, which tells its clients how the body is compressed.
    /// The bits for IPv6 hosts and for the transaction state are the store's to set, and are ignored.
    pub fn sys_flag(mut self, sys_flag: u32) -> Self {
        self.sys_flag = sys_flag;
        self
    }

    /// When the producer made the message, in Unix milliseconds. Default: the store time.
    pub fn born_ms(mut self, born_ms: i64) -> Self {
        self.born_ms = Some(born_ms);
        self
    }

    /// The producer's address. Default: the store's.
    pub fn born_host(mut self, born_host: SocketAddr) -> Self {
        self.born_host = Some(born_host);
        self
    }

    /// How often the message has been redelivered.
    pub fn redeliveries(mut self, redeliveries: i32) -> Self {
        self.redeliveries = redeliveries;
        self
    }

    /// The record's part in a transaction. [`Store::prepare`](crate::Store::prepare) and the calls that
    /// decide a transaction set this themselves. Use it to copy records from another log, or for a commit whose
    /// content differs from the prepared message.
    pub fn transaction(mut self, transaction: Transaction) -> Self {
        self.transaction = transaction;
        self
    }

    /// Numbers the message, so that it is stored once however often it is appended. A retry gets the first
    /// append's receipt. On the first message of a batch or an atomic append, the number stands for all of it.
    ///
    /// `producer` is any text of 1 to 255 bytes. Its numbers must rise, and may have gaps. The store knows a producer
    /// while its last append is in the log, and beyond that, the 65,536 that appended last. It has the receipts of each
    /// one's last append, and of the last 131,072 besides.
    ///
    /// Any other number below a producer's last gives [`Conflict`](crate::ErrorKind::Conflict). So does a number that
    /// was used for another topic, queue, tag, keys, properties, flag or body, and the retry of a message that the store
    /// knows to have been cancelled, deleted with its topic, or lost in part.
    pub fn numbered(mut self, producer: &'a str, sequence: u64) -> Self {
        self.number = Some((producer, sequence));
        self
    }

    /// Has the append fail with [`Conflict`](crate::ErrorKind::Conflict) unless the message gets this queue offset.
    pub fn expect_offset(mut self, offset: QueueOffset) -> Self {
        self.expected_offset = Some(offset.0);
        self
    }

    /// Keeps the message from consumers until this time, in Unix milliseconds. It then joins the end of its queue.
    ///
    /// The receipt's offset names it for [`Store::cancel`](crate::Store::cancel), and it has no queue offset. If the
    /// time has come already, the message is appended as any other.
    pub fn deliver_at_ms(mut self, time_ms: i64) -> Self {
        self.deliver_at_ms = Some(time_ms);
        self
    }
}

/// A list that holds its first `N` items inline. `SmallVec` would make a message invariant in its lifetime.
#[derive(Clone, Debug)]
pub(crate) enum InlineVec<T, const N: usize> {
    Empty,
    Inline([T; N], usize),
    Heap(Vec<T>),
}

impl<T: Copy, const N: usize> InlineVec<T, N> {
    #[inline(always)]
    fn with(self, item: T) -> Self {
        match self {
            Self::Empty => Self::Inline([item; N], 1),
            // No place is chosen by a number, so that the compiler can build a message where it will be used.
            Self::Inline(items, len) if len < N => {
                Self::Inline(std::array::from_fn(|at| if at == len { item } else { items[at] }), len + 1)
            }
            Self::Inline(items, _) => Self::Heap(pushed(Vec::from(items), item)),
            Self::Heap(items) => Self::Heap(pushed(items, item)),
        }
    }
}

fn pushed<T>(mut items: Vec<T>, item: T) -> Vec<T> {
    items.push(item);
    items
}

impl<T, const N: usize> Deref for InlineVec<T, N> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        match self {
            Self::Empty => &[],
            Self::Inline(items, len) => &items[..N.min(*len)],
            Self::Heap(items) => items,
        }
    }
}
