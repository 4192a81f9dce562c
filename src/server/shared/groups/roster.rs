//! The groups' members as rows in the log, so that a cluster's next leader knows them before their next heartbeat.
//!
//! Without that, the first member to be heard would take all of its group's queues from the others.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::members::Members;
use crate::server::shared::rows::{self, Rows};

/// A client asks for the route every 30 s, and sends its heartbeat just after that.
const GRACE: Duration = Duration::from_secs(40);
const ROW: &str = "member/";

#[derive(Debug)]
pub struct Roster {
    /// Each is a group and a client's id.
    saved: RefCell<BTreeSet<(String, String)>>,
    saved_version: Cell<u64>,
    loaded_at: Instant,
}

impl Roster {
    /// Has `members` expect those that the last leader had.
    pub fn load(rows: &BTreeMap<String, Vec<u8>>, members: &Members) -> Self {
        let names = rows::under(rows, ROW).filter_map(|(name, _)| name.split_once('/'));
        let saved: BTreeSet<(String, String)> =
            names.map(|(group, client)| (group.into(), client.into())).collect();
        for (group, client) in &saved {
            members.expect(group, client);
        }
        Self {
            saved: RefCell::new(saved),
            saved_version: Cell::new(members.version()),
            loaded_at: Instant::now(),
        }
    }

    /// Sets the rows that have changed.
    pub fn update(&self, members: &Members, rows: &Rows) {
        if self.loaded_at.elapsed() > GRACE {
            members.stop_expecting_all();
        }
        if self.saved_version.replace(members.version()) == members.version() {
            return;
        }
        let now = members.all();
        for member @ (group, client) in self.saved.borrow().symmetric_difference(&now) {
            rows.set(format!("{ROW}{group}/{client}"), now.contains(member).then_some("+"));
        }
        self.saved.replace(now);
    }
}
