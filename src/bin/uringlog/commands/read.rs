//! `dump`, `get` and `find`: the commands that print messages.

mod group_output;
mod unread;

use std::io::{self, BufWriter, StdoutLock, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::{ArgGroup, Args};
use uringlog::{ErrorKind, Filter, MessageId, Options, Position, QueueOffset, Reader, Record, Start, Store};

use crate::json::BodyArgs;
use crate::{invalid_is_usage, json, terminal, units};
use group_output::GroupOutput;

/// The most messages that are printed between two saves of a group's position.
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
    /// Go on after messages that retention has deleted before they were read, which is otherwise an error
    #[arg(long)]
    skip_expired: bool,
    /// At the queue's end, wait for more
    #[arg(long)]
    follow: bool,
    #[command(flatten)]
    bodies: BodyArgs,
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
    #[command(flatten)]
    bodies: BodyArgs,
}

pub fn open(dir: &Path, options: Options) -> Result<Store> {
    Store::open_read_only(dir, options).map_err(invalid_is_usage)
}

pub fn dump(dir: &Path, options: Options) -> Result<()> {
    let store = open(dir, options)?;
    print_with(|out| json::write_dump(out, &store))
}

pub fn get(args: &GetArgs, options: Options) -> Result<()> {
    let store = open(&args.dir, options)?;
    let GetArgs { topic, queue, .. } = args;
    let start = args.from.map(|from| Start::At(QueueOffset(from))).or(args.since.map(Start::Time));
    // Reading the position also refuses a bad group name before anything is printed.
    let saved = args.group.as_ref().map(|group| join_group(&store, group, topic, *queue));
    let saved = saved.transpose().map_err(invalid_is_usage)?.flatten();
    let reader = store.reader(topic, *queue, Start::Earliest).map_err(invalid_is_usage)?;
    let mut reader = reader.with_filter(args.tag.clone().unwrap_or_default());
    let first = start.or(saved.map(Start::At)).unwrap_or(Start::Earliest);
    if let Err(error) = reader.seek(first) {
        let Start::At(offset) = first else { return Err(error.into()) };
        pass_gap(args, &mut reader, offset, error)?;
    }
    let Some(group) = &args.group else { return read_queue(args, &mut reader, None) };
    let mut output =
        GroupOutput::new(&store, Position::new(group, topic, *queue, reader.position()), saved, args.bodies)?;
    let result = read_queue(args, &mut reader, Some(&mut output));
    output.save()?;
    result
}

/// The group's position in the queue. If it has none, it first gets one in each queue of the topic, where a subscription
/// would begin: a new group at the first message that is left, and any other at offset 0, since it has missed all.
fn join_group(store: &Store, group: &str, topic: &str, queue: u32) -> uringlog::Result<Option<QueueOffset>> {
    if store.position(group, topic, queue)?.is_none() {
        let subscription = store.subscribe_group(group, topic, Start::Earliest)?;
        let mut first = subscription.positions(group);
        first.retain(|first| matches!(store.position(group, topic, first.queue), Ok(None)));
        match store.save_positions(&first) {
            // A run for another queue has saved them meanwhile.
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            saved => saved?,
        }
    }
    store.position(group, topic, queue)
}

fn read_queue(args: &GetArgs, reader: &mut Reader, mut group: Option<&mut GroupOutput<'_>>) -> Result<()> {
    let end = reader.bounds()?.end;
    let mut left = args.count.unwrap_or(usize::MAX);
    let mut at_end = false;
    while left > 0 {
        let batch = if at_end {
            reader.next_timeout(IDLE_CHECK).map(Vec::from_iter)
        } else {
            reader.next_batch(left.min(BATCH), BATCH_BYTES)
        };
        let batch = match batch {
            Ok(batch) => batch,
            Err(error) => {
                pass_gap(args, reader, reader.position(), error)?;
                continue;
            }
        };
        at_end = batch.is_empty();
        left -= batch.len();
        match &mut group {
            Some(group) => group.print(&batch, reader.position())?,
            None => print(&batch, args.bodies)?,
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

/// Deals with a failure to read at `offset`. The reader goes on only after expired messages, and only if told to.
fn pass_gap(args: &GetArgs, reader: &mut Reader, offset: QueueOffset, error: uringlog::Error) -> Result<()> {
    if error.bounds().is_none_or(|bounds| bounds.start <= offset) {
        return Err(error.into());
    }
    reader.seek(Start::Earliest)?;
    let gap =
        format!("the messages {offset} to {} were deleted before they were read", reader.position().0 - 1);
    if !args.skip_expired {
        return Err(
            anyhow::Error::from(error).context(format!("{gap}; give --skip-expired to go on after them"))
        );
    }
    tracing::warn!("{gap}; going on after them");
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
    print(&found, args.bodies)
}

fn print(records: &[Record], bodies: BodyArgs) -> Result<()> {
    print_with(|out| records.iter().try_for_each(|record| json::write_record(out, record, bodies)))
}

/// What `write` has written is printed even if it then fails.
fn print_with(write: impl FnOnce(&mut BufWriter<StdoutLock<'static>>) -> Result<()>) -> Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let written = write(&mut out);
    out.flush()?;
    written
}
