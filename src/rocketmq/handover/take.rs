//! Taking over a broker's directory. It changes none of the broker's files in `config/`.
//!
//! Each step can be repeated, and `uringlog.broker.json` is written last. So after a crash the move is made again.

use std::collections::{BTreeMap, HashMap};

use super::Terms;
use super::broker_files::{self, Tables};
use super::last_seen::LastSeen;
use super::levels::Levels;
use super::report::Moved;
use super::{pending, popped, unsupported, work};
use crate::format::names;
use crate::rocketmq::topics::{self, MAX_QUEUES, is_system};
use crate::{Position, QueueInfo, QueueOffset, Result, Store};

/// `None` if no broker has left anything in the directory.
pub fn take_over(store: &Store, terms: &Terms<'_>) -> Result<Option<Moved>> {
    let disk = store.disk();
    store.flush()?;
    let queues = store.queues()?;
    let system_messages = count_system_messages(&queues);
    if system_messages == 0 && !disk.is_dir(&disk.path(broker_files::DIR)) {
        return Ok(None);
    }
    let tables = Tables::read(disk)?;
    let mut seen = LastSeen::read(disk)?;
    let mut moved = Moved::default();
    if seen.is_saved() && tables == seen.tables && system_messages == seen.system_messages {
        moved.left_behind = seen.left_behind;
        return Ok(Some(moved));
    }

    moved.left_behind = unsupported::find(store, &tables)?;
    take_positions(store, &tables, &seen, &queues, &mut moved)?;
    take_settings(store, &tables, &seen, &mut moved)?;
    let (pending, pop_notes) = pending::find(store, &tables, &queues)?;
    let (popped, unreadable) = popped::take(store, &tables, &seen, &queues, &pop_notes)?;
    moved.popped = popped;
    if unreadable > 0 {
        moved.left_behind.push(format!("{unreadable} records of popped messages that cannot be read"));
    }
    work::withdraw_finished(store, &pending, seen.handed_back_before)?;
    let mut levels = Levels::new(store, terms.delay_levels, seen.handed_back_before..seen.handed_back_until);
    work::take(store, &pending, &queues, &mut levels, &mut moved)?;
    store.flush()?;
    seen.tables = tables;
    seen.system_messages = system_messages;
    seen.left_behind.clone_from(&moved.left_behind);
    seen.write(disk)?;
    Ok(Some(moved))
}

/// It grows whenever a broker gets work.
fn count_system_messages(queues: &[QueueInfo]) -> u64 {
    queues.iter().filter(|queue| is_system(&queue.topic)).map(|queue| queue.max_offset.0).sum()
}

fn take_positions(
    store: &Store,
    now: &Tables,
    seen: &LastSeen,
    queues: &[QueueInfo],
    moved: &mut Moved,
) -> Result<()> {
    let ends: HashMap<(&str, u32), QueueOffset> =
        queues.iter().map(|queue| ((queue.topic.as_str(), queue.queue), queue.max_offset)).collect();
    let mut positions = Vec::new();
    for (key, offsets) in &now.positions {
        let Some((topic, group)) = key.split_once('@').filter(|(topic, _)| !is_system(topic)) else {
            continue;
        };
        for (&queue, &offset) in offsets {
            if seen.tables.position(topic, group, queue) == Some(offset) {
                continue;
            }
            if let Err(error) = names::check_position(group, topic, queue) {
                moved.left_behind.push(format!("the position {key:.512} in queue {queue}, since {error}"));
                continue;
            }
            // A broker keeps positions in topics that it has deleted, and beyond the end after a crash.
            let end = ends.get(&(topic, queue)).copied().unwrap_or_default();
            let position = end.min(QueueOffset(offset));
            // The store may have been served here before its first take-over, and the group may have got further.
            if seen.is_saved() || store.position(group, topic, queue)? <= Some(position) {
                positions.push(Position::new(group, topic, queue, position));
            }
        }
    }
    moved.positions = positions.len() as u64;
    store.save_positions(&positions)
}

fn take_settings(store: &Store, now: &Tables, seen: &LastSeen, moved: &mut Moved) -> Result<()> {
    let before = &seen.tables;
    let mut settings = topics::storage::read(store)?.settings;
    // If the store was served here after the broker's last turn, clients have got used to our counts of queues.
    let keeps_ours = !seen.is_saved() && !store.recovery().is_some_and(|recovery| recovery.rebuilt);
    for (name, topic) in changed(&now.topics, &before.topics).filter(|(name, _)| !is_system(name)) {
        if keeps_ours && settings.topics.contains_key(name) {
            continue;
        }
        let mut topic = topic.clone();
        topic.read_queues = topic.read_queues.min(MAX_QUEUES);
        topic.write_queues = topic.write_queues.min(MAX_QUEUES);
        settings.topics.insert(name.clone(), topic);
        moved.topics += 1;
    }
    for (name, group) in changed(&now.groups, &before.groups) {
        settings.groups.insert(name.clone(), group.clone());
        moved.groups += 1;
    }
    // A broker that lists no group at all has lost its file, which lifts nothing.
    let lifted = before.forbidden.iter().filter(|_| !now.groups.is_empty());
    for (group, topics) in lifted.chain(&now.forbidden) {
        for topic in topics.keys() {
            let bits = |tables: &Tables| tables.forbidden.get(group)?.get(topic).copied();
            if bits(now) != bits(before) {
                settings.set_forbidden_bits(group, topic, bits(now).unwrap_or(0));
            }
        }
    }
    // The broker may have deleted these, or it may have lost its file. So they stay, with their messages.
    for name in before.topics.keys().filter(|name| !now.topics.contains_key(*name) && !is_system(name)) {
        if settings.topics.contains_key(name) {
            tracing::warn!("the broker no longer lists topic {name}; it is kept until you delete it");
        }
    }
    topics::storage::write(store, settings)
}

fn changed<'a, T: PartialEq>(
    now: &'a BTreeMap<String, T>,
    before: &'a BTreeMap<String, T>,
) -> impl Iterator<Item = (&'a String, &'a T)> {
    now.iter().filter(|(name, value)| before.get(*name) != Some(value))
}
