//! Reading all queues of a topic in turn, with those that appear later.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Filter, Reader, Source, Start};
use crate::format::names;
use crate::position::{Known, Ledger};
use crate::state::{TailingReader, Topic, later_position};
use crate::sync::{Watermark, lock};
use crate::{Error, ErrorKind, Position, QueueOffset, Record, Result};

/// While some queues have a backlog, the others are looked at again after this many messages, or one for each queue.
const ROUND: usize = 64;

/// The outcome of a short look for the next message.
pub enum Step {
    Found(Record),
    /// Some messages did not match the filter, and there may be more.
    Skipped,
    End,
}

#[derive(Debug)]
pub struct TopicReader {
    source: Arc<Source>,
    name: String,
    topic: Arc<Topic>,
    /// Where a queue begins that gets a reader from now on, unless it is in `saved`.
    start: Start,
    /// Whether such a queue has appeared since the reading began, so that all of its messages are wanted.
    has_begun: bool,
    filter: Filter,
    /// Where queues begin that get a reader: at first, the group's positions.
    saved: HashMap<u32, QueueOffset>,
    /// One for each of the topic's queues, in the same order.
    readers: Vec<(u32, Reader)>,
    /// The indices of the readers that have messages, in the order of their turns.
    turns: VecDeque<usize>,
    /// How many more messages are read before the next look at all queues.
    round_left: usize,
    _tailing: TailingReader,
    ledger: Ledger,
    /// Where the log ended when the reading began.
    began_at: u64,
    /// The topic's last deletion that the ledger has taken into account. The ledger's lock guards it.
    deleted_before: AtomicU64,
    /// Likewise, how often the log's end has been moved.
    restarts: AtomicU64,
}

impl TopicReader {
    pub fn new(source: &Arc<Source>, group: Option<&str>, name: &str, start: Start) -> Result<Self> {
        names::check_stored_topic(name)?;
        if matches!(start, Start::At(_)) {
            return Err(Error::invalid("a topic has no one offset to start at; use a reader for each queue"));
        }
        let tailing = TailingReader::new(source.state());
        source.catch_up()?;
        let began_at = source.log().offsets.written().get();
        let topic = source.state().topics().get_or_add(name);
        let deleted_before = AtomicU64::new(topic.deleted_before());
        let mut saved = HashMap::new();
        let ledger = Ledger::default();
        if let Some(group) = group {
            names::check_position(group, name, 0)?;
            let ids = lock(&topic.queues).clone();
            for id in ids.into_iter().chain([0]) {
                saved.extend(source.state().position(group, name, id)?.map(|at| (id, QueueOffset(at))));
            }
            let queues = saved.iter().map(|(&id, at)| (id, at.0)).collect();
            lock(&ledger.0).insert(group.to_owned(), Known { queues, has_saved: false });
        }
        // Whatever comes after a group has begun is new to it, so it must not skip that.
        let later_start = if start == Start::Latest { Start::Earliest } else { start };
        let mut reader = Self {
            source: Arc::clone(source),
            name: name.to_owned(),
            topic,
            start: if saved.is_empty() { start } else { later_start },
            has_begun: !saved.is_empty(),
            filter: Filter::default(),
            saved,
            readers: Vec::new(),
            turns: VecDeque::new(),
            round_left: 0,
            _tailing: tailing,
            ledger,
            began_at,
            deleted_before,
            restarts: AtomicU64::new(source.log().offsets.restarts().get()),
        };
        reader.add_readers()?;
        reader.start = later_start;
        reader.has_begun = true;
        Ok(reader)
    }

    pub fn notifications(&self) -> &Watermark {
        &self.topic.notifications
    }

    pub fn set_filter(&mut self, filter: &Filter) {
        self.filter = filter.clone();
        for (_, reader) in &mut self.readers {
            reader.set_filter(filter.clone());
        }
    }

