//! What a node does for as long as it runs. Each of these returns only with an error.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use openraft::async_runtime::WatchReceiver;
use openraft::{Instant as _, RaftMetrics, ServerState};
use tokio::time::{sleep, timeout};

use super::cluster::{Cluster, Lead, is_established};
use super::members;
use super::types::{Appends, LogId, Types, blocking};
use crate::store::Pulse;
use crate::sync::{any_of, lock};
use crate::{Error, ErrorKind, Result};

/// While no node is known to take appends, that is checked this often.
const SHORT_PAUSE: Duration = Duration::from_millis(10);
/// Retention waits for a node that is behind for this many election timeouts. Then that gets a snapshot instead.
const SLOW_NODE_TIMEOUTS: u32 = 20;
/// Appends fail once entries have waited for this many election timeouts, and none has been acknowledged.
const STALL_TIMEOUTS: u32 = 20;
/// A disk hangs if it has not finished a sync within this many election timeouts.
const HANG_TIMEOUTS: u32 = 6;

/// Tells how long entries have waited in vain. A node whose disk hangs still answers heartbeats.
struct Progress {
    applied: Option<LogId>,
    since: Instant,
}

impl Progress {
    fn stalled_for(&mut self, metrics: &RaftMetrics<Types>) -> Duration {
        let has_waiting_entries = metrics.last_log_index > metrics.last_applied.map(|applied| applied.index);
        if !has_waiting_entries || metrics.last_applied != self.applied {
            *self = Self { applied: metrics.last_applied, since: Instant::now() };
        }
        self.since.elapsed()
    }
}

/// Has the store take appends exactly while this node leads, and a majority answers it and stores its entries.
pub async fn follow_role(cluster: &Cluster) -> Result<()> {
    let local = &cluster.local;
    let mut changes = cluster.raft.server_metrics();
    let mut progress = Progress { applied: None, since: Instant::now() };
    loop {
        let metrics = cluster.metrics();
        let log = local.log.replica().log();
        if log.offsets.is_stopped() {
            return Err(log.offsets.stop_error());
        }
        if let Err(cause) = &metrics.running_state {
            return Err(Error::new(ErrorKind::Io, format!("replication has failed: {cause}")));
        }
        if let Some(divergence) = local.divergence.get() {
            local.announce(Lead::Nowhere(divergence.to_string()), 0);
            // The other nodes first get that in their reports.
            sleep(local.config.election_timeout * 2).await;
            return Err(divergence.clone());
        }
        let is_founding = local.log.saved(|saved| saved.is_founding);
        cluster.raft.runtime_config().elect(local.may_lead());
        // The others elect a new leader once this one has fallen silent.
        cluster.raft.runtime_config().heartbeat(!local.is_hung.load(Ordering::Relaxed));
        let voters = &metrics.committed_membership_config;
        let all_vote = local.config.peers.iter().all(|(id, _)| voters.voter_ids().any(|voter| voter == *id));
        if is_founding && all_vote && voters.get_joint_config().len() == 1 {
            local.log.save(|saved| saved.is_founding = false).await?;
            continue;
        }

        let lead = find_lead(cluster, &metrics, is_founding, progress.stalled_for(&metrics));
        adopt(cluster, &lead);
        let pause =
            if matches!(lead, Lead::Nowhere(_)) { SHORT_PAUSE } else { local.config.election_timeout / 5 };
        local.announce(lead, metrics.current_term);
        if let Ok(Err(_)) = timeout(pause, changes.changed()).await {
            sleep(pause).await;
        }
    }
}

fn find_lead(
    cluster: &Cluster,
    metrics: &RaftMetrics<Types>,
    is_founding: bool,
    stalled_for: Duration,
) -> Lead {
    let local = &cluster.local;
    let timeout = local.config.election_timeout;
    let nowhere = |problem: &str| Lead::Nowhere(problem.to_owned());
    if local.cluster_id().is_none() {
        return Lead::Nowhere(lock(&local.joining_problem).clone());
    }
    if metrics.state != ServerState::Leader {
        let is_heard = lock(&local.followed_at).is_some_and(|at| at.elapsed() < timeout * 2);
        return match metrics.current_leader.filter(|&leader| leader != metrics.id && is_heard) {
            Some(node) => Lead::There { node },
            None if local.log.has_lost() => nowhere(
                "this node knows of no leader; it has lost a part of its log, and votes only for a node that has that",
            ),
            None => nowhere(
                "this node knows of no leader; it has been removed, or a majority of the cluster is not in touch",
            ),
        };
    }
    let is_alone = metrics.membership_config.voter_ids().eq([metrics.id]);
    let has_majority =
        is_alone || metrics.last_quorum_acked.as_ref().is_some_and(|at| at.elapsed() < timeout * 4);
    if is_founding {
        nowhere("the cluster is being formed, which needs all of its nodes")
    } else if local.is_hung.load(Ordering::Relaxed) {
        nowhere("this node's disk hangs, so it gives up the lead")
    } else if !has_majority || !is_established(metrics) {
        nowhere("this node has been elected, but no majority of the cluster answers it")
    } else if stalled_for > timeout * STALL_TIMEOUTS {
        nowhere("this node leads, but no majority has stored the last appends; disks may hang")
    } else {
        Lead::Here { term: metrics.current_term }
    }
}

