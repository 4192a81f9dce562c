//! The settings of one topic.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub type TopicMap = BTreeMap<String, Topic>;

/// The bits of [`Topic::perm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// New topics may take this one's route.
    Inherit = 1,
    Write = 2,
    Read = 4,
}

/// The names of these fields are a part of the topics file's format.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Topic {
    pub read_queues: u32,
    pub write_queues: u32,
    pub perm: u32,
}