    /// The positions that this reader has not saved as they are now, each with what it knows to be saved.
    pub fn positions<'a>(&'a self, group: &'a str) -> Vec<Position<'a>> {
        let mut current: Vec<(u32, QueueOffset)> =
            self.readers.iter().map(|(id, reader)| (*id, reader.position())).collect();
        if current.is_empty() {
            // This records that the group has begun, so that it does not skip the topic's first messages.
            current.push((0, QueueOffset(0)));
        }
        if !self.source.log().offsets.process().is_current() {
            // A forked child may find the tables locked for good, and can save nothing anyway.
            return Vec::new();
        }
        let source = &self.source;
        let tables = source.state().tables();
        let mut ledger = lock(&self.ledger.0);
        let deleted_before = self.topic.deleted_before();
        if self.deleted_before.swap(deleted_before, Ordering::Relaxed) != deleted_before {
            // Deleting the topic has deleted its positions.
            ledger.values_mut().for_each(|known| *known = Known::default());
        }
        let restarts = source.log().offsets.restarts().get();
        if self.restarts.swap(restarts, Ordering::Relaxed) != restarts {
            // A truncation may have erased a save that was accepted. The next must then fail, so it covers every queue.
            ledger.values_mut().for_each(|known| known.has_saved = false);
        }
        let known = ledger.entry(group.to_owned()).or_insert_with(|| {
            let files = source.state().position_files();
            // A position that has been saved since the reading began is another's move, and is left out.
            let at_first = |id: u32| {
                let in_log = tables
                    .positions
                    .get(group, &self.name, id)
                    .filter(|saved| saved.saved_at < self.began_at);
                let in_file =
                    files.load(group, &self.name, id).ok()?.filter(|saved| saved.seen <= self.began_at);
                Some((id, later_position(in_log, in_file)?))
            };
            Known { queues: current.iter().filter_map(|&(id, _)| at_first(id)).collect(), has_saved: false }
        });
        let unsaved = current.into_iter().filter_map(|(id, at)| {
            let saved = known.queues.get(&id).copied();
            let is_saved = known.has_saved && saved == Some(at.0);
            let position = Position::new(group, &self.name, id, at);
            (!is_saved).then_some(Position {
                expected: Some(saved.unwrap_or(0)),
                ledger: Some(&self.ledger),
                ..position
            })
        });
        unsaved.collect()
    }

    /// Looks in the queue whose turn it is.
    pub fn step(&mut self) -> Result<Step> {
        if self.turns.is_empty() || self.round_left == 0 {
            self.begin_round()?;
        }
        let Some(index) = self.turns.pop_front() else { return self.source.check_end().map(|()| Step::End) };
        let reader = &mut self.readers[index].1;
        let next = reader.next_nearby();
        if next.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfRange) {
            reader.seek(Start::Earliest)?;
        }
        if reader.has_backlog() {
            self.turns.push_back(index);
        } else {
            reader.release();
        }
        self.round_left -= 1;
        Ok(next?.map_or(Step::Skipped, Step::Found))
    }

    /// Gives a turn to each queue that has messages and is not waiting for one.
    fn begin_round(&mut self) -> Result<()> {
        self.source.catch_up()?;
        self.add_readers()?;
        let mut has_turn = vec![false; self.readers.len()];
        for &index in &self.turns {
            has_turn[index] = true;
        }
        let readers = self.readers.iter().enumerate();
        let due = readers.filter(|&(index, (_, reader))| !has_turn[index] && reader.has_backlog());
        self.turns.extend(due.map(|(index, _)| index));
        self.round_left = ROUND.max(self.readers.len());
        Ok(())
    }

    fn add_readers(&mut self) -> Result<()> {
        let new_ids = lock(&self.topic.queues)[self.readers.len()..].to_vec();
        for id in new_ids {
            let mut reader =
                Reader::new(&self.source, &self.name, id, self.start)?.with_filter(self.filter.clone());
            // If either position has expired, the first read says so.
            if let Some(&saved) = self.saved.get(&id) {
                reader.jump_to(saved);
            } else if self.has_begun && reader.position() <= reader.bounds()?.start {
                reader.jump_to(QueueOffset(0));
            }
            self.readers.push((id, reader));
        }
        Ok(())
    }
}
