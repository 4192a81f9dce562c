//! The rows about topics: their deletions, their erasures and their settings.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::TopicSettings;
use crate::format::state::Change;
use crate::state::topics::Topics;

#[derive(Clone, Copy, Debug)]
pub struct Erasure {
    /// The topic's messages before this log offset are to be erased.
    pub before: u64,
    /// The log offset of the record that first said so.
    pub ordered_at: u64,
}

/// By topic. Each row has the log offset of its last state record with it.
type Rows<T> = BTreeMap<Box<str>, (u64, T)>;

#[derive(Debug)]
pub struct TopicTable {
    /// The log offset before which each is deleted.
    deletions: Rows<u64>,
    erasures: Rows<Erasure>,
    settings: Rows<TopicSettings>,
    /// Readers and appends learn of the rows from here, without the tables' lock.
    shared: Arc<Topics>,
}

impl TopicTable {
    pub fn new(shared: Arc<Topics>) -> Self {
        Self { deletions: Rows::new(), erasures: Rows::new(), settings: Rows::new(), shared }
    }

    /// Has those who learned of the rows of `old` learn of these.
    #[cfg(feature = "replication")]
    pub fn succeed(&mut self, old: &Self) {
        self.shared = Arc::clone(&old.shared);
        for (topic, &(_, before)) in &self.deletions {
            self.shared.delete_before(topic, before);
        }
        for topic in old.settings.keys().chain(self.settings.keys()) {
            self.shared.configure(topic, self.settings.get(topic).map(|row| row.1).unwrap_or_default());
        }
    }

    pub fn delete(&mut self, topic: &str, before: u64, at: u64) {
        self.deletions.insert(topic.into(), (at, before));
        self.shared.delete_before(topic, before);
    }

    pub fn erase(&mut self, topic: &str, erasure: Erasure, at: u64) {
        self.erasures.insert(topic.into(), (at, erasure));
    }

    pub fn configure(&mut self, topic: &str, settings: TopicSettings, at: u64) {
        if settings == TopicSettings::default() {
            self.settings.remove(topic);
        } else {
            self.settings.insert(topic.into(), (at, settings));
        }
        self.shared.configure(topic, settings);
    }

    pub fn erasures(&self) -> impl Iterator<Item = (&str, Erasure)> {
        self.erasures.iter().map(|(topic, &(_, erasure))| (&**topic, erasure))
    }

    /// In order of the topics' names.
    pub fn settings(&self) -> impl Iterator<Item = (&str, TopicSettings)> {
        self.settings.iter().map(|(topic, &(_, settings))| (&**topic, settings))
    }

    /// Forgets the settings whose last records lie before a log offset.
    pub fn forget_settings_before(&mut self, offset: u64) {
        self.settings.retain(|topic, &mut (at, _)| {
            if at < offset {
                self.shared.configure(topic, TopicSettings::default());
            }
            at >= offset
        });
    }

    /// For a log that now ends at `end`. What was deleted stays so.
    pub fn truncate(&mut self, end: u64) {
        for (topic, (_, before)) in &mut self.deletions {
            *before = end.min(*before);
            self.shared.delete_before(topic, *before);
        }
        for (_, erasure) in self.erasures.values_mut() {
            *erasure = Erasure { before: erasure.before.min(end), ordered_at: erasure.ordered_at.min(end) };
        }
    }

    /// Each row's state record, and the change that makes it again.
    pub fn rows(&self) -> impl Iterator<Item = (u64, Change<'_>)> {
        let deletions = self.deletions.iter();
        let deletions = deletions
            .map(|(topic, &(at, before))| (at, Change::TopicDeleted { topic, before: Some(before) }));
        let erasures = self.erasures.iter().map(|(topic, &(at, Erasure { before, ordered_at }))| {
            (at, Change::TopicErased { topic, before, ordered_at: Some(ordered_at) })
        });
        let settings = self
            .settings
            .iter()
            .map(|(topic, &(at, settings))| (at, Change::TopicSettings { topic, settings }));
        deletions.chain(erasures).chain(settings)
    }

    pub fn record_offsets(&mut self) -> impl Iterator<Item = &mut u64> {
        let deletions = self.deletions.values_mut().map(|row| &mut row.0);
        let erasures = self.erasures.values_mut().map(|row| &mut row.0);
        deletions.chain(erasures).chain(self.settings.values_mut().map(|row| &mut row.0))
    }
}
