//! Finding the prepared message that a line of `put` decides.
//!
//! A `prepared_offset` is the `offset` of an earlier line, or an offset in this store, or one in the log that
//! the line was copied from. An offset in another log says nothing about this one, so a copied decision finds
//! its message by [`Fingerprint`].

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Once;

use anyhow::{Result, anyhow, bail, ensure};
use uringlog::{LogOffset, Store, Ticket, Transaction};

use super::input::{Input, Line, Phase, Prepared};
use crate::fingerprint::Fingerprint;

pub struct Transactions {
    store: Store,
    /// The prepared lines of this run, by their `offset`. Decided ones stay, so that a repeat is noticed.
    prepared_lines: HashMap<u64, PreparedLine>,
    /// The store's undecided messages, with those of this run.
    undecided: HashMap<LogOffset, Undecided>,
    by_fingerprint: BTreeSet<(Fingerprint, LogOffset)>,
    /// The copied decisions of this run that matched no prepared line, by [`decision_key`].
    copied: HashSet<(u64, Option<u64>, u32)>,
    /// Where the log ended, and whether any message was undecided, before this run's transactions.
    earlier_end: LogOffset,
    had_undecided: bool,
    /// All prepared messages before `earlier_end`. Finding them reads the log, so it is put off until needed.
    earlier: Option<HashSet<Fingerprint>>,
}

/// Where a prepared line of this run was stored.
#[derive(Clone, Copy)]
struct PreparedLine {
    stored_at: LogOffset,
    born_ms: Option<i64>,
}

struct Undecided {
    topic: String,
    crc32: u32,
    /// `None` for a line of this run that gave no `born_ms`, so that the store chose one.
    born_ms: Option<i64>,
}

impl Undecided {
    fn fingerprint(&self) -> Option<Fingerprint> {
        self.born_ms.map(|born_ms| Fingerprint { born_ms, crc32: self.crc32 })
    }
}

impl Transactions {
    pub fn load(store: Store) -> Result<Self> {
        let records = store.undecided()?;
        let mut transactions = Self {
            prepared_lines: HashMap::new(),
            undecided: HashMap::new(),
            by_fingerprint: BTreeSet::new(),
            copied: HashSet::new(),
            earlier_end: store.stats().written,
            had_undecided: !records.is_empty(),
            earlier: None,
            store,
        };
        for record in records {
            let Fingerprint { born_ms, crc32 } = Fingerprint::of(&record);
            let message = Undecided { topic: record.topic().to_owned(), crc32, born_ms: Some(born_ms) };
            transactions.remember(record.offset(), message);
        }
        Ok(transactions)
    }

    /// Appends a line that prepares, commits or rolls back.
    pub fn append(&mut self, line: &Line<'_>) -> Result<Ticket> {
        let decision = match line.input.phase() {
            Phase::Ordinary => return Ok(self.store.append(line.message())?),
            Phase::Prepared => return self.prepare(line),
            Phase::Committed => Transaction::Committed,
            Phase::RolledBack => Transaction::RolledBack,
        };
        let prepared = match line.input.prepared_offset {
            Some(prepared_offset) => self.find(line, prepared_offset)?,
            None => Transaction::ELSEWHERE,
        };
        let ticket = self.store.append(line.message().transaction(decision(prepared)))?;
        if let Some(fingerprint) = self.undecided.remove(&prepared).and_then(|message| message.fingerprint())
        {
            self.by_fingerprint.remove(&(fingerprint, prepared));
        }
        Ok(ticket)
    }

    fn prepare(&mut self, line: &Line<'_>) -> Result<Ticket> {
        let ticket = self.store.prepare(line.message())?;
        let born_ms = line.input.born_ms;
        self.remember(
            ticket.offset(),
            Undecided { topic: line.topic.to_owned(), crc32: line.crc32(), born_ms },
        );
        if let Some(offset) = line.input.offset {
            self.prepared_lines.insert(offset, PreparedLine { stored_at: ticket.offset(), born_ms });
        }
        Ok(ticket)
    }

    fn remember(&mut self, offset: LogOffset, message: Undecided) {
        if let Some(fingerprint) = message.fingerprint() {
            self.by_fingerprint.insert((fingerprint, offset));
        }
        self.undecided.insert(offset, message);
    }

    /// The offset in this store of the message that `line` decides.
    fn find(&mut self, line: &Line<'_>, prepared_offset: u64) -> Result<LogOffset> {
        if let Some(offset) = self.find_in_this_run(line.input, prepared_offset) {
            ensure!(self.undecided.contains_key(&offset), already_decided(prepared_offset));
            return Ok(offset);
        }
        let is_copied = match line.input.offset {
            // If `offset` equals `prepared_offset`, the user has dumped a prepared record of this store and
            // edited it into its decision.
            Some(offset) => offset != prepared_offset || line.input.prepared != Prepared::Unstated,
            None => line.input.is_stored_record(),
        };
        if is_copied {
            self.find_copied(line, prepared_offset)
        } else {
            self.find_local(line, LogOffset(prepared_offset))
        }
    }

