//! A map keyed by topic and queue id, whose lookups allocate nothing.

use foldhash::HashMap;

#[derive(Debug)]
pub struct QueueMap<T> {
    topics: HashMap<Box<str>, HashMap<u32, T>>,
    len: usize,
}

impl<T> Default for QueueMap<T> {
    fn default() -> Self {
        Self { topics: HashMap::default(), len: 0 }
    }
}

impl<T> QueueMap<T> {
    pub fn get(&self, topic: &str, queue: u32) -> Option<&T> {
        self.topics.get(topic)?.get(&queue)
    }

    pub fn get_mut(&mut self, topic: &str, queue: u32) -> Option<&mut T> {
        self.topics.get_mut(topic)?.get_mut(&queue)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.topics.values().flat_map(HashMap::values)
    }

    pub fn insert(&mut self, topic: &str, queue: u32, value: T) {
        let replaced = self.topics.entry(topic.into()).or_default().insert(queue, value);
        self.len += usize::from(replaced.is_none());
    }

    pub fn len(&self) -> usize {
        self.len
    }
}
