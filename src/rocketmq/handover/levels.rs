//! When a message in one of a broker's delay levels is due.
//!
//! A broker states that time in the message's queue entry. But where it wrote an address in `consumequeue_ext/`, or the
//! entry was lost, we have written the entry, with RocketMQ's default for the level. So such a time proves nothing.

use std::collections::{HashMap, hash_map};
use std::ops::Range;
use std::time::Duration;

use bytes::Buf;

use super::queues::for_each;
use crate::format::entry::{DELAY_SECONDS, Entry, SCHEDULE_TOPIC};
use crate::format::names::parse_offset_name;
use crate::{Error, ErrorKind, Record, Result, Store};

pub struct Levels<'a> {
    store: &'a Store,
    /// The broker's `messageDelayLevel`, or RocketMQ's default.
    configured: &'a [Duration],
    /// The part of the log that the last hand-back wrote. Its entries mean what they say.
    handed_back: Range<u64>,
    /// By queue, the delay that the broker's own files show.
    shown: HashMap<u32, Option<i64>>,
}

impl<'a> Levels<'a> {
    pub fn new(store: &'a Store, configured: &'a [Duration], handed_back: Range<u64>) -> Self {
        Self { store, configured, handed_back, shown: HashMap::new() }
    }

    pub fn due_ms(&mut self, record: &Record) -> Result<i64> {
        let delay_ms = match stated_ms(self.store, record)? {
            Some(delay_ms) => delay_ms,
            None if self.handed_back.contains(&record.offset().0) => return Ok(our_code(record)),
            None => self.delay_ms(record.queue())?,
        };
        Ok(record.store_ms().saturating_add(delay_ms))
    }

    /// The delay of the level that has this queue.
    fn delay_ms(&mut self, queue: u32) -> Result<i64> {
        let configured = self.configured.get(queue as usize).map(|delay| delay.as_millis() as i64);
        if self.configured != DELAY_SECONDS.map(Duration::from_secs) {
            let last = self.configured.last().copied().unwrap_or_default();
            return Ok(configured.unwrap_or(last.as_millis() as i64));
        }
        let shown = match self.shown.entry(queue) {
            hash_map::Entry::Occupied(known) => *known.get(),
            hash_map::Entry::Vacant(unknown) => *unknown.insert(shown_ms(self.store, queue)?),
        };
        shown.or(configured).ok_or_else(|| {
            let text = format!(
                "messages wait in the broker's delay level {}, whose length is not known; give its \
                 messageDelayLevel with --config broker.conf",
                queue + 1
            );
            Error::new(ErrorKind::Unsupported, text)
        })
    }
}

/// The tag code that we write for a record.
fn our_code(record: &Record) -> i64 {
    Entry::of(record.view(), record.tag()).code
}

/// The delay in a record's queue entry, if only a broker can have written that.
fn stated_ms(store: &Store, record: &Record) -> Result<Option<i64>> {
    let time_ms = store.tag_code(record)?.filter(|&code| code != our_code(record));
    Ok(time_ms.map(|time_ms| time_ms.saturating_sub(record.store_ms())))
}

/// The last delay that the broker has stated for any message of this queue.
fn shown_ms(store: &Store, queue: u32) -> Result<Option<i64>> {
    if let Some(delay_ms) = last_in_extension(store, queue)? {
        return Ok(Some(delay_ms));
    }
    let mut last = None;
    for_each(store, SCHEDULE_TOPIC, queue, 0, |record| {
        last = stated_ms(store, &record)?.or(last);
        Ok(())
    })?;
    Ok(last)
}

/// An extension file is a run of units. Each starts with its length (2 bytes), its tag code and its store time.
fn last_in_extension(store: &Store, queue: u32) -> Result<Option<i64>> {
    let disk = store.disk();
    let dir = disk.path("consumequeue_ext").join(SCHEDULE_TOPIC).join(queue.to_string());
    let mut names = disk.list(&dir)?;
    names.sort();
    for name in names.iter().rev().filter(|name| parse_offset_name(name).is_some()) {
        let bytes = disk.read_if_exists(&dir.join(name))?.unwrap_or_default();
        let mut rest = &bytes[..];
        let delays = std::iter::from_fn(|| {
            let len = { rest }.try_get_i16().ok()?;
            let mut unit = rest.split_off(..usize::try_from(len).ok()?)?.get(2..)?;
            unit.try_get_i64().ok()?.checked_sub(unit.try_get_i64().ok()?)
        });
        if let Some(delay_ms) = delays.last() {
            return Ok(Some(delay_ms));
        }
    }
    Ok(None)
}
