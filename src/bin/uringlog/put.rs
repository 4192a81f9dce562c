//! `put`: one thread reads and appends, while the other prints receipts as they are acknowledged.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use clap::{Args, ValueEnum};
use uringlog::{LogOffset, Message, Options, Store, Ticket, Transaction};

use crate::settings::StoreArgs;
use crate::{Usage, invalid_is_usage, json, text};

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
    let feeder = Feeder {
        store: store.clone(),
        max_body: options.get_max_message_size(),
        args,
        sender,
        prepared: HashMap::new(),
    };
    // Not joined on a failure, since it may be blocked on input for ever.
    let feeding = thread::spawn(move || feeder.feed(input));
    let result = print_receipts(&receiver)
        .and_then(|()| feeding.join().unwrap_or_else(|_| Err(anyhow!("reading failed"))));
    store.close()?;
    result
}

fn print_receipts(receiver: &Receiver<Pending>) -> Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    loop {
        let next = receiver.try_recv().ok();
        if !next.as_ref().is_some_and(|pending| pending.ticket.is_ready()) {
            out.flush()?;
        }
        let Some(Pending { ticket, topic, queue }) = next.or_else(|| receiver.recv().ok()) else {
            return Ok(());
        };
        let receipt = ticket.wait()?;
        let (offset, id, queue_offset) = (receipt.offset.0, receipt.id.to_string(), receipt.queue_offset.0);
        // One write for each line, so that a kill cannot cut a receipt in two.
        let mut line = Vec::with_capacity(128);
        json::write_line(&mut line, &json::Receipt { offset, id, topic: &topic, queue, queue_offset })?;
        out.write_all(&line)?;
    }
}

struct Feeder {
    store: Store,
    max_body: u64,
    args: PutArgs,
    sender: SyncSender<Pending>,
    /// Where each undecided message of the input has gone, by the offset that it has there.
    prepared: HashMap<u64, LogOffset>,
}

impl Feeder {
    fn feed(mut self, input: Box<dyn Read + Send>) -> Result<()> {
        let (input, limit): (Box<dyn Read>, u64) = match self.args.format {
            Format::Lines => (input, self.max_body),
            // JSON can spend six bytes on each of the body's and the properties'.
            Format::Jsonl => (Box::new(text::decode(input)), 6 * (self.max_body + (64 << 10))),
        };
        let mut input = BufReader::with_capacity(64 << 10, input);
        let (mut line, mut stored) = (Vec::new(), 0_u64);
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
            if self.sender.send(appended.with_context(|| context(stored))?).is_err() {
                break;
            }
            stored += 1;
        }
        Ok(())
    }

    fn append_line(&self, body: &[u8]) -> Result<Pending> {
        let (topic, queue) = (self.args.topic.clone().unwrap_or_default(), self.args.queue);
        Ok(Pending { ticket: self.store.append(Message::new(&topic, body).queue(queue))?, topic, queue })
    }

    fn append_json(&mut self, text: &[u8]) -> Result<Pending> {
        let input: json::Input = serde_json::from_slice(text).map_err(|cause| {
            let place = format!(" at line {} column", cause.line());
            anyhow!("bad JSON: {}", cause.to_string().replace(&place, " at column"))
        })?;
        let topic = input
            .topic
            .as_ref()
            .or(self.args.topic.as_ref())
            .context("it names no topic, and --topic is not set")?;
        let (queue, body) = (input.queue.unwrap_or(self.args.queue), input.body()?);
        let mut message = Message::new(topic, &body)
            .queue(queue)
            .tag(input.tag.as_deref().unwrap_or_default())
            .flag(input.flag.unwrap_or(0))
            .sys_flag(input.sys_flag.unwrap_or(0));
        message = input.keys.iter().flatten().fold(message, |message, key| message.key(key));
        message = input
            .properties
            .iter()
            .flatten()
            .fold(message, |message, (name, value)| message.property(name, value));
        message = input.born_ms.into_iter().fold(message, Message::born_ms);
        let mut decides = || {
            input
                .prepared_offset
                .and_then(|offset| self.prepared.remove(&offset))
                .unwrap_or(Transaction::ELSEWHERE)
        };
        let transaction = match input.sys_flag.unwrap_or(0) & 0xC {
            0x4 => Transaction::Prepared,
            0x8 => Transaction::Committed(decides()),
            0xC => Transaction::RolledBack(decides()),
            _ => Transaction::None,
        };
        let ticket = self.store.append(message.transaction(transaction))?;
        self.prepared.extend(
            input
                .offset
                .filter(|_| transaction == Transaction::Prepared)
                .map(|offset| (offset, ticket.offset())),
        );
        Ok(Pending { ticket, topic: topic.clone(), queue })
    }
}
