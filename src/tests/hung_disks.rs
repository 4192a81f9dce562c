//! A group whose nodes answer each other while their disks hang.

use std::time::Duration;

use tempfile::tempdir;

use super::support::*;
use crate::replication::{Config, Node};
use crate::{ErrorKind, Message};

#[test]
fn appends_fail_while_the_followers_disks_hang_and_resume_afterwards() {
    let dir = tempdir().unwrap();
    let network = format!("127.{}.{}", fastrand::u8(1..), fastrand::u8(..));
    let peers = [1, 2, 3].map(|id| (id, format!("{network}.{id}:10920")));
    let nodes = [1, 2, 3].map(|id| {
        let (options, gate) = gated(small(), is_log_sync);
        let config = Config::new(id, peers.clone()).election_timeout(Duration::from_millis(200));
        (Node::start(dir.path().join(id.to_string()), options, config).unwrap(), gate)
    });
    let leader = || {
        let mut found = None;
        eventually("a node acknowledges an append", || {
            found = nodes.iter().position(|(node, _)| {
                let ticket = node.store().append(Message::new("t", "a"));
                ticket.and_then(|ticket| ticket.wait()).is_ok()
            });
            found.is_some()
        });
        found.unwrap()
    };
    let leading = leader();
    let store = nodes[leading].0.store();

    for (at, (_, gate)) in nodes.iter().enumerate() {
        gate.shut(at != leading);
    }
    let ticket = store.append(Message::new("t", "doubtful")).unwrap();
    eventually("the ticket ends", || ticket.is_ready());
    assert_eq!(ticket.wait().unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    assert_eq!(store.append(Message::new("t", "refused")).unwrap_err().kind(), ErrorKind::NotLeader);
    assert!(bodies(store).iter().all(|body| body == b"a"));

    for (_, gate) in &nodes {
        gate.shut(false);
    }
    leader();
}
