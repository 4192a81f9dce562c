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

    pub fn get_or_insert_with(&mut self, topic: &str, queue: u32, new: impl FnOnce() -> T) -> &mut T {
        if !self.topics.contains_key(topic) {
            self.topics.insert(topic.into(), HashMap::default());
        }
        let queues = self.topics.get_mut(topic).expect("it has just been added");
        queues.entry(queue).or_insert_with(|| {
            self.len += 1;
            new()
        })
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
