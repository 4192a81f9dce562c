//! Changing who is in the cluster, and who leads it. Only the leader does this, one change at a time.
//!
//! Every node comes in as a learner, and gets its vote once it has caught up. A node whose directory is empty may have
//! forgotten what it promised. So it first loses its vote, by a majority of the others.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use openraft::{BasicNode, ChangeMembers, RaftMetrics};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::cluster::{Cluster, Lead, is_established, silence_of};
use super::config::{MAX_MEMBERS, check_member};
use super::link::wire::{Answer, Change};
use super::types::{LogId, Types};
use crate::{Error, Result};

const CHANGE_TIMEOUT: Duration = Duration::from_secs(10);
/// A learner that lacks at most this many entries has caught up.
const CAUGHT_UP: u64 = 256;
const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub async fn change(cluster: &Cluster, change: Change) -> Result<Answer> {
    let make = async {
        let _changing = cluster.local.changing.lock().await;
        let metrics = cluster.metrics();
        if !is_established(&metrics) {
            return redirect(cluster, &metrics);
        }
        match change {
            Change::Admit { node, address } => return admit(cluster, &metrics, node, address).await,
            Change::Add { node, address } => add(cluster, &metrics, node, address).await?,
            Change::Remove { node } => remove(cluster, &metrics, node).await?,
            Change::Transfer { to } => hand_over(cluster, to).await?,
        }
        Ok(Answer::Done)
    };
    let too_slow =
        |_| Err(Error::not_leader(None, "no majority has agreed to the change in time; it may yet be made"));
    timeout(CHANGE_TIMEOUT, make).await.unwrap_or_else(too_slow)
}

/// Finishes a change that an earlier leader has left half made, and gives votes to the learners that have caught up.
pub async fn tend(cluster: &Cluster) {
    let local = &cluster.local;
    let _changing = local.changing.lock().await;
    let metrics = cluster.metrics();
    let stored = &metrics.membership_config;
    if !is_established(&metrics) || stored.log_id() != metrics.committed_membership_config.log_id() {
        return;
    }
    let voters: BTreeSet<u64> = stored.voter_ids().collect();
    let has_caught_up = |&id: &u64| {
        // What a node had before it was last admitted says nothing.
        let matched = matched(&metrics, id).filter(|matched| Some(*matched) >= *stored.log_id());
        answers(cluster, &metrics, id)
            && matched.is_some_and(|matched| Some(matched.index + CAUGHT_UP) >= metrics.last_log_index)
    };
    let ready: BTreeSet<u64> = stored.membership().non_write_voter_ids().filter(has_caught_up).collect();
    let is_founding = local.log.saved(|saved| saved.is_founding);
    if is_founding && local.config.peers.iter().any(|(id, _)| !voters.contains(id) && !ready.contains(id)) {
        return;
    }
    if !ready.is_empty() || stored.get_joint_config().len() > 1 {
        // If this fails, the next call tries again.
        let _ = timeout(CHANGE_TIMEOUT, commit(cluster, ChangeMembers::AddVoterIds(ready), true)).await;
    }
}

pub async fn hand_over_if_leading(cluster: &Cluster) -> Result<()> {
    let local = &cluster.local;
    let _changing = timeout(local.config.election_timeout * 4, local.changing.lock()).await;
    let leads = matches!(*local.lead.borrow(), Lead::Here { .. });
    if leads { hand_over(cluster, None).await } else { Ok(()) }
}

