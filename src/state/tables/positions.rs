//! The positions that have been saved through the log.

use std::collections::BTreeMap;

type ByName<T> = BTreeMap<Box<str>, T>;

#[derive(Clone, Copy, Debug)]
pub struct Saved {
    pub position: u64,
    /// The log offset of the state record that saved it.
    pub saved_at: u64,
    /// The log offset of the last state record that has this row.
    pub at: u64,
}

/// By group, topic and queue.
#[derive(Debug, Default)]
pub struct PositionTable(ByName<ByName<BTreeMap<u32, Saved>>>);

impl PositionTable {
    pub fn get(&self, group: &str, topic: &str, queue: u32) -> Option<Saved> {
        self.0.get(group)?.get(topic)?.get(&queue).copied()
    }

    pub fn set(&mut self, group: &str, topic: &str, queue: u32, saved: Saved) {
        match self.0.get_mut(group).and_then(|topics| topics.get_mut(topic)) {
            Some(queues) => queues.insert(queue, saved),
            None => {
                self.0.entry(group.into()).or_default().entry(topic.into()).or_default().insert(queue, saved)
            }
        };
    }

    pub fn remove_group(&mut self, group: &str) {
        self.0.remove(group);
    }

    /// Removes a topic's positions that were saved before a log offset.
    pub fn remove_topic(&mut self, topic: &str, before: u64) {
        self.0.retain(|_, topics| {
            if let Some(queues) = topics.get_mut(topic) {
                queues.retain(|_, saved| saved.saved_at >= before);
                if queues.is_empty() {
                    topics.remove(topic);
                }
            }
            !topics.is_empty()
        });
    }

    pub fn retain(&mut self, mut is_kept: impl FnMut(&Saved) -> bool) {
        self.0.retain(|_, topics| {
            topics.retain(|_, queues| {
                queues.retain(|_, saved| is_kept(saved));
                !queues.is_empty()
            });
            !topics.is_empty()
        });
    }

    pub fn of_group(&self, group: &str) -> impl Iterator<Item = &Saved> {
        self.0.get(group).into_iter().flat_map(BTreeMap::values).flat_map(BTreeMap::values)
    }

    pub fn of_topic(&self, group: &str, topic: &str) -> impl Iterator<Item = (&u32, &Saved)> {
        self.0.get(group).and_then(|topics| topics.get(topic)).into_iter().flatten()
    }

    /// Each position with its group, topic and queue, in the order of those.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str, u32, Saved)> {
        self.0.iter().flat_map(|(group, topics)| {
            topics.iter().flat_map(move |(topic, queues)| {
                queues.iter().map(move |(&queue, &saved)| (&**group, &**topic, queue, saved))
            })
        })
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Saved> {
        self.0.values_mut().flat_map(BTreeMap::values_mut).flat_map(BTreeMap::values_mut)
    }
}
