//! A map keyed by topic and queue id, whose lookups allocate nothing.

use foldhash::HashMap;

#[derive(Debug)]
pub struct QueueMap<T>(HashMap<Box<str>, HashMap<u32, T>>);

impl<T> Default for QueueMap<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T> QueueMap<T> {
    pub fn get(&self, topic: &str, queue: u32) -> Option<&T> {
        self.0.get(topic)?.get(&queue)
    }

    pub fn get_mut(&mut self, topic: &str, queue: u32) -> Option<&mut T> {
        self.0.get_mut(topic)?.get_mut(&queue)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.values().flat_map(HashMap::values)
    }

    pub fn insert(&mut self, topic: &str, queue: u32, value: T) {
        self.0.entry(topic.into()).or_default().insert(queue, value);
    }
}