    /// Where the prepared line with this `offset` was stored. The input may join the dumps of several stores,
    /// whose offsets can collide, so `born_ms` must agree too where both lines give it.
    fn find_in_this_run(&self, input: &Input, prepared_offset: u64) -> Option<LogOffset> {
        let line = self.prepared_lines.get(&prepared_offset)?;
        let agrees = match input.prepared {
            Prepared::Unstated => true,
            Prepared::Missing => false,
            Prepared::Known(prepared) => line.born_ms.is_none_or(|born_ms| born_ms == prepared.born_ms),
        };
        agrees.then_some(line.stored_at)
    }

    fn find_local(&self, line: &Line<'_>, offset: LogOffset) -> Result<LogOffset> {
        let Some(Undecided { topic, .. }) = self.undecided.get(&offset) else {
            bail!(
                "there is no undecided transaction at log offset {offset}; it may have been decided already"
            );
        };
        ensure!(
            topic == line.topic,
            "the transaction at log offset {offset} is for topic {topic}, not {}",
            line.topic
        );
        Ok(offset)
    }

    /// Gives [`Transaction::ELSEWHERE`] if the prepared message was not copied to this store.
    fn find_copied(&mut self, line: &Line<'_>, prepared_offset: u64) -> Result<LogOffset> {
        // Without a `prepared` field, use the decision's own content: a commit usually repeats its message.
        let (born_ms, crc32) = match line.input.prepared {
            Prepared::Known(prepared) => (Some(prepared.born_ms), prepared.crc32),
            _ => (line.input.born_ms, line.crc32()),
        };
        // A message that a consumer has got may be put again any number of times, whatever transaction it came from.
        let is_delivered = line.input.is_delivered();
        ensure!(
            is_delivered || self.copied.insert(decision_key(line.input, prepared_offset, crc32)),
            already_decided(prepared_offset)
        );

        let same_place = LogOffset(prepared_offset);
        let is_match =
            |message: &Undecided| message.crc32 == crc32 && (born_ms.is_none() || message.born_ms == born_ms);
        if self.undecided.get(&same_place).is_some_and(is_match) {
            return Ok(same_place);
        }
        let is_decided = match born_ms {
            Some(born_ms) => {
                let wanted = Fingerprint { born_ms, crc32 };
                let mut matches =
                    self.by_fingerprint.range((wanted, LogOffset(0))..=(wanted, LogOffset(u64::MAX)));
                if let Some(&(_, offset)) = matches.next() {
                    return Ok(offset);
                }
                !is_delivered && self.was_prepared_earlier(wanted)?
            }
            None => self.store.read(same_place).is_ok_and(|record| {
                record.transaction() == Transaction::Prepared && Fingerprint::of(&record).crc32 == crc32
            }),
        };
        if is_delivered {
            return Ok(Transaction::ELSEWHERE);
        }
        ensure!(!is_decided, already_decided(prepared_offset));
        // A line that the user wrote, and did not dump, is probably meant for an undecided message of its topic.
        // Storing it would leave that message undecided, so refuse it.
        ensure!(
            line.input.is_stored_record()
                || self.undecided.values().all(|message| message.topic != line.topic),
            "no line of this run has the offset {prepared_offset}; to decide a message of an earlier run, \
             leave out the field offset, and give the offset in its receipt as prepared_offset"
        );
        if self.had_undecided {
            static WARN: Once = Once::new();
            WARN.call_once(|| {
                tracing::warn!(
                    "the decision with prepared_offset {prepared_offset} is from another log, and matches \
                     no undecided transaction here; it is stored and decides none"
                );
            });
        }
        Ok(Transaction::ELSEWHERE)
    }

    fn was_prepared_earlier(&mut self, wanted: Fingerprint) -> Result<bool> {
        if self.earlier.is_none() {
            let mut earlier = HashSet::new();
            for record in self.store.scan_all() {
                let record = record?;
                if record.offset() >= self.earlier_end {
                    break;
                }
                if record.transaction() == Transaction::Prepared {
                    earlier.insert(Fingerprint::of(&record));
                }
            }
            self.earlier = Some(earlier);
        }
        Ok(self.earlier.as_ref().is_some_and(|earlier| earlier.contains(&wanted)))
    }
}

/// A key that is equal for two lines if one repeats the other.
///
/// A broker's log can hold several commits with one
/// `prepared_offset`, and a copy keeps them all, so records from a log are told apart by their own offsets.
fn decision_key(input: &Input, prepared_offset: u64, crc32: u32) -> (u64, Option<u64>, u32) {
    if input.is_stored_record() { (prepared_offset, input.offset, crc32) } else { (prepared_offset, None, 0) }
}

fn already_decided(prepared_offset: u64) -> anyhow::Error {
    anyhow!("the transaction with prepared_offset {prepared_offset} has been decided already")
}