/// Lets the appends that are under way finish, and has another node lead. `None` chooses one.
async fn hand_over(cluster: &Cluster, to: Option<u64>) -> Result<()> {
    let local = &cluster.local;
    let id = local.config.id;
    let metrics = cluster.metrics();
    if to == Some(id) {
        return Ok(());
    }
    let voters = || metrics.membership_config.voter_ids();
    if let Some(to) = to.filter(|&to| voters().all(|voter| voter != to)) {
        return Err(Error::invalid(format!("node {to} is no voter of this cluster")));
    }
    // An earlier report may be from before a restart.
    let begun = Instant::now();
    let find_successor = || {
        let metrics = cluster.metrics();
        let is_able = |&voter: &u64| answers(cluster, &metrics, voter) && local.could_lead(voter, begun);
        let wanted = voters().filter(|&voter| voter != id && to.is_none_or(|to| to == voter));
        wanted.filter(is_able).max_by_key(|&voter| matched(&metrics, voter))
    };
    if voters().any(|voter| voter != id) {
        // A node that is asked for by name may just have been started.
        let patience = local.config.election_timeout * if to.is_some() { 4 } else { 1 };
        holds_within(patience, || find_successor().is_some()).await;
    }
    let Some(successor) = find_successor() else {
        return Err(Error::not_leader(
            Some(id),
            "the lead stays where it is, since no node that answers can take it",
        ));
    };

    let _handing_over = Raised::new(&local.is_handing_over);
    // A server sees that, answers its open requests, and saves what it has in memory.
    let _serving = timeout(local.config.election_timeout * 4, local.serving.lock()).await;
    let replica = local.log.replica();
    replica
        .with_epochs(|epochs| epochs.refuse(Error::not_leader(None, "this node is handing over the lead")));
    let is_level = || {
        let (last, end) = local.log.last();
        let is_acknowledged = replica.log().offsets.acknowledged().get() >= replica.end().0.max(end);
        is_acknowledged && matched(&cluster.metrics(), successor).map(Into::into) >= last
    };
    if !holds_within(local.config.election_timeout * 2, is_level).await {
        return Err(Error::not_leader(
            Some(id),
            format!("the lead stays where it is, since node {successor} is behind"),
        ));
    }
    cluster.raft.trigger().transfer_leader(successor).await.map_err(|_| Error::closed())?;
    let has_taken_over = || *local.lead.borrow() == Lead::There { node: successor };
    if !holds_within(local.config.election_timeout * 4, has_taken_over).await {
        return Err(Error::not_leader(None, format!("node {successor} has not taken the lead in time")));
    }
    Ok(())
}

async fn admit(
    cluster: &Cluster,
    metrics: &RaftMetrics<Types>,
    node: u64,
    address: String,
) -> Result<Answer> {
    let local = &cluster.local;
    let is_founding = local.log.saved(|saved| saved.is_founding);
    let founders_peer =
        local.config.peers.iter().find(|(id, _)| *id == node && is_founding).map(|(_, address)| address);
    match metrics.membership_config.get_node(&node).map(|member| &member.addr).or(founders_peer) {
        Some(known) if *known == address && node != local.config.id => {}
        Some(known) => return Err(Error::invalid(format!("the cluster has a node {node} at {known}"))),
        None => {
            let text =
                format!("node {node} is not in the cluster yet; run `uringlog cluster add {node}={address}`");
            return Err(Error::not_leader(None, text));
        }
    }
    check_can_grow(cluster)?;
    if metrics.membership_config.voter_ids().any(|voter| voter == node) {
        commit(cluster, ChangeMembers::RemoveVoters([node].into()), true).await?;
    }
    let by = commit(cluster, ChangeMembers::SetNodes(one_node(node, address)), true).await?.into();
    Ok(Answer::Admitted { cluster: local.cluster_id().unwrap_or_default(), by })
}

async fn add(cluster: &Cluster, metrics: &RaftMetrics<Types>, node: u64, address: String) -> Result<()> {
    check_member(node, &address)?;
    let mut nodes = metrics.membership_config.nodes();
    match nodes.find(|(id, member)| **id == node || member.addr == address) {
        Some((&id, member)) if id == node && member.addr == address => return Ok(()),
        Some((id, member)) => {
            return Err(Error::invalid(format!("the cluster has a node {id} at {}", member.addr)));
        }
        None if metrics.membership_config.nodes().count() >= MAX_MEMBERS => {
            return Err(Error::invalid(format!("a cluster has at most {MAX_MEMBERS} nodes")));
        }
        None => {}
    }
    let nodes: Vec<u64> = metrics.membership_config.nodes().map(|(&id, _)| id).chain([node]).collect();
    if !cluster.local.config.names_most_of(&nodes) {
        return Err(Error::invalid(format!(
            "first restart node {} with the cluster's other nodes and node {node} in its --peers; with those that it \
             has, it could found a second cluster after losing its disk",
            metrics.id
        )));
    }
    check_can_grow(cluster)?;
    commit(cluster, ChangeMembers::AddNodes(one_node(node, address)), true).await.map(drop)
}

