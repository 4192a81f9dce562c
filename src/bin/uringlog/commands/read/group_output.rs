//! The output of `get --group`, which moves the group's position.
//!
//! Invariant: the saved position passes a message only when its line has been read from the pipe or the socket, or is
//! durable in the file. So a reader that dies, or a crash here, repeats messages and skips none.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use uringlog::{Position, QueueOffset, Record, Store};

use super::unread::Channel;
use crate::json::{self, BodyArgs};
use crate::terminal;

/// While a slow reader works through a batch, its progress is saved this often.
const SAVE_INTERVAL: Duration = Duration::from_millis(200);
/// The kernel gives no notice when a pipe becomes empty. A fast reader needs less than this, which any sleep would exceed.
const SPIN: Duration = Duration::from_micros(100);
const LONGEST_SLEEP: Duration = Duration::from_millis(10);

pub struct GroupOutput<'a> {
    store: &'a Store,
    out: File,
    /// `None` for a file, a terminal and whatever else cannot tell what has been read.
    channel: Option<Channel>,
    /// After the last message that the reader has taken.
    taken: Position<'a>,
    saved: Option<QueueOffset>,
    saved_at: Instant,
    bodies: BodyArgs,
}

impl<'a> GroupOutput<'a> {
    pub fn new(
        store: &'a Store,
        start: Position<'a>,
        saved: Option<QueueOffset>,
        bodies: BodyArgs,
    ) -> Result<Self> {
        let out = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let channel =
            Channel::of(&out).context("cannot tell what is read from standard output; use a pipe")?;
        Ok(Self { store, out, channel, taken: start, saved, saved_at: Instant::now(), bodies })
    }

    /// Prints messages, and saves `next` once the reader has them all.
    pub fn print(&mut self, records: &[Record], next: QueueOffset) -> Result<()> {
        if self.channel.is_some() {
            records.iter().try_for_each(|record| self.hand_over(record))?;
        } else if !records.is_empty() {
            self.write_all(records)?;
        }
        self.taken.offset = next;
        self.save()
    }

    pub fn save(&mut self) -> Result<()> {
        if self.saved != Some(self.taken.offset) {
            self.store.save_positions(&[self.taken])?;
            self.saved = Some(self.taken.offset);
        }
        self.saved_at = Instant::now();
        Ok(())
    }

    fn write_all(&self, records: &[Record]) -> Result<()> {
        let mut out = BufWriter::with_capacity(64 << 10, &self.out);
        records.iter().try_for_each(|record| json::write_record(&mut out, record, self.bodies))?;
        out.flush()?;
        if self.out.metadata()?.is_file() { Ok(self.out.sync_data()?) } else { Ok(()) }
    }

    /// Writes one line, and waits until it has been read. Most readers take all that they find, and one that then
    /// stops, as `head` does, would drop the rest. So there is never more than one line to find.
    fn hand_over(&mut self, record: &Record) -> Result<()> {
        let mut line = Vec::new();
        json::write_record(&mut line, record, self.bodies)?;
        self.out.write_all(&line)?;
        let written_at = Instant::now();
        loop {
            if self.saved_at.elapsed() >= SAVE_INTERVAL {
                self.save()?;
            }
            // This is asked first, since a reader may take the line just before it goes.
            let is_closed = terminal::stdout_is_closed();
            if self.channel.as_ref().map_or(Ok(true), |channel| channel.is_all_read(&self.out))? {
                self.taken.offset = QueueOffset(record.queue_offset().0 + 1);
                return Ok(());
            }
            if is_closed {
                return Err(io::Error::from(io::ErrorKind::BrokenPipe).into());
            }
            let waited = written_at.elapsed();
            if waited > SPIN {
                thread::sleep(LONGEST_SLEEP.min(waited / 8));
            }
        }
    }
}
