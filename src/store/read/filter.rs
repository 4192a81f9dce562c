//! Choosing messages by tag.

use std::str::FromStr;

use crate::format::entry::{Entry, tag_code};
use crate::{Error, Record};

/// The tags that a [`Reader`](crate::Reader) delivers. The default lets everything through.
///
/// It parses from RocketMQ's expression: `*` for everything, or tags joined by `||`, as in `paid || shipped`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter(Vec<(i64, String)>);

impl Filter {
    /// Whether the entry's record can match, judging by the hash in the entry.
    pub(super) fn may_match(&self, entry: Entry, topic: &str) -> bool {
        // A code of zero may be damage, so then the record's own tag decides.
        self.0.is_empty()
            || entry.code == 0
            || !entry.code_is_hash(topic)
            || self.0.iter().any(|(code, _)| *code == { entry.code })
    }

    /// Whether the record's own tag is wanted. Different tags can have the same hash, so this decides.
    #[inline]
    pub(crate) fn matches(&self, record: &Record) -> bool {
        self.0.is_empty() || self.lists(record.tag())
    }

    fn lists(&self, tag: Option<&str>) -> bool {
        self.0.iter().any(|(_, wanted)| Some(&**wanted) == tag)
    }
}

impl FromStr for Filter {
    type Err = Error;

    fn from_str(expression: &str) -> Result<Self, Error> {
        if matches!(expression.trim(), "" | "*") {
            return Ok(Self::default());
        }
        let tags = expression.split("||").map(str::trim).filter(|tag| !tag.is_empty());
        let tags: Vec<_> = tags.map(|tag| (tag_code(tag), tag.to_owned())).collect();
        if tags.is_empty() {
            return Err(Error::invalid(format!("the tag expression {expression:?} names no tag")));
        }
        Ok(Self(tags))
    }
}
