//! Notifies consumers that their group has changed, so that they rebalance its queues.
//!
//! Notifications go out in rounds. A member gets one for each group in a round, however many changes it covers.
//! One that misses a notification rebalances within 20 s in any case.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::net::{ConnectionId, Pacer, Peers};
use super::shared::Shared;
use crate::rocketmq::remoting::codes::request::CONSUMERS_CHANGED;
use crate::rocketmq::remoting::frame::Frame;

/// The pause after a round. All changes in this time go into the next round together.
const BETWEEN_ROUNDS: Duration = Duration::from_millis(50);
/// In the pacer's units.
const NOTIFICATION_COST: usize = 2;

#[derive(Debug)]
pub struct Notifier {
    pub shared: Rc<Shared>,
    pub peers: Rc<Peers>,
    pub pacer: Rc<Pacer>,
}

impl Notifier {
    pub async fn run(self, stopping: CancellationToken) {
        let rounds = async {
            loop {
                let changed = self.shared.groups.members().take_changed().await;
                self.notify_members(&changed).await;
                tokio::time::sleep(BETWEEN_ROUNDS).await;
            }
        };
        stopping.run_until_cancelled(rounds).await;
    }

    async fn notify_members(&self, changed: &HashSet<String>) {
        let members = self.shared.groups.members();
        // Sorted by connection, so that each gets its notifications in one write.
        let mut due: BTreeMap<ConnectionId, Vec<&str>> = BTreeMap::new();
        for group in changed {
            self.pacer.admit(1 + members.count(group) / 8).await;
            for connection in members.connections(group) {
                due.entry(connection).or_default().push(group);
            }
        }
        for (connection, groups) in due {
            self.pacer.admit(groups.len() * NOTIFICATION_COST).await;
            let Some(peer) = self.peers.get(connection) else { continue };
            for group in groups {
                peer.try_send(Frame::new(CONSUMERS_CHANGED).with("consumerGroup", group).one_way());
            }
        }
    }
}
