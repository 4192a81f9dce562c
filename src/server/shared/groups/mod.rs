//! Which connection produces and consumes for which group. A membership lasts as long as its connection.
//!
//! `roles` has the groups of each connection, and `members` has the connections of each consumer group.
//!
//! Invariant: a connection is a member of a consumer group exactly if that group is among its roles.

mod members;
mod names;
mod roles;
mod roster;
mod subscription;

use std::cell::{Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

pub use members::Members;
pub use names::{GroupQueue, check_client_id, check_consumer_group};
pub use roles::{Client, Consumer, Roles, check_group_count};
pub use roster::Roster;
pub use subscription::{Subscription, parse_filter};

use super::access::{Right, Signer};
use super::error::{ServeError, ServeResult};
use crate::server::net::{ConnectionId, Peer};

#[derive(Debug, Default)]
pub struct Groups {
    roles: RefCell<HashMap<ConnectionId, Roles>>,
    members: Members,
}

impl Groups {
    pub fn members(&self) -> &Members {
        &self.members
    }

    /// Adds the connection to all the groups in `added`, or after an error to none.
    pub fn join(&self, peer: &Peer, client: &str, added: Roles) -> ServeResult<()> {
        let connection = peer.id;
        let mut all = self.roles.borrow_mut();
        let roles = all.entry(connection).or_default();
        if !peer.try_keep_memberships(roles.check_addition(&added)?) {
            return Err(ServeError::Other(
                "--memory-limit leaves no room for more groups and subscriptions".into(),
            ));
        }
        let client = Rc::from(client);
        for group in added.consumer_groups.keys() {
            self.members.join(group, connection, &client);
        }
        roles.producer_groups.extend(added.producer_groups);
        roles.consumer_groups.extend(added.consumer_groups);
        roles.signers.extend(added.signers);
        roles.client = added.client;
        Ok(())
    }

    /// Checks that the connection may also produce for this group.
    pub fn check_producer(&self, connection: ConnectionId, group: &str) -> ServeResult<()> {
        self.roles.borrow_mut().entry(connection).or_default().check_producer(group)
    }

    /// Call [`check_producer`](Self::check_producer) first.
    pub fn add_producer(&self, connection: ConnectionId, group: String, signer: Option<Signer>) {
        let mut all = self.roles.borrow_mut();
        let roles = all.entry(connection).or_default();
        roles.producer_groups.insert(group);
        roles.signers.extend(signer.map(|signer| (signer.name().to_owned(), signer)));
    }

    pub fn remove_producer(&self, connection: ConnectionId, group: &str) {
        if let Some(roles) = self.roles.borrow_mut().get_mut(&connection) {
            roles.producer_groups.remove(group);
        }
    }

    pub fn remove_consumer(&self, connection: ConnectionId, group: &str) {
        let mut all = self.roles.borrow_mut();
        let removed = all.get_mut(&connection).and_then(|roles| roles.consumer_groups.remove(group));
        let was_member = self.members.leave(group, connection);
        debug_assert_eq!(was_member, removed.is_some(), "roles and members agree");
    }

    /// Takes out the members whose accounts may no longer use their groups. They would keep queues from the others.
    pub fn expel_denied(&self) {
        for (&connection, roles) in self.roles.borrow_mut().iter_mut() {
            roles.consumer_groups.retain(|group, Consumer { signer, .. }| {
                let may_stay =
                    signer.as_ref().is_none_or(|it| it.may(|account| account.may_use_group(group)));
                if !may_stay {
                    self.members.leave(group, connection);
                }
                may_stay
            });
        }
    }

    /// Forgets a connection.
    pub fn leave_all(&self, connection: ConnectionId) {
        let Some(roles) = self.roles.borrow_mut().remove(&connection) else { return };
        for group in roles.consumer_groups.keys() {
            let was_member = self.members.leave(group, connection);
            debug_assert!(was_member, "roles and members agree");
        }
    }

    pub fn consumer_group_count(&self, connection: ConnectionId) -> usize {
        self.roles.borrow().get(&connection).map_or(0, |roles| roles.consumer_groups.len())
    }

    /// The connections that produce for a group. It looks at every connection.
    pub fn producers(&self, group: &str) -> Vec<ConnectionId> {
        let all = self.roles.borrow();
        let producers = all.iter().filter(|(_, roles)| roles.producer_groups.contains(group));
        producers.map(|(&connection, _)| connection).collect()
    }

    /// Whether one of the connection's accounts may send to a topic. It has none only if the server has none.
    pub fn may_publish(&self, connection: ConnectionId, topic: &str) -> bool {
        self.roles.borrow().get(&connection).is_some_and(|Roles { signers, .. }| {
            let may_publish =
                |signer: &Signer| signer.may(|account| account.may_use_topic(topic, Right::Publish));
            signers.is_empty() || signers.values().any(may_publish)
        })
    }

    pub fn client(&self, connection: ConnectionId) -> Option<Client> {
        self.roles.borrow().get(&connection)?.client.clone()
    }

    /// What the connection's last heartbeat said about this group.
    pub fn consumer(&self, connection: ConnectionId, group: &str) -> Option<Ref<'_, Consumer>> {
        Ref::filter_map(self.roles.borrow(), |all| all.get(&connection)?.consumer_groups.get(group)).ok()
    }

    /// What the connection's last heartbeat said about this group and topic.
    pub fn subscription(
        &self,
        connection: ConnectionId,
        group: &str,
        topic: &str,
    ) -> Option<Ref<'_, Subscription>> {
        let consumer = self.consumer(connection, group)?;
        Ref::filter_map(consumer, |consumer| consumer.subscriptions.iter().find(|found| found.topic == topic))
            .ok()
    }

    /// The groups that have a member which `is_wanted` picks. It looks at every connection.
    pub fn consumer_groups(&self, is_wanted: impl Fn(&Consumer) -> bool) -> BTreeSet<String> {
        let all = self.roles.borrow();
        let consumers = all.values().flat_map(|roles| &roles.consumer_groups);
        let groups: BTreeSet<&String> =
            consumers.filter(|(_, it)| is_wanted(it)).map(|(group, _)| group).collect();
        groups.into_iter().cloned().collect()
    }

    /// Each group with each of its [topics](Self::topics_of).
    pub fn readers(&self) -> BTreeSet<(String, String)> {
        let all = self.roles.borrow();
        let consumers =
            all.values().flat_map(|roles| &roles.consumer_groups).filter(|(_, it)| !it.broadcasts);
        let pairs: BTreeSet<(&String, &String)> = consumers
            .flat_map(|(group, it)| {
                it.subscriptions.iter().map(move |subscription| (group, &subscription.topic))
            })
            .collect();
        pairs.into_iter().map(|(group, topic)| (group.clone(), topic.clone())).collect()
    }

    /// Each producer group with its connections.
    pub fn all_producers(&self) -> BTreeMap<String, Vec<ConnectionId>> {
        let mut groups: BTreeMap<String, Vec<ConnectionId>> = BTreeMap::new();
        for (&connection, roles) in self.roles.borrow().iter() {
            for group in &roles.producer_groups {
                groups.entry(group.clone()).or_default().push(connection);
            }
        }
        groups
    }

    /// The topics that a group's members subscribe to, unless they broadcast and so keep their positions themselves.
    pub fn topics_of(&self, group: &str) -> BTreeSet<String> {
        let mut topics = BTreeSet::new();
        for member in self.members.connections(group) {
            if let Some(consumer) = self.consumer(member, group).filter(|consumer| !consumer.broadcasts) {
                topics.extend(consumer.subscriptions.iter().map(|subscription| subscription.topic.clone()));
            }
        }
        topics
    }
}
