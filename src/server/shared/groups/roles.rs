//! The groups that one connection is in, and the limits on them.

use std::collections::{HashMap, HashSet};

use super::names::{check_consumer_group, check_producer_group};
use super::subscription::Subscription;
use crate::rocketmq::remoting::frame::Language;
use crate::server::shared::access::Signer;
use crate::server::shared::error::{ServeError, ServeResult};

/// These two bound the memory that one connection's heartbeats can take.
const MAX_GROUPS: usize = 1024;
const MAX_SUBSCRIPTION_BYTES: usize = 1 << 20;
/// About what one membership takes, without its subscriptions.
const GROUP_BYTES: usize = 256;

#[derive(Debug, Default)]
pub struct Roles {
    pub producer_groups: HashSet<String>,
    pub consumer_groups: HashMap<String, Consumer>,
    /// What its last heartbeat said of the client.
    pub client: Option<Client>,
    /// The accounts that have signed its heartbeats and transactions, by name.
    pub signers: HashMap<String, Signer>,
}

#[derive(Clone, Debug)]
pub struct Client {
    pub id: String,
    pub language: Language,
    pub version: i32,
    /// When that heartbeat came, in Unix milliseconds.
    pub heard_ms: i64,
}

/// How a client consumes in one group.
#[derive(Debug)]
pub struct Consumer {
    pub subscriptions: Vec<Subscription>,
    /// Whether the client's library pulls by itself, and not the application.
    pub is_push: bool,
    /// Whether each member gets all messages.
    pub broadcasts: bool,
    /// RocketMQ's name for where it starts without a position.
    pub starts_from: &'static str,
    /// Who has signed the heartbeat.
    pub signer: Option<Signer>,
}

impl Consumer {
    pub fn subscribes_to(&self, topic: &str) -> bool {
        self.subscriptions.iter().any(|subscription| subscription.topic == topic)
    }
}

impl Roles {
    /// Checks that the connection may also produce for this group.
    pub(super) fn check_producer(&self, group: &str) -> ServeResult<()> {
        if self.producer_groups.contains(group) {
            return Ok(());
        }
        check_producer_group(group)?;
        check_group_count(self.group_count() + 1)
    }

    /// Checks that all of `added` can be taken in. Its subscriptions replace those of the same group.
    /// Returns the bytes of memory that the connection's groups would then take.
    pub(super) fn check_addition(&self, added: &Self) -> ServeResult<usize> {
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
        let subscriptions =
            kept.chain(&added.consumer_groups).flat_map(|(_, consumer)| &consumer.subscriptions);
        let subscription_bytes: usize = subscriptions.map(Subscription::size).sum();
        if subscription_bytes > MAX_SUBSCRIPTION_BYTES {
            return Err(ServeError::Other(format!(
                "a connection's subscriptions may take {MAX_SUBSCRIPTION_BYTES} bytes"
            )));
        }
        Ok(subscription_bytes + (self.group_count() + new_groups) * GROUP_BYTES)
    }

    fn group_count(&self) -> usize {
        self.producer_groups.len() + self.consumer_groups.len()
    }
}

/// Checks that one connection may be in this many groups.
pub fn check_group_count(count: usize) -> ServeResult<()> {
    if count > MAX_GROUPS {
        return Err(ServeError::Other(format!("a connection may be in {MAX_GROUPS} groups")));
    }
    Ok(())
}
