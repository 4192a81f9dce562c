//! How a node without a cluster gets one: it is admitted to the cluster of its peers, or else one of them founds it.
//!
//! An empty directory may be new or wiped. So a cluster is founded only once every peer has said that it has none.

use std::collections::BTreeMap;
use std::time::Instant;

use futures::future::join_all;
use openraft::BasicNode;
use tokio::time::sleep;

use super::cluster::{Cluster, Local};
use super::link::wire::{Answer, Change, Identity, Report};
use super::reports;
use crate::clock::TimeSource;
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// Returns once the node has a cluster. It fails if it can never get one with these settings.
pub async fn join(cluster: &Cluster) -> Result<()> {
    let local = &*cluster.local;
    let started = Instant::now();
    while local.cluster_id().is_none() {
        match attempt(local, started).await {
            Ok(()) => break,
            Err(error) if !matches!(error.kind(), ErrorKind::NotLeader | ErrorKind::Io) => return Err(error),
            Err(error) => {
                let problem = format!("this node is waiting to join its cluster: {error}");
                if started.elapsed() > local.config.election_timeout * 4 {
                    local.warn(&problem);
                }
                *lock(&local.joining_problem) = problem;
            }
        }
        sleep(local.config.election_timeout / 5).await;
    }
    // The founder starts as the only member, so that its first entry is the same on all nodes.
    if local.log.saved(|saved| saved.is_founding) && local.log.last().0.is_none() {
        let members = BTreeMap::from([(local.config.id, BasicNode::new(&local.address))]);
        let failure = |cause| Error::new(ErrorKind::Failed, format!("cannot found the cluster: {cause}"));
        cluster.raft.initialize(members).await.map_err(failure)?;
    }
    Ok(())
}

async fn attempt(local: &Local, started: Instant) -> Result<()> {
    let id = local.config.id;
    let others = local.config.peers.iter().filter(|(peer, _)| *peer != id);
    let answers = join_all(others.map(|(peer, address)| ask(local, *peer, address))).await;
    if let Some(error) = answers
        .iter()
        .find_map(|answer| answer.as_ref().err().filter(|it| it.kind() == ErrorKind::InvalidInput))
    {
        return Err(error.clone());
    }
    // A cluster that this node belongs to calls it, even if its list of peers is out of date.
    let members: Vec<Identity> =
        lock(&local.known).values().filter(|node| node.cluster.is_some()).cloned().collect();
    let has_messages = local.log.replica().end().0 > 0;
    if let Some(member) = fastrand::choice(&members) {
        if has_messages {
            return Err(Error::invalid(format!(
                "node {} has a cluster already, and only an empty directory can join it; `uringlog cluster detach` \
                 makes this one a lone store again",
                member.node
            )));
        }
        return be_admitted(local, &member.address).await;
    }

    if local.log.has_lost() {
        return Err(Error::not_leader(
            None,
            "it has lost its vote, and no node that has the cluster answers",
        ));
    }
    let mut nodes = answers.into_iter().collect::<Result<Vec<(u64, bool)>>>()?;
    nodes.push((id, has_messages));
    let with_messages: Vec<u64> =
        nodes.iter().filter(|(_, has_messages)| *has_messages).map(|(id, _)| *id).collect();
    let founder = match with_messages[..] {
        [] => nodes.iter().map(|(id, _)| *id).min().unwrap_or(id),
        [only] => only,
        _ => {
            return Err(Error::invalid(format!(
                "the nodes {with_messages:?} each have a store, and only one may"
            )));
        }
    };
    // The nodes of an earlier cluster call within this time, if they are up.
    let has_listened = started.elapsed() >= local.config.election_timeout;
    if founder != id || !has_listened || !local.clock.is_trusted() {
        return Err(Error::not_leader(None, format!("node {founder} is about to found it")));
    }
    local.log.save(|saved| (saved.cluster, saved.is_founding) = (Some(fastrand::u64(..)), true)).await
}

/// Returns the peer's id, and whether its log holds anything.
async fn ask(local: &Local, peer: u64, address: &str) -> Result<(u64, bool)> {
    let (connection, _) = local.dial(peer, address).await?;
    match reports::ask(local, &connection).await? {
        Report { cluster: Some(_), .. } => {
            Err(Error::not_leader(None, format!("node {peer} has just got a cluster")))
        }
        Report { has_lost: true, .. } => {
            Err(Error::not_leader(None, format!("node {peer} has lost its cluster")))
        }
        report => Ok((peer, report.has_messages)),
    }
}

async fn be_admitted(local: &Local, member: &str) -> Result<()> {
    let change = Change::Admit { node: local.config.id, address: local.address.clone() };
    match local.dialer.ask_leader(member, Some(local.identity()), change).await? {
        Answer::Admitted { cluster, by } => {
            local.log.save(move |saved| (saved.cluster, saved.admitted_by) = (Some(cluster), Some(by))).await
        }
        other => Err(other.into_error()),
    }
}
