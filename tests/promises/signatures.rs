//! The signature of every function and the type of every field. Only the compiler checks this file.
//!
//! A plain function is assigned to a function pointer. A generic one is called from a function with the same
//! bounds, so that a stricter bound fails to compile. `api` runs them all.
#![allow(dead_code, reason = "these only have to compile")]
#![allow(clippy::type_complexity, reason = "the types are spelled out on purpose")]

use std::net::SocketAddr;
use std::ops::{Range, RangeBounds};
use std::path::{Path, PathBuf};
use std::time::Duration;

use uringlog::{
    Error, ErrorKind, Filter, Flush, GroupPosition, Histogram, IoBackend, LogOffset, Message, MessageId,
    Options, QueueInfo, QueueOffset, Reader, Receipt, Record, Recovery, Repair, Result, Scan, Start, Stats,
    Store, Ticket, Transaction, Trimmed, Verification, Warm, WritePath,
};

fn store() {
    let _: fn(&Store, Message<'_>) -> Result<Ticket> = Store::append;
    let _: fn(&Store, Message<'_>) -> Result<Ticket> = Store::try_append;
    let _: fn(&Store, &[Message<'_>]) -> Result<Ticket> = Store::append_batch;
    let _: fn(&Store, &[Message<'_>]) -> Result<Ticket> = Store::try_append_batch;
    let _: fn(&Store) -> Result<()> = Store::flush;
    let _: fn(&Store) -> Result<()> = Store::close;
    let _: fn(&Store) -> Option<&Recovery> = Store::recovery;

    let _: fn(&Store, LogOffset) -> Result<Record> = Store::read;
    let _: fn(&Store, LogOffset) -> Scan = Store::scan;
    let _: fn(&Store, MessageId) -> Result<Record> = Store::find_id;
    let _: fn(&Store, &str, u32, Start) -> Result<Reader> = Store::reader;

    let _: fn(&Store, &str, &str, u32, Start) -> Result<Reader> = Store::group_reader;
    let _: fn(&Store, &str, &str, u32) -> Result<Option<QueueOffset>> = Store::position;
    let _: fn(&Store, &str, &str, u32, QueueOffset) -> Result<()> = Store::save_position;
    let _: fn(&Store) -> Result<Vec<GroupPosition>> = Store::positions;

    let _: fn(&Store, Message<'_>) -> Result<Ticket> = Store::prepare;
    let _: fn(&Store, LogOffset) -> Result<Ticket> = Store::commit;
    let _: fn(&Store, LogOffset) -> Result<Ticket> = Store::roll_back;
    let _: fn(&Store) -> Result<Vec<Record>> = Store::undecided;

    let _: fn(&Store) -> Result<Trimmed> = Store::trim;
    let _: fn(&Store, LogOffset) -> Result<Trimmed> = Store::trim_before;
    let _: fn(&Store) -> Result<Trimmed> = Store::plan_trim;

    let _: fn(&Store) -> Result<Vec<QueueInfo>> = Store::queues;
    let _: fn(&Store) -> Stats = Store::stats;
    let _: fn(&Store, &[(&str, &str)]) -> Result<String> = Store::to_prometheus;
}

fn store_with_generic_arguments<P: AsRef<Path>, F: FnMut(u64, u64)>(
    store: &Store,
    path: fn() -> P,
    progress: fn() -> F,
    times: impl RangeBounds<i64>,
) {
    let _: Result<Store> = Store::open(path(), Options::default());
    let _: Result<Store> = Store::open_read_only(path(), Options::default());
    let _: Result<Verification> = Store::verify(path(), Options::default(), progress());
    let _: Result<Repair> = Store::plan_repair(path(), Options::default());
    let _: Result<Repair> = Store::repair(path(), Options::default());
    let _: Result<LogOffset> = Store::backup(store, path(), progress());
    let _: Result<Vec<Record>> = Store::find(store, "topic", "key", times, 1_usize);
}

fn options() {
    let _: fn(Options, Flush) -> Options = Options::flush;
    let _: fn(Options, IoBackend) -> Options = Options::io;
    let _: fn(Options, WritePath) -> Options = Options::write_path;
    let _: fn(Options, Warm) -> Options = Options::warm;
    let _: fn(Options, bool) -> Options = Options::create;
    let _: fn(Options, u64) -> Options = Options::segment_size;
    let _: fn(Options, u64) -> Options = Options::queue_file_size;
    let _: fn(Options, u32) -> Options = Options::index_slots;
    let _: fn(Options, u32) -> Options = Options::index_entries;
    let _: fn(Options, Duration) -> Options = Options::retention_age;
    let _: fn(Options, u64) -> Options = Options::retention_bytes;
    let _: fn(Options, bool) -> Options = Options::delete_when_full;
    let _: fn(Options, u8) -> Options = Options::min_free_percent;
    let _: fn(Options, u64) -> Options = Options::max_message_size;
    let _: fn(Options, u64) -> Options = Options::max_unsynced_bytes;
    let _: fn(Options, u64) -> Options = Options::min_free_bytes;
    let _: fn(Options, Duration) -> Options = Options::segment_timeout;
    let _: fn(Options, Duration) -> Options = Options::flush_interval;
    let _: fn(Options, u64) -> Options = Options::flush_min_bytes;
    let _: fn(Options, Duration) -> Options = Options::flush_thorough_interval;
    let _: fn(Options, bool) -> Options = Options::mlock;
    let _: fn(Options, SocketAddr) -> Options = Options::store_host;

    let _: fn(&Options) -> Flush = Options::get_flush;
    let _: fn(&Options) -> WritePath = Options::get_write_path;
    let _: fn(&Options) -> Warm = Options::get_warm;
    let _: fn(&Options) -> u64 = Options::get_segment_size;
    let _: fn(&Options) -> u64 = Options::get_max_message_size;
    let _: fn(&Options) -> bool = Options::has_retention;
}

fn strategies() {
    let _: &'static [Flush] = Flush::ALL;
    let _: &'static [IoBackend] = IoBackend::ALL;
    let _: &'static [WritePath] = WritePath::ALL;
    let _: &'static [Warm] = Warm::ALL;
    let _: fn(Flush) -> &'static str = Flush::name;
    let _: fn(IoBackend) -> &'static str = IoBackend::name;
    let _: fn(WritePath) -> &'static str = WritePath::name;
    let _: fn(Warm) -> &'static str = Warm::name;
    let _: fn(Flush) -> bool = Flush::is_durable;
}

fn message<'a>(topic: &'a str, body: &'a (impl AsRef<[u8]> + ?Sized)) {
    let _: Message<'a> = Message::new(topic, body);
    let _: fn(Message<'a>, u32) -> Message<'a> = Message::queue;
    let _: fn(Message<'a>, &'a str) -> Message<'a> = Message::tag;
    let _: fn(Message<'a>, &'a str) -> Message<'a> = Message::key;
    let _: fn(Message<'a>, &'a str, &'a str) -> Message<'a> = Message::property;
    let _: fn(Message<'a>, i32) -> Message<'a> = Message::flag;
    let _: fn(Message<'a>, u32) -> Message<'a> = Message::sys_flag;
    let _: fn(Message<'a>, i64) -> Message<'a> = Message::born_ms;
    let _: fn(Message<'a>, SocketAddr) -> Message<'a> = Message::born_host;
    let _: fn(Message<'a>, i32) -> Message<'a> = Message::redeliveries;
    let _: fn(Message<'a>, Transaction) -> Message<'a> = Message::transaction;
    let _: fn(&Message<'a>) -> Result<()> = Message::validate;
}

fn ticket() {
    let _: fn(&Ticket) -> LogOffset = Ticket::offset;
    let _: fn(&Ticket) -> MessageId = Ticket::id;
    let _: fn(&Ticket) -> QueueOffset = Ticket::queue_offset;
    let _: fn(&Ticket) -> bool = Ticket::is_ready;
    let _: fn(Ticket) -> Result<Receipt> = Ticket::wait;
    let _: fn(&Ticket, Duration) -> Result<Receipt> = Ticket::wait_timeout;
}

fn record(record: &Record) {
    let _: fn(&Record) -> LogOffset = Record::offset;
    let _: fn(&Record) -> &[u8] = Record::as_bytes;
    let _: fn(&Record) -> MessageId = Record::id;
    let _: fn(&Record) -> &str = Record::topic;
    let _: fn(&Record) -> u32 = Record::queue;
    let _: fn(&Record) -> QueueOffset = Record::queue_offset;
    let _: fn(&Record) -> &[u8] = Record::body;
    let _: fn(&Record) -> Option<&str> = Record::tag;
    let _: for<'a> fn(&'a Record, &str) -> Option<&'a str> = Record::property;
    let _: fn(&Record) -> i32 = Record::flag;
    let _: fn(&Record) -> u32 = Record::sys_flag;
    let _: fn(&Record) -> Transaction = Record::transaction;
    let _: fn(&Record) -> i64 = Record::born_ms;
    let _: fn(&Record) -> SocketAddr = Record::born_host;
    let _: fn(&Record) -> i64 = Record::store_ms;
    let _: fn(&Record) -> SocketAddr = Record::store_host;
    let _: fn(&Record) -> Message<'_> = Record::to_message;
    let _: fn(&Record) -> i32 = Record::redeliveries;
    let _: Option<&str> = Record::keys(record).next();
    let _: Option<(&str, &str)> = Record::properties(record).next();
}

async fn reader(reader: &mut Reader) {
    let _: fn(Reader, Filter) -> Reader = Reader::with_filter;
    let _: fn(&Reader) -> QueueOffset = Reader::position;
    let _: fn(&mut Reader) -> Result<Range<QueueOffset>> = Reader::bounds;
    let _: fn(&mut Reader, Start) -> Result<()> = Reader::seek;
    let _: fn(&mut Reader) -> Result<Option<Record>> = Reader::try_next;
    let _: fn(&mut Reader, usize, usize) -> Result<Vec<Record>> = Reader::next_batch;
    let _: fn(&mut Reader, QueueOffset, usize, usize) -> Result<Vec<Record>> = Reader::next_batch_before;
    let _: fn(&mut Reader) -> Result<Record> = Reader::next_blocking;
    let _: fn(&mut Reader, Duration) -> Result<Option<Record>> = Reader::next_timeout;
    let _: Result<Record> = Reader::next_async(reader).await;
    let _: Result<()> = Reader::arrival(reader).await;
}

fn error() {
    let _: fn(&Error) -> ErrorKind = Error::kind;
    let _: fn(&Error) -> Option<&Path> = Error::path;
    let _: fn(&Error) -> Option<LogOffset> = Error::offset;
    let _: fn(&Error) -> Option<Range<QueueOffset>> = Error::bounds;
    let _: fn(&Error) -> Option<i32> = Error::raw_os_error;
    let _: fn(Result<u8>) -> std::result::Result<u8, Error> = |result| result;
    let _: fn(Result<u8, String>) -> std::result::Result<u8, String> = |result| result;
}

fn offsets_and_variants_with_data() {
    let _: fn(u64) -> LogOffset = LogOffset;
    let _: fn(u64) -> QueueOffset = QueueOffset;
    let _: fn(&MessageId) -> LogOffset = MessageId::offset;
    let _: fn(QueueOffset) -> Start = Start::At;
    let _: fn(i64) -> Start = Start::Time;
    let _: fn(LogOffset) -> Transaction = Transaction::Committed;
    let _: fn(LogOffset) -> Transaction = Transaction::RolledBack;
    let _: LogOffset = const { Transaction::ELSEWHERE };
}

fn statistics(histogram: &Histogram) {
    let _: fn(&Stats, &[(&str, &str)]) -> String = Stats::to_prometheus;
    let _: fn(&Histogram) -> u64 = Histogram::count;
    let _: fn(&Histogram) -> u64 = Histogram::sum;
    let _: Option<(u64, u64)> = Histogram::buckets(histogram).next();
}

/// Checks that each field is public, has this type, and can be moved out of its struct.
macro_rules! fields {
    ($($owner:ty { $($field:ident: $type:ty),+ $(,)? })+) => {$($(
        const _: fn($owner) -> $type = |owner| owner.$field;
    )+)+};
}

fields! {
    Receipt { offset: LogOffset, end: LogOffset, queue_offset: QueueOffset, id: MessageId, store_ms: i64 }
    Recovery {
        clean: bool,
        end: LogOffset,
        checked_bytes: u64,
        erased_bytes: u64,
        removed_segments: u64,
        dispatched_bytes: u64,
        rebuilt: bool,
    }
    GroupPosition { group: String, topic: String, queue: u32, position: QueueOffset, lag: u64 }
    QueueInfo { topic: String, queue: u32, min_offset: QueueOffset, max_offset: QueueOffset }
    Trimmed { segments: u64, min_offset: LogOffset, held_by: Option<LogOffset> }
    Verification { records: u64, queue_entries: u64, index_entries: u64, problems: Vec<Error> }
    Repair {
        problems: Vec<Error>,
        lost_log: Vec<Range<LogOffset>>,
        lost_messages: Vec<(String, u32, Range<QueueOffset>)>,
        quarantine: Option<PathBuf>,
    }
    Stats {
        io: Option<IoBackend>,
        min_offset: LogOffset,
        written: LogOffset,
        durable: LogOffset,
        dispatched: LogOffset,
        segment_size: u64,
        appended: u64,
        stalls: u64,
        syncs: u64,
        direct_syncs: u64,
        synced_bytes: u64,
        sync_micros: Histogram,
        group_sizes: Histogram,
        mapped_files: u64,
        mapped_bytes: u64,
    }
}
