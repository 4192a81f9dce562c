//! The store's calls for the timed messages that wait.

use super::Store;
use crate::format::properties::{self, KEYS, TAGS};
use crate::format::record::View;
use crate::format::snapshot::Timer;
use crate::format::state;
use crate::{Error, ErrorKind, LogOffset, MessageId, Result, Scan};
#[cfg(feature = "server")]
use crate::{Message, Record};

/// A timed message that waits, as `dump` prints it.
#[derive(Debug)]
pub struct Timed {
    /// The offset in its receipt.
    pub offset: LogOffset,
    pub size: usize,
    pub id: MessageId,
    pub deliver_at_ms: i64,
    /// The record in a broker's own queue from which it was taken over.
    pub moved_from: Option<LogOffset>,
    pub topic: String,
    pub queue: u32,
    pub tag: Option<String>,
    pub keys: Vec<String>,
    pub properties: Vec<(String, String)>,
    pub flag: i32,
    pub sys_flag: u32,
    pub redeliveries: i32,
    pub born_ms: i64,
    pub store_ms: i64,
    pub body: Vec<u8>,
}

impl Timed {
    fn new(timer: Timer, message: View<'_>) -> Self {
        let stored = message.properties();
        let keys = properties::get(stored, KEYS).unwrap_or_default();
        Self {
            offset: LogOffset(timer.id),
            size: message.bytes().len(),
            id: MessageId::new(message.store_host(), timer.id),
            deliver_at_ms: timer.due_ms,
            moved_from: properties::get(stored, properties::MOVED)
                .and_then(|offset| offset.parse().ok())
                .map(LogOffset),
            topic: message.topic().to_owned(),
            queue: message.queue(),
            tag: properties::get(stored, TAGS).map(str::to_owned),
            keys: properties::split_keys(keys).map(str::to_owned).collect(),
            properties: properties::of_user(stored)
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            flag: message.flag(),
            sys_flag: message.sys_flag(),
            redeliveries: message.redeliveries(),
            born_ms: message.born_ms(),
            store_ms: message.store_ms(),
            body: message.body().to_vec(),
        }
    }
}

/// A timed message that has not been delivered.
#[cfg(feature = "server")]
#[derive(Debug)]
pub(crate) struct Waiting {
    timer: Timer,
    record: Record,
}

#[cfg(feature = "server")]
impl Waiting {
    pub fn id(&self) -> LogOffset {
        LogOffset(self.timer.id)
    }

    pub fn due_ms(&self) -> i64 {
        self.timer.due_ms
    }

    pub fn message(&self) -> Option<View<'_>> {
        state::waiting_message(self.record.view())
    }
}

impl Store {
    /// For a read-only store that nothing else is reading: [`scan_all`](Self::scan_all), and the timed messages that
    /// wait where that scan ends, in the order of delivery. So one that a writer delivers meanwhile is in just one of them.
    // Public only for this package's binary. It is not part of the API, and may change in any release.
    #[doc(hidden)]
    pub fn scan_with_timed(&self) -> (Scan, impl Iterator<Item = Result<Timed>> + Clone) {
        // This brings the tables to the scan's end, where they stay until the next read.
        let scan = self.scan_all();
        let source = self.source();
        let mut timers: Vec<Timer> = source.state().tables().timers.iter().collect();
        timers.sort_by_key(|timer| (timer.due_ms, timer.id));
        let read = move |timer: Timer| {
            let record = source.state().timer_record(timer)?;
            let message = state::waiting_message(record.view());
            let message = message.ok_or_else(|| {
                let text = format!("the timed message at log offset {} cannot be read", { timer.at });
                Error::new(ErrorKind::Damaged, text)
            })?;
            let is_deleted = source.state().topics().is_deleted(message.topic(), timer.id);
            Ok((!is_deleted).then(|| Timed::new(timer, message)))
        };
        (scan, timers.into_iter().map(read).filter_map(Result::transpose))
    }

    /// The timed messages that wait now, in the order of the log.
    #[cfg(feature = "server")]
    pub(crate) fn waiting(&self) -> Result<impl Iterator<Item = Result<Waiting>>> {
        self.settle()?;
        let source = self.source();
        let mut from = 0;
        Ok(std::iter::from_fn(move || {
            let state = source.state();
            loop {
                let timer = state.next_timer(from)?;
                from = timer.at + 1;
                match state.timer_record(timer) {
                    // Retention has written it again, further on.
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    record => return Some(record.map(|record| Waiting { timer, record })),
                }
            }
        }))
    }

    /// The timed message that was appended at this offset, if it still waits.
    #[cfg(feature = "server")]
    pub(crate) fn waiting_at(&self, id: LogOffset) -> Result<Option<Waiting>> {
        self.source().catch_up()?;
        let state = self.source().state();
        loop {
            let Some(timer) = state.tables().timers.by_id(id.0) else { return Ok(None) };
            match state.timer_record(timer) {
                // Retention has written it again, further on.
                Err(error)
                    if error.kind() == ErrorKind::NotFound
                        && state.tables().timers.at(timer.at).is_none() => {}
                record => return record.map(|record| Some(Waiting { timer, record })),
            }
        }
    }

    /// Cancels a timed message and appends another message, as one. It does nothing if that has been delivered.
    #[cfg(feature = "server")]
    pub(crate) fn replace_waiting(&self, waiting: &Waiting, by: Message<'_>) -> Result<()> {
        self.writer()?.appender().write_if_due(super::write::Batch::EndTimer(waiting.timer, Some(&by)))
    }
}