fn adopt(cluster: &Cluster, lead: &Lead) {
    let local = &cluster.local;
    let refusal = match lead {
        Lead::Here { .. } if *local.is_handing_over.borrow() => return,
        Lead::Here { .. } => return local.log.replica().lead(true),
        Lead::There { node } => {
            let address = lock(&local.known).get(node).map(|leader| format!(" at {}", leader.address));
            let text = format!(
                "this node follows node {node}{}, which takes the appends",
                address.unwrap_or_default()
            );
            Error::not_leader(Some(*node), text)
        }
        Lead::Nowhere(problem) => Error::not_leader(None, problem),
    };
    local.log.replica().give_up_lead(refusal);
}

/// Makes entries of the leader's appends. One is under way at a time, and takes all that came during the last.
pub async fn propose(cluster: &Cluster) -> Result<()> {
    let local = &cluster.local;
    let mut lead = local.lead.subscribe();
    loop {
        drop(lead.wait_for(|lead| matches!(lead, Lead::Here { .. })).await);
        let offsets = &local.log.replica().log().offsets;
        let next_restart = (offsets.restarts(), offsets.restarts().get() + 1);
        let (_, sealed) = local.log.last();
        any_of([(offsets.written(), sealed + 1), next_restart]).await;
        if offsets.written().get() <= sealed {
            sleep(SHORT_PAUSE).await;
            continue;
        }
        let proposed = timeout(local.config.election_timeout, cluster.raft.client_write(Appends)).await;
        if matches!(proposed, Ok(Err(_))) {
            sleep(SHORT_PAUSE).await;
        }
    }
}

/// Purges the entries that retention wants to delete or thin. Once they are, it may.
pub async fn purge(cluster: &Cluster) -> Result<()> {
    let local = &cluster.local;
    let timeout = local.config.election_timeout;
    // The index up to which Raft has been asked to purge, and when.
    let mut asked: Option<(u64, Instant)> = None;
    // This lets retention make room even if no entry can be applied, because the disk is full.
    let _ = cluster.raft.trigger().snapshot().await;
    loop {
        sleep(timeout / 5).await;
        let expired = local.log.hold().wanted.get();
        let (purged, base) = local.log.saved(|saved| (saved.purged, saved.base));
        asked = asked.filter(|(index, _)| purged.is_none_or(|purged| purged.index < *index));
        // A lone store's messages are in no entry, so other nodes must get them in a snapshot.
        let has_older_messages = purged.is_none() && base > 0;
        // A node that is getting a snapshot will need the entries after it.
        if (expired <= base && !has_older_messages) || local.snapshots_being_sent.load(Ordering::Relaxed) > 0
        {
            asked = None;
            continue;
        }
        // Raft purges nothing while it is sending any of the entries. So the goal waits for a slow node, for a while.
        let is_overdue = asked.is_some_and(|(_, since)| since.elapsed() > timeout * SLOW_NODE_TIMEOUTS);
        if asked.is_none() || is_overdue {
            let Some(seal) = local.log.reaching(expired).await? else { continue };
            asked = Some((seal.id.index, asked.map_or_else(Instant::now, |(_, since)| since)));
        }
        let Some((index, _)) = asked else { continue };
        let trigger = cluster.raft.trigger();
        if cluster.metrics().snapshot.is_none_or(|snapshot| snapshot.index < index) {
            let _ = trigger.snapshot().await;
            sleep(SHORT_PAUSE).await;
        }
        let snapshot_index = cluster.metrics().snapshot.map_or(0, |snapshot| snapshot.index);
        // If Raft has stopped, another task reports that.
        let _ = trigger.purge_log(index).await;
        if is_overdue {
            local.sends_after.fetch_max(index.min(snapshot_index), Ordering::Relaxed);
        }
    }
}

pub async fn tend_members(cluster: &Cluster) -> Result<()> {
    loop {
        sleep(cluster.local.config.election_timeout / 5).await;
        members::tend(cluster).await;
        for problem in cluster.setting_problems() {
            cluster.local.warn(format_args!("node {}: {problem}", cluster.local.config.id));
        }
    }
}

/// Finds out that a leader's disk hangs. An append can then be stuck before it shows in any offset, so a leader that has
/// synced nothing for a while makes a small write of its own.
pub async fn watch_disk(cluster: &Cluster) -> Result<()> {
    let local = &cluster.local;
    let replica = local.log.replica();
    let offsets = &replica.log().offsets;
    let mut pulse: Option<Pulse> = None;
    loop {
        let durable = offsets.durable().get();
        sleep(local.config.election_timeout * 2).await;
        let metrics = cluster.metrics();
        if metrics.state != ServerState::Leader || metrics.membership_config.voter_ids().eq([metrics.id]) {
            continue;
        }
        let mut answered = pin!(async {
            let next_restart = (offsets.restarts(), offsets.restarts().get() + 1);
            any_of([(offsets.durable(), local.log.last().1), next_restart]).await;
            if offsets.durable().get() == durable {
                let disk = replica.store().disk().clone();
                let kept = pulse.take();
                // An error is an answer too.
                pulse = blocking(move || kept.map_or_else(|| Pulse::new(&disk), Ok)?.take()).await.ok();
            }
        });
        if timeout(local.config.election_timeout * HANG_TIMEOUTS, &mut answered).await.is_err() {
            local.warn("this node's disk hangs, so it gives up the lead");
            local.is_hung.store(true, Ordering::Relaxed);
            answered.await;
            local.is_hung.store(false, Ordering::Relaxed);
        }
    }
}
