//! The members of each consumer group, and the groups whose members have yet to be notified of a change.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use serde_json::json;
use tokio::sync::Notify;

use crate::server::net::ConnectionId;

#[derive(Debug, Default)]
pub struct Members {
    /// No group in here is empty.
    groups: RefCell<HashMap<String, Group>>,
    /// For each group, the clients that an earlier leader had, and that have not been heard yet. They count as members.
    expected: RefCell<HashMap<String, BTreeSet<String>>>,
    version: Cell<u64>,
    changed: RefCell<HashSet<String>>,
    has_changed: Notify,
}

#[derive(Debug, Default)]
struct Group {
    clients: BTreeMap<ConnectionId, Rc<str>>,
    /// The result of [`Members::client_list`], kept because every member asks for it after a change.
    client_list: Option<String>,
}

impl Members {
    /// Adds a member, or renames it. Joining again under the same name is no change.
    pub(super) fn join(&self, name: &str, connection: ConnectionId, client: &Rc<str>) {
        self.stop_expecting(name, client);
        let mut groups = self.groups.borrow_mut();
        let group = groups.entry(name.to_owned()).or_default();
        let previous = group.clients.insert(connection, Rc::clone(client));
        if previous.as_ref() != Some(client) {
            group.client_list = None;
            self.mark_changed(name);
        }
    }

    /// Returns whether the connection was a member.
    pub(super) fn leave(&self, name: &str, connection: ConnectionId) -> bool {
        let mut groups = self.groups.borrow_mut();
        let Some(group) = groups.get_mut(name) else { return false };
        if group.clients.remove(&connection).is_none() {
            return false;
        }
        if group.clients.is_empty() {
            groups.remove(name);
            self.version.update(|version| version + 1);
            self.changed.borrow_mut().remove(name);
        } else {
            group.client_list = None;
            self.mark_changed(name);
        }
        true
    }

    pub(super) fn expect(&self, name: &str, client: &str) {
        self.expected.borrow_mut().entry(name.to_owned()).or_default().insert(client.to_owned());
    }

    pub fn stop_expecting(&self, name: &str, client: &str) {
        if self.expected.borrow_mut().get_mut(name).is_some_and(|clients| clients.remove(client)) {
            self.renew_list(name);
        }
    }

    pub(super) fn stop_expecting_all(&self) {
        let expected = self.expected.take();
        expected
            .iter()
            .filter(|(_, clients)| !clients.is_empty())
            .for_each(|(name, _)| self.renew_list(name));
    }

    /// It grows with each change.
    pub(super) fn version(&self) -> u64 {
        self.version.get()
    }

    /// Each group and client, heard or expected.
    pub(super) fn all(&self) -> BTreeSet<(String, String)> {
        let mut all = BTreeSet::new();
        for (name, group) in self.groups.borrow().iter() {
            all.extend(group.clients.values().map(|client| (name.clone(), client.to_string())));
        }
        for (name, clients) in self.expected.borrow().iter() {
            all.extend(clients.iter().map(|client| (name.clone(), client.clone())));
        }
        all
    }

    pub fn count(&self, name: &str) -> usize {
        self.groups.borrow().get(name).map_or(0, |group| group.clients.len())
    }

    pub fn connections(&self, name: &str) -> Vec<ConnectionId> {
        self.groups.borrow().get(name).map_or_else(Vec::new, |group| group.clients.keys().copied().collect())
    }

    /// The group's client ids as a JSON array, sorted and without repeats. `None` if it has no member.
    pub fn client_list(&self, name: &str) -> Option<String> {
        let mut groups = self.groups.borrow_mut();
        let Group { clients, client_list } = groups.get_mut(name)?;
        debug_assert!(!clients.is_empty(), "a group goes with its last member");
        let list = client_list.get_or_insert_with(|| {
            let expected = self.expected.borrow();
            let mut sorted: BTreeSet<&str> = clients.values().map(Rc::as_ref).collect();
            sorted.extend(expected.get(name).into_iter().flatten().map(String::as_str));
            json!(sorted).to_string()
        });
        Some(list.clone())
    }

    /// Waits for a change, and returns every group that has changed since the last call.
    pub async fn take_changed(&self) -> HashSet<String> {
        while self.changed.borrow().is_empty() {
            self.has_changed.notified().await;
        }
        self.changed.take()
    }

    fn renew_list(&self, name: &str) {
        if let Some(group) = self.groups.borrow_mut().get_mut(name) {
            group.client_list = None;
        }
        self.mark_changed(name);
    }

    fn mark_changed(&self, name: &str) {
        self.version.update(|version| version + 1);
        let mut changed = self.changed.borrow_mut();
        if !changed.contains(name) {
            changed.insert(name.to_owned());
            self.has_changed.notify_one();
        }
    }
}