async fn remove(cluster: &Cluster, metrics: &RaftMetrics<Types>, node: u64) -> Result<()> {
    if metrics.membership_config.get_node(&node).is_none() {
        return Err(Error::invalid(format!("the cluster has no node {node}")));
    }
    let mut voters: BTreeSet<u64> = metrics.membership_config.voter_ids().collect();
    if !voters.remove(&node) {
        return commit(cluster, ChangeMembers::RemoveNodes([node].into()), false).await.map(drop);
    }
    if voters.iter().filter(|&&voter| answers(cluster, metrics, voter)).count() * 2 <= voters.len() {
        return Err(Error::invalid(format!("without node {node}, no majority of the voters would answer")));
    }
    commit(cluster, ChangeMembers::RemoveVoters([node].into()), false).await.map(drop)
}

/// A lone store's messages are in no entry. Until the first entry is purged, a new node would not get them.
fn check_can_grow(cluster: &Cluster) -> Result<()> {
    if cluster.local.log.saved(|saved| saved.purged.is_none() && saved.base > 0) {
        return Err(Error::not_leader(None, "the first node is still starting"));
    }
    Ok(())
}

/// With `keeps_learners`, a voter that is removed stays as a learner.
async fn commit(
    cluster: &Cluster,
    change: ChangeMembers<u64, BasicNode>,
    keeps_learners: bool,
) -> Result<LogId> {
    let committed = cluster.raft.change_membership(change, keeps_learners).await;
    let failure =
        |_| Error::not_leader(None, "the cluster's members or its leader are changing already; try again");
    committed.map(|committed| committed.log_id).map_err(failure)
}

fn redirect(cluster: &Cluster, metrics: &RaftMetrics<Types>) -> Result<Answer> {
    let lead = cluster.local.lead.borrow().clone();
    let address = match lead {
        Lead::There { node } => metrics.membership_config.get_node(&node).map(|leader| leader.addr.clone()),
        Lead::Nowhere(problem) => return Err(Error::not_leader(None, problem)),
        Lead::Here { .. } => None,
    };
    address.map(Answer::AskLeader).ok_or_else(|| Error::not_leader(None, "the lead is changing"))
}

fn matched(metrics: &RaftMetrics<Types>, id: u64) -> Option<LogId> {
    *metrics.replication.as_ref()?.get(&id)?
}

fn answers(cluster: &Cluster, metrics: &RaftMetrics<Types>, id: u64) -> bool {
    silence_of(metrics, id).is_some_and(|silence| silence < cluster.local.config.election_timeout)
}

fn one_node(id: u64, address: String) -> BTreeMap<u64, BasicNode> {
    [(id, BasicNode::new(address))].into()
}

async fn holds_within(limit: Duration, holds: impl Fn() -> bool) -> bool {
    let poll = async {
        while !holds() {
            sleep(POLL_INTERVAL).await;
        }
    };
    timeout(limit, poll).await.is_ok()
}

/// Keeps a flag set for as long as it lives.
struct Raised<'a>(&'a watch::Sender<bool>);

impl<'a> Raised<'a> {
    fn new(flag: &'a watch::Sender<bool>) -> Self {
        flag.send_replace(true);
        Self(flag)
    }
}

impl Drop for Raised<'_> {
    fn drop(&mut self) {
        self.0.send_replace(false);
    }
}
