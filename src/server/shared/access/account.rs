//! What one account may do.

use std::collections::HashMap;
use std::fmt;

use crate::Record;
use crate::format::origin;
use crate::rocketmq::topics::RETRY_PREFIX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    Publish = 1,
    Subscribe = 2,
}

/// A set of [`Right`]s. The default has none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Rights(pub u8);

impl Rights {
    pub fn include(self, right: Right) -> bool {
        self.0 & right as u8 != 0
    }
}

#[derive(PartialEq)]
pub struct Account {
    pub name: String,
    pub(super) secret: String,
    pub is_admin: bool,
    pub(super) default_topic: Rights,
    pub(super) default_group: Rights,
    pub(super) topics: HashMap<String, Rights>,
    pub(super) groups: HashMap<String, Rights>,
}

impl fmt::Debug for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Account").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Account {
    /// A group's retry topic goes with the group, and the right to consume in that covers writing to it.
    pub fn may_use_topic(&self, topic: &str, right: Right) -> bool {
        match topic.strip_prefix(RETRY_PREFIX) {
            Some(group) => self.may_use_group(group),
            None => self.has(self.topics.get(topic), self.default_topic, right),
        }
    }

    /// As in a broker, a permission that names the group's retry topic goes before the group's own.
    pub fn may_use_group(&self, group: &str) -> bool {
        let of_retry_topic = || self.topics.get(&[RETRY_PREFIX, group].concat());
        self.has(of_retry_topic().or(self.groups.get(group)), self.default_group, Right::Subscribe)
    }

    /// The first topic that keeps the account from seeing a record: its own, or one that it was copied from.
    pub fn denied_topic<'a>(&self, record: &'a Record) -> Option<&'a str> {
        let denied =
            origin::topics_of(record.view()).find(|topic| !self.may_use_topic(topic, Right::Subscribe));
        denied.or((origin::is_unknown(record.view()) && !self.is_admin).then_some(record.topic()))
    }

    /// An administrator has every right by default. What it lists by name binds it like any other account.
    fn has(&self, listed: Option<&Rights>, default: Rights, right: Right) -> bool {
        listed.map_or(self.is_admin || default.include(right), |listed| listed.include(right))
    }
}
