//! Tells consumers that their group has changed, so that they rebalance its queues.
//!
//! Notifications go out in rounds. A member gets one for each group in a round, however many changes it covers.
//! One that misses a notification rebalances within 20 s in any case.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use super::codes::request::CONSUMERS_CHANGED;
use super::frame::Frame;
use super::members::ConnectionId;
use super::node::Node;

/// The changes that come in this time after a round share the next one.
const BETWEEN_ROUNDS: Duration = Duration::from_millis(50);
/// In the pacer's units.
const NOTIFICATION_COST: usize = 2;

pub async fn keep_notifying(node: Rc<Node>) {
    let rounds = async {
        loop {
            let changed = node.members.take_changed().await;
            notify_members(&node, &changed).await;
            tokio::time::sleep(BETWEEN_ROUNDS).await;
        }
    };
    node.stopping.run_until_cancelled(rounds).await;
}

async fn notify_members(node: &Node, changed: &HashSet<String>) {
    // Sorted by connection, so that each gets its notifications in one write.
    let mut due: BTreeMap<ConnectionId, Vec<&str>> = BTreeMap::new();
    for group in changed {
        node.group_pacer.admit(1 + node.members.count(group) / 8).await;
        for connection in node.members.connections(group) {
            due.entry(connection).or_default().push(group);
        }
    }
    for (connection, groups) in due {
        node.group_pacer.admit(groups.len() * NOTIFICATION_COST).await;
        let Some(peer) = node.peers.borrow().get(&connection).cloned() else { continue };
        for group in groups {
            peer.tell(Frame::new(CONSUMERS_CHANGED).with("consumerGroup", group));
        }
    }
}
