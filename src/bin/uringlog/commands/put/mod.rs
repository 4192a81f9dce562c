//! `put`: one thread reads and appends, while the other prints receipts as they are acknowledged.

mod bounded;
mod input;
mod transactions;

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use clap::{Args, ValueEnum};
use uringlog::{Message, Options, Store, Ticket};

use crate::settings::StoreArgs;
use crate::{Usage, invalid_is_usage, is_broken_pipe, json, text};
use input::{Input, Line, Phase};
use transactions::Transactions;

/// The most appends that may wait for their receipts to be printed.
const IN_FLIGHT: usize = 4096;

#[derive(Debug, Args)]
pub struct PutArgs {
    /// The store, which is created if need be
    pub dir: PathBuf,
    /// The input [default: standard input]
    file: Option<PathBuf>,
    /// The topic; with jsonl, for messages that name none
    #[arg(long)]
    topic: Option<String>,
    /// The queue; with jsonl, for messages that name none
    #[arg(long, value_name = "N", default_value_t = 0)]
    queue: u32,
    /// What each line holds
    #[arg(long, value_enum, default_value_t = Format::Lines)]
    format: Format,
    #[command(flatten)]
    store: StoreArgs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Format {
    /// One body, byte for byte, ended by LF or CRLF
    Lines,
    /// One message, in the shape that `dump` prints
    Jsonl,
}

/// An append whose receipt has not been printed yet.
struct Pending {
    ticket: Ticket,
    topic: String,
    queue: u32,
}

pub fn run(args: PutArgs, base: Options) -> Result<()> {
    match &args.topic {
        Some(topic) => Message::new(topic, b"").queue(args.queue).validate().map_err(invalid_is_usage)?,
        None if args.format == Format::Lines => {
            bail!(Usage("--topic is needed, unless --format is jsonl".into()))
        }
        None => {}
    }
    let input: Box<dyn Read + Send> = match args.file.as_ref().filter(|path| path.as_os_str() != "-") {
        Some(path) => Box::new(File::open(path).with_context(|| format!("cannot open {}", path.display()))?),
        None => Box::new(io::stdin()),
    };
    let options = args.store.apply(base);
    let store = Store::open(&args.dir, options.clone()).map_err(invalid_is_usage)?;

    let (sender, receiver) = mpsc::sync_channel(IN_FLIGHT);
    let appender = InputAppender {
        store: store.clone(),
        max_body: options.max_message_size,
        args,
        sender,
        transactions: None,
    };
    let appending = thread::Builder::new().name("input".into()).spawn(move || appender.run(input));
    let result = appending.context("cannot start a thread to read the input").and_then(|appending| {
        // The thread is not joined on a failure, since it may be blocked on input for ever.
        match print_receipts(&receiver) {
            // That nobody reads the receipts, as after `| head`, is no reason to drop the rest of the input.
            Err(error) if is_broken_pipe(&error) => {
                receiver.iter().try_for_each(|pending| pending.ticket.wait().map(drop))?;
            }
            other => other?,
        }
        appending.join().unwrap_or_else(|_| Err(anyhow!("reading failed")))
    });
    store.close()?;
    result
}

fn print_receipts(receiver: &Receiver<Pending>) -> Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    loop {
        let next = receiver.try_recv().ok();
        // Flush before any wait, so that no receipt is held back in the buffer.
        if !next.as_ref().is_some_and(|pending| pending.ticket.is_ready()) {
            out.flush()?;
        }
        let Some(Pending { ticket, topic, queue }) = next.or_else(|| receiver.recv().ok()) else {
            return Ok(());
        };
        let receipt = ticket.wait()?;
        let offset = receipt.offset.0;
        let id = receipt.id.to_string();
        let queue_offset = receipt.queue_offset.map(|offset| offset.0);
        // One write for each line, so that a kill cannot cut a receipt in two.
        let mut line = Vec::with_capacity(128);
        json::write_line(&mut line, &json::Receipt { offset, id, topic: &topic, queue, queue_offset })?;
        out.write_all(&line)?;
    }
}

/// Reads the input on a thread of its own, appends each line, and sends the tickets to the printing thread.
struct InputAppender {
    store: Store,
    max_body: u64,
    args: PutArgs,
    sender: SyncSender<Pending>,
    /// Loaded at the first line that is part of a transaction.
    transactions: Option<Transactions>,
}

impl InputAppender {
    fn run(mut self, input: Box<dyn Read + Send>) -> Result<()> {
        let (input, limit): (Box<dyn Read>, u64) = match self.args.format {
            Format::Lines => (input, self.max_body),
            // An escape such as `\u0001` takes six bytes of JSON for one byte of the body or the properties.
            Format::Jsonl => (Box::new(text::decode(input)), 6 * (self.max_body + (64 << 10))),
        };
        let mut input = BufReader::with_capacity(64 << 10, input);
        let mut line = Vec::new();
        let mut stored = 0_u64;
        for number in 1_u64.. {
            let context =
                |stored: u64| format!("line {number} (the {stored} messages before it were stored)");
            let Some(text) =
                text::read_line(&mut input, limit, &mut line).with_context(|| context(stored))?
            else {
                break;
            };
            let appended = match self.args.format {
                _ if text.len() as u64 > limit => {
                    Err(anyhow!("it is too long: the maximum message size is {}", self.max_body))
                }
                Format::Lines => self.append_line(text),
                Format::Jsonl if text.trim_ascii().is_empty() => continue,
                Format::Jsonl => self.append_json(text),
            };
            let pending = appended.with_context(|| context(stored))?;
            if self.sender.send(pending).is_err() {
                break;
            }
            stored += 1;
        }
        Ok(())
    }

    fn append_line(&self, body: &[u8]) -> Result<Pending> {
        let topic = self.args.topic.clone().unwrap_or_default();
        let queue = self.args.queue;
        let ticket = self.store.append(Message::new(&topic, body).queue(queue))?;
        Ok(Pending { ticket, topic, queue })
    }

    fn append_json(&mut self, text: &[u8]) -> Result<Pending> {
        let input = Input::parse(text)?;
        let topic = input.topic().or(self.args.topic.as_deref());
        let topic = topic.context("it names no topic, and --topic is not set")?;
        let queue = input.queue.unwrap_or(self.args.queue);
        let body = input.body()?;
        let line = Line { input: &input, topic, queue, body: &body };
        let ticket = if input.phase() == Phase::Ordinary {
            self.store.append(line.message())?
        } else {
            let transactions = match &mut self.transactions {
                Some(transactions) => transactions,
                none => none.insert(Transactions::load(self.store.clone())?),
            };
            transactions.append(&line)?
        };
        Ok(Pending { ticket, topic: topic.to_owned(), queue })
    }
}
