//! Consumer groups' positions. A writer saves them in the log, and any other handle in files.
//!
//! A file says how much of the log its saver had seen. So of the two, it is the later if it had seen the log's.

use std::collections::BTreeMap;

use super::State;
use super::position_files::{FilePosition, GroupQueue};
use super::tables::Saved;
use crate::{QueueOffset, Result};

/// Where a consumer group stands in one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupPosition {
    /// The group's name.
    pub group: String,
    /// The topic.
    pub topic: String,
    /// The queue within the topic.
    pub queue: u32,
    /// The next message for the group to read.
    pub position: QueueOffset,
    /// How many messages the queue holds from there on.
    pub lag: u64,
}

impl State {
    /// The group's position, as far as the tables have got.
    pub fn position(&self, group: &str, topic: &str, queue: u32) -> Result<Option<u64>> {
        let in_file = self.position_files.load(group, topic, queue)?;
        let in_log = self.tables().positions.get(group, topic, queue);
        Ok(later_position(in_log, in_file))
    }

    /// Every position, in order of group, topic and queue. Its lag is left at 0.
    pub fn positions(&self) -> Result<Vec<GroupPosition>> {
        let mut found: BTreeMap<GroupQueue, (Option<Saved>, Option<FilePosition>)> = BTreeMap::new();
        for (key, in_file) in self.position_files.list()? {
            found.entry(key).or_default().1 = Some(in_file);
        }
        for (group, topic, queue, in_log) in self.tables().positions.iter() {
            found.entry((group.to_owned(), topic.to_owned(), queue)).or_default().0 = Some(in_log);
        }
        let positions = found.into_iter().filter_map(|((group, topic, queue), (in_log, in_file))| {
            let position = QueueOffset(later_position(in_log, in_file)?);
            Some(GroupPosition { group, topic, queue, position, lag: 0 })
        });
        Ok(positions.collect())
    }

    /// A repair or a broker can shorten a queue. A group left beyond its end would skip the next messages.
    pub fn pull_back_positions(&self) -> Result<()> {
        let end_of = |topic: &str, id: u32| self.queue(topic, id).map_or(0, |queue| queue.contents().end());
        let log_end = self.log.visible().get();
        for ((group, topic, queue), saved) in self.position_files.list()? {
            let position = saved.position.min(end_of(&topic, queue));
            let within = FilePosition { position, seen: saved.seen.min(log_end) };
            if within != saved {
                self.position_files.save(&group, &topic, queue, within)?;
            }
        }
        for GroupPosition { group, topic, queue, .. } in self.positions()? {
            let end = end_of(&topic, queue);
            self.tables().pull_back(&group, &topic, queue, end);
        }
        Ok(())
    }
}

/// Of a position in the log and one in a file, the one that counts.
pub fn later_position(in_log: Option<Saved>, in_file: Option<FilePosition>) -> Option<u64> {
    let in_file = in_file.filter(|in_file| in_log.is_none_or(|in_log| in_file.seen > in_log.saved_at));
    in_file.map(|saved| saved.position).or(in_log.map(|saved| saved.position))
}
