//! Which connection produces and consumes for which group. A membership lasts as long as its connection.
//!
//! `roles` has the groups of each connection, and `members` has the connections of each consumer group.
//!
//! Invariant: a connection is a member of a consumer group exactly if that group is among its roles.

mod members;
mod names;
mod roles;
mod subscription;

use std::cell::{Ref, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

pub use members::Members;
pub use names::{GroupQueue, check_client_id, check_consumer_group};
pub use roles::{Roles, check_group_count};
pub use subscription::{Subscription, parse_filter};

use super::error::StateResult;
use crate::server::net::ConnectionId;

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
    pub fn join(&self, connection: ConnectionId, client: &str, added: Roles) -> StateResult<()> {
        let mut all = self.roles.borrow_mut();
        let roles = all.entry(connection).or_default();
        roles.check_addition(&added)?;
        let client = Rc::from(client);
        for group in added.consumer_groups.keys() {
            self.members.join(group, connection, &client);
        }
        roles.producer_groups.extend(added.producer_groups);
        roles.consumer_groups.extend(added.consumer_groups);
        Ok(())
    }

    /// Checks that the connection may also produce for this group.
    pub fn check_producer(&self, connection: ConnectionId, group: &str) -> StateResult<()> {
        self.roles.borrow_mut().entry(connection).or_default().check_producer(group)
    }

    /// Call [`check_producer`](Self::check_producer) first.
    pub fn add_producer(&self, connection: ConnectionId, group: String) {
        self.roles.borrow_mut().entry(connection).or_default().producer_groups.insert(group);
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

    /// What the connection's last heartbeat said about this group and topic.
    pub fn subscription(
        &self,
        connection: ConnectionId,
        group: &str,
        topic: &str,
    ) -> Option<Ref<'_, Subscription>> {
        let found = Ref::filter_map(self.roles.borrow(), |all| {
            let subscriptions = all.get(&connection)?.consumer_groups.get(group)?;
            subscriptions.iter().find(|subscription| subscription.topic == topic)
        });
        found.ok()
    }
}
