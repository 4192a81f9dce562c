//! Telling the log when retention takes messages that a group has not read. A group that is down never pulls, and so would not find out.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use super::shared::{ServeResult, Shared, Work};
use crate::format::broker_topics::TAKE_OVER_GROUP;
use crate::{Result, Store};

/// It looks once in this many rounds, since it goes through all positions.
const ROUNDS: u32 = 3;
const NAMED_IN_A_LINE: usize = 3;

#[derive(Debug, Default)]
pub struct Overtaken {
    rounds: Cell<u32>,
    /// The groups and topics that were behind at the last look. Each is named once, until it has caught up.
    known: RefCell<BTreeSet<(String, String)>>,
}

impl Overtaken {
    pub async fn run_once(&self, shared: &Shared) -> ServeResult<()> {
        if self.rounds.replace((self.rounds.get() + 1) % ROUNDS) > 0 {
            return Ok(());
        }
        let missed = shared.store.run(Work::List, count_missed).await?;
        let mut known = self.known.borrow_mut();
        known.retain(|key| missed.contains_key(key));
        let new: Vec<_> = missed.into_iter().filter(|(key, _)| !known.contains(key)).collect();
        // Those that the limit on warnings leaves out are named in a later round.
        for named in new.chunks(NAMED_IN_A_LINE) {
            let texts = named.iter().map(|((group, topic), count)| {
                format!("group {group}, which has missed {count} messages of topic {topic}")
            });
            if !shared
                .warnings
                .try_warn(format_args!("retention has overtaken {}", Vec::from_iter(texts).join("; ")))
            {
                break;
            }
            known.extend(named.iter().map(|(key, _)| key.clone()));
        }
        Ok(())
    }
}

/// By group and topic. A compacted topic's messages are superseded, and not missed.
fn count_missed(store: &Store) -> Result<BTreeMap<(String, String), u64>> {
    let mut missed = BTreeMap::new();
    if store.stats().min_offset.0 == 0 && !store.has_topic_retention()? {
        return Ok(missed);
    }
    // The positions are read last, so that one which is moving on does not seem to lie behind.
    let queues = store.queues()?;
    let starts = BTreeMap::from_iter(queues.iter().map(|it| ((&*it.topic, it.queue), it.min_offset.0)));
    for saved in store.positions()? {
        let count = starts
            .get(&(&*saved.topic, saved.queue))
            .map_or(0, |start| start.saturating_sub(saved.position.0));
        if count > 0 && saved.group != TAKE_OVER_GROUP && !store.settings_now(&saved.topic).compact {
            *missed.entry((saved.group, saved.topic)).or_default() += count;
        }
    }
    Ok(missed)
}
