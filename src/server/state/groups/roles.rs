//! The groups that one connection is in, and the limits on them.

use std::collections::{HashMap, HashSet};

use super::names::{check_consumer_group, check_producer_group};
use super::subscription::Subscription;
use crate::server::state::error::{StateError, StateResult};

/// These two bound the memory that one connection's heartbeats can take.
const MAX_GROUPS: usize = 1024;
const MAX_SUBSCRIPTION_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Roles {
    pub producer_groups: HashSet<String>,
    pub consumer_groups: HashMap<String, Vec<Subscription>>,
}

impl Roles {
    /// Checks that the connection may also produce for this group.
    pub(super) fn check_producer(&self, group: &str) -> StateResult<()> {
        if self.producer_groups.contains(group) {
            return Ok(());
        }
        check_producer_group(group)?;
        check_group_count(self.group_count() + 1)
    }

    /// Checks that all of `added` can be taken in. Its subscriptions replace those of the same group.
    pub(super) fn check_addition(&self, added: &Self) -> StateResult<()> {
        let mut new_groups = 0;
        for group in added.producer_groups.difference(&self.producer_groups) {
            check_producer_group(group)?;
            new_groups += 1;
        }
        for group in added.consumer_groups.keys().filter(|group| !self.consumer_groups.contains_key(*group)) {
            check_consumer_group(group)?;
            new_groups += 1;
        }
        check_group_count(self.group_count() + new_groups)?;

        let kept =
            self.consumer_groups.iter().filter(|(group, _)| !added.consumer_groups.contains_key(*group));
        let subscriptions = kept.chain(&added.consumer_groups).flat_map(|(_, subscriptions)| subscriptions);
        if subscriptions.map(Subscription::size).sum::<usize>() > MAX_SUBSCRIPTION_BYTES {
            return Err(StateError::Other(format!(
                "a connection's subscriptions may take {MAX_SUBSCRIPTION_BYTES} bytes"
            )));
        }
        Ok(())
    }

    fn group_count(&self) -> usize {
        self.producer_groups.len() + self.consumer_groups.len()
    }
}

/// Checks that one connection may be in this many groups.
pub fn check_group_count(count: usize) -> StateResult<()> {
    if count > MAX_GROUPS {
        return Err(StateError::Other(format!("a connection may be in {MAX_GROUPS} groups")));
    }
    Ok(())
}
