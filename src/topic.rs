//! What a user can set for one topic.

use std::time::Duration;

use crate::{Compression, Error, ErrorKind, Result};

/// No age is longer than this, which is about 300,000 years.
const MAX_AGE: Duration = Duration::from_millis(1 << 53);

/// How long a topic's messages stay, and how they are stored. For [`Store::set_topic`](crate::Store::set_topic).
///
/// By default a topic follows the store's retention. One that has an age or is compacted follows only that, and the
/// bounds on the store's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct TopicSettings {
    /// Messages leave every read at this age.
    pub retention_age: Option<Duration>,
    /// Whether only the latest message of each key need stay.
    pub compact: bool,
    /// In a compacted topic, a message with an empty body deletes its key at this age. Default: 24 hours.
    pub tombstone_age: Duration,
    /// How bodies that arrive unpacked are packed.
    pub compress: Compression,
}

impl Default for TopicSettings {
    fn default() -> Self {
        let tombstone_age = Duration::from_secs(24 * 3600);
        Self { retention_age: None, compact: false, tombstone_age, compress: Compression::None }
    }
}

impl TopicSettings {
    /// Sets the age at which messages expire. `None` leaves that to the store.
    pub fn retention_age(self, age: impl Into<Option<Duration>>) -> Self {
        Self { retention_age: age.into(), ..self }
    }

    /// Sets whether the topic is compacted.
    pub fn compact(self, compact: bool) -> Self {
        Self { compact, ..self }
    }

    /// Sets how long an empty body stays, so that readers learn that its key is deleted.
    pub fn tombstone_age(self, tombstone_age: Duration) -> Self {
        Self { tombstone_age, ..self }
    }

    /// Sets how bodies are packed from now on.
    pub fn compress(self, compress: Compression) -> Self {
        Self { compress, ..self }
    }

    /// Whether the store's age and its retention by consumption leave the topic alone.
    pub(crate) fn has_own_retention(&self) -> bool {
        self.retention_age.is_some() || self.compact
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let ages = [("retention age", self.retention_age), ("tombstone age", Some(self.tombstone_age))];
        for (what, age) in ages.into_iter().filter_map(|(what, age)| Some((what, age?))) {
            if !(Duration::from_millis(1)..=MAX_AGE).contains(&age) {
                return Err(Error::invalid(format!(
                    "a topic's {what} must be from 1 ms to 2^53 ms, not {age:?}"
                )));
            }
        }
        if !self.compact && self.tombstone_age != Self::default().tombstone_age {
            return Err(Error::invalid("only a compacted topic has a tombstone age"));
        }
        if self.compress == Compression::Zstd && !cfg!(feature = "zstd") {
            return Err(Error::new(ErrorKind::Unsupported, "this build of uringlog lacks the feature zstd"));
        }
        Ok(())
    }
}
