//! A position to be saved, and the condition under which a subscription's is.

use std::collections::HashMap;
use std::sync::Mutex;

use crate::sync::lock;
use crate::{Error, ErrorKind, QueueOffset, Result};

/// A consumer group's position in one queue, to be saved.
///
/// One from [`Subscription::positions`](crate::Subscription::positions) is conditional: saving it fails with
/// [`Conflict`](ErrorKind::Conflict) if another consumer has moved the group. Comparing two leaves that out.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Position<'a> {
    /// The group's name. It follows the rules for a topic's, and may have 255 bytes.
    pub group: &'a str,
    /// The topic.
    pub topic: &'a str,
    /// The queue within the topic.
    pub queue: u32,
    /// The next message for the group to read.
    pub offset: QueueOffset,
    /// Where the group must stand in this queue. Having no position counts as standing at 0.
    pub(crate) expected: Option<u64>,
    /// It is told when the store accepts this position.
    pub(crate) ledger: Option<&'a Ledger>,
}

impl<'a> Position<'a> {
    /// Says that `group` goes on at `offset` in this queue, wherever it stands now.
    pub fn new(group: &'a str, topic: &'a str, queue: u32, offset: QueueOffset) -> Self {
        Self { group, topic, queue, offset, expected: None, ledger: None }
    }

    /// Fails unless the group stands where this position expects it. `saved` is where it stands.
    /// Without `has_output`, a subscription may repeat its last save.
    pub(crate) fn check_expected(self, saved: Option<u64>, has_output: bool) -> Result<()> {
        let Self { group, topic, queue, offset, .. } = self;
        let saved = saved.unwrap_or(0);
        let Some(expected) = self.expected.filter(|&expected| expected != saved) else { return Ok(()) };
        let own = self.ledger.and_then(|ledger| lock(&ledger.0).get(group)?.queues.get(&queue).copied());
        if !has_output && saved == offset.0 && own == Some(saved) {
            return Ok(());
        }
        let text = format!(
            "group {group} stands at {saved} in queue {topic}/{queue}, and not at {expected} as this subscription \
             expects; subscribe again"
        );
        Err(Error::new(ErrorKind::Conflict, text))
    }

    /// Call it once the store has accepted the position.
    pub(crate) fn note_accepted(self) {
        let Some(ledger) = self.ledger else { return };
        if let Some(known) = lock(&ledger.0).get_mut(self.group) {
            known.queues.insert(self.queue, self.offset.0);
            known.has_saved = true;
        }
    }
}

impl PartialEq for Position<'_> {
    fn eq(&self, other: &Self) -> bool {
        let parts = |position: &Self| (position.group, position.topic, position.queue, position.offset);
        parts(self) == parts(other)
    }
}

impl Eq for Position<'_> {}

/// What one subscription knows to be saved in its topic, by group.
#[derive(Debug, Default)]
pub(crate) struct Ledger(pub Mutex<HashMap<String, Known>>);

#[derive(Debug, Default)]
pub(crate) struct Known {
    /// The group's positions, as they were when the subscription began, or as it has saved them since.
    pub queues: HashMap<u32, u64>,
    pub has_saved: bool,
}
