//! The read barrier: waiting until this node's readers see all that the cluster had acknowledged.

use openraft::ReadPolicy;
use tokio::time::{sleep, timeout};

use super::cluster::{Cluster, Lead};
use super::link::Connection;
use super::link::wire::{Answer, Request};
use crate::sync::{Waited, any_of};
use crate::{Error, Result};

/// On the leader, the acknowledged offset, once a majority has confirmed that no other node has taken the lead.
pub async fn confirmed_end(cluster: &Cluster) -> Result<u64> {
    let local = &cluster.local;
    let unconfirmed = || Error::not_leader(None, "no majority has confirmed that this node leads");
    if !matches!(*local.lead.borrow(), Lead::Here { .. }) {
        return Err(unconfirmed());
    }
    let confirmed =
        timeout(local.config.election_timeout * 2, cluster.raft.ensure_linearizable(ReadPolicy::ReadIndex));
    confirmed.await.map_err(|_| unconfirmed())?.map_err(|_| unconfirmed())?;
    Ok(local.log.replica().log().offsets.acknowledged().get())
}

/// Tries through any changes of the lead. It fails only if the node stops.
pub async fn pass(cluster: &Cluster) -> Result<u64> {
    let local = &cluster.local;
    let offsets = &local.log.replica().log().offsets;
    let end = loop {
        local.log.replica().store().check_writable()?;
        let lead = local.lead.borrow().clone();
        let end = match lead {
            Lead::There { node } => ask(cluster, node).await,
            Lead::Here { .. } | Lead::Nowhere(_) => confirmed_end(cluster).await,
        };
        match end {
            Ok(end) => break end,
            Err(_) => sleep(local.config.election_timeout / 10).await,
        }
    };
    match any_of([(offsets.acknowledged(), end)]).await {
        Waited::Reached => Ok(end),
        Waited::Closed | Waited::TimedOut => Err(offsets.stop_error()),
    }
}

async fn ask(cluster: &Cluster, leader: u64) -> Result<u64> {
    let connection = connect(cluster, leader).await?;
    match connection.call(Request::Barrier, cluster.local.config.election_timeout * 4).await? {
        Answer::Offset(end) => Ok(end),
        other => Err(other.into_error()),
    }
}

/// All of a node's barriers share one connection.
async fn connect(cluster: &Cluster, leader: u64) -> Result<Connection> {
    let mut kept = cluster.local.to_leader.lock().await;
    if let Some((_, connection)) = kept.as_ref().filter(|(node, it)| *node == leader && !it.is_broken()) {
        return Ok(connection.clone());
    }
    let address = cluster.others_and_voters().0.remove(&leader);
    let address = address.ok_or_else(|| Error::not_leader(None, "the leader's address is not known yet"))?;
    let (connection, _) = cluster.local.dial(leader, &address).await?;
    *kept = Some((leader, connection.clone()));
    Ok(connection)
}
