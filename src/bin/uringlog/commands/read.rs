//! `dump`, `get` and `find`: the commands that print messages.

use std::io::{self, BufWriter, StdoutLock, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::{ArgGroup, Args};
use uringlog::{Filter, MessageId, Options, QueueOffset, Record, Start, Store};

use crate::{invalid_is_usage, json, terminal, units};

/// Messages printed between two saves of a group's position.
const BATCH: usize = 4096;
const BATCH_BYTES: usize = 16 << 20;
/// While `get --follow` has nothing to print, it checks this often whether its output has been closed.
const IDLE_CHECK: Duration = Duration::from_millis(500);

#[derive(Debug, Args)]
pub struct GetArgs {
    /// The store
    pub dir: PathBuf,
    /// The topic
    #[arg(long)]
    topic: String,
    /// The queue within the topic
    #[arg(long, value_name = "N")]
    queue: u32,
    /// The first queue offset [default: the group's position, or the first live message]
    #[arg(long, value_name = "OFFSET")]
    from: Option<u64>,
    /// Begin at the first message stored at or after this time
    #[arg(long, value_name = "TIME", value_parser = units::time, conflicts_with = "from")]
    since: Option<i64>,
    /// Print at most this many
    #[arg(long, value_name = "N")]
    count: Option<usize>,
    /// Only these tags, as in 'paid || shipped'
    #[arg(long, value_name = "EXPR")]
    tag: Option<Filter>,
    /// Go on where this consumer group stopped, and save its position
    #[arg(long)]
    group: Option<String>,
    /// At the queue's end, wait for more
    #[arg(long)]
    follow: bool,
}

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("by").required(true).args(["key", "id"])))]
pub struct FindArgs {
    /// The store
    pub dir: PathBuf,
    /// The topic to look in
    #[arg(long)]
    topic: Option<String>,
    /// A key, or a producer's UNIQ_KEY
    #[arg(long, requires = "topic", allow_hyphen_values = true)]
    key: Option<String>,
    /// A message id
    #[arg(long, conflicts_with_all = ["topic", "since", "until"])]
    id: Option<MessageId>,
    /// Only messages stored at or after this time
    #[arg(long, value_name = "TIME", value_parser = units::time)]
    since: Option<i64>,
    /// Only messages stored at or before this time
    #[arg(long, value_name = "TIME", value_parser = units::time)]
    until: Option<i64>,
    /// Print at most this many
    #[arg(long, value_name = "N")]
    count: Option<usize>,
}

pub fn open(dir: &Path, options: Options) -> Result<Store> {
    Store::open_read_only(dir, options).map_err(invalid_is_usage)
}

pub fn dump(dir: &Path, options: Options) -> Result<()> {
    let store = open(dir, options)?;
    print_with(store.scan_all(), |out, record| json::write_dumped(out, record, &store))
}

pub fn get(args: &GetArgs, options: Options) -> Result<()> {
    let store = open(&args.dir, options)?;
    let topic = &args.topic;
    let queue = args.queue;
    let start = args.from.map(|from| Start::At(QueueOffset(from))).or(args.since.map(Start::Time));
    let reader = match (&args.group, start) {
        (Some(group), None) => store.group_reader(group, topic, queue, Start::Earliest),
        (Some(group), Some(start)) => {
            // The position is not used. Reading it refuses a bad group name before anything is printed.
            store.position(group, topic, queue).and_then(|_| store.reader(topic, queue, start))
        }
        (None, start) => store.reader(topic, queue, start.unwrap_or(Start::Earliest)),
    };
    let mut reader = reader.map_err(invalid_is_usage)?.with_filter(args.tag.clone().unwrap_or_default());
    let end = reader.bounds()?.end;
    let mut left = args.count.unwrap_or(usize::MAX);
    // The position that need not be saved again. With `--from` or `--since`, the first one is always saved.
    let mut saved = start.is_none().then(|| reader.position());
    let mut first = true;
    while left > 0 {
        let mut batch = reader.next_batch(left.min(BATCH), BATCH_BYTES)?;
        let at_end = batch.is_empty();
        // The first pass does not wait, so that a group that is moved has its position saved at once.
        if at_end && args.follow && !first {
            batch.extend(reader.next_timeout(IDLE_CHECK)?);
        }
        left -= batch.len();
        first = false;
        // Printing comes first, so that a crash repeats messages and skips none.
        print(batch.into_iter().map(Ok))?;
        if let Some(group) = &args.group
            && saved != Some(reader.position())
        {
            store.save_position(group, topic, queue, reader.position())?;
            saved = Some(reader.position());
        }
        // A busy writer keeps moving the queue's end, so without `--follow`, stop once past the end that the
        // queue had when the command began.
        let done = if args.follow {
            at_end && terminal::stdout_is_closed()
        } else {
            at_end || reader.position() > end
        };
        if done {
            break;
        }
    }
    Ok(())
}

pub fn find(args: &FindArgs, options: Options) -> Result<()> {
    let store = open(&args.dir, options)?;
    let times = args.since.unwrap_or(i64::MIN)..=args.until.unwrap_or(i64::MAX);
    let found = match (args.id, &args.topic, &args.key) {
        (Some(id), ..) => vec![store.find_id(id)?],
        (None, Some(topic), Some(key)) => store.find(topic, key, times, args.count.unwrap_or(usize::MAX))?,
        // The argument parser demands an id, or a key with a topic.
        _ => Vec::new(),
    };
    print(found.into_iter().map(Ok))
}

fn print(records: impl Iterator<Item = uringlog::Result<Record>>) -> Result<()> {
    print_with(records, json::write_record)
}

/// Prints records up to the first error.
fn print_with(
    mut records: impl Iterator<Item = uringlog::Result<Record>>,
    write: impl Fn(&mut BufWriter<StdoutLock<'static>>, &Record) -> io::Result<()>,
) -> Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let printed = records.try_for_each(|record| Ok(write(&mut out, &record?)?));
    out.flush()?;
    printed
}
