//! What a node says of itself and of its cluster: its report for the other nodes, and its status for operators.

use std::sync::atomic::Ordering;

use openraft::{RaftMetrics, ServerState};

use super::cluster::{Cluster, Lead, Local, silence_of};
use super::link::wire::Report;
use super::status::{Member, Role, Status};
use super::types::Types;
use crate::Error;
use crate::sync::lock;

/// A clock that is further off than this is named in the status.
const MAX_CLOCK_ERROR_MS: u64 = 1000;

impl Cluster {
    pub fn report(&self) -> Report {
        let local = &*self.local;
        let metrics = self.metrics();
        // The vote is read last. A node saves another before it gives up any entry.
        let (last, _) = local.log.last();
        let vote = local.log.saved(|saved| saved.vote).filter(|&vote| vote == metrics.vote.into());
        let erased_before = local.log.replica().store().source().state().thinning().erased_before;
        Report {
            erased_before,
            refusal: local.log.replica().store().check_room().err().map(|error| error.to_string()),
            cluster: local.cluster_id(),
            time_ms: local.clock.own_ms(),
            has_messages: local.log.replica().end().0 > 0,
            leads: vote.filter(|_| metrics.state == ServerState::Leader).zip(last),
            could_lead: local.may_lead() && matches!(*local.lead.borrow(), Lead::There { .. }),
            has_lost: local.log.has_lost(),
            is_hung: local.is_hung.load(Ordering::Relaxed),
            has_diverged: local.divergence.get().is_some(),
            problems: self
                .setting_problems()
                .into_iter()
                .chain(lock(&local.unmended).iter().map(Error::to_string))
                .collect(),
            settings: lock(&local.settings).clone(),
        }
    }

    /// What in this node's peers no longer fits the cluster.
    pub fn setting_problems(&self) -> Vec<String> {
        let local = &self.local;
        let members = self.metrics().membership_config;
        let nodes: Vec<u64> = members.nodes().map(|(&id, _)| id).collect();
        let mut problems = Vec::new();
        if local.log.is_complete() && nodes.contains(&local.config.id) && !local.config.names_most_of(&nodes)
        {
            problems.push("its --peers name too few of the nodes, so it could found a second cluster after losing its disk".into());
        }
        if let Some(own) = members.get_node(&local.config.id).filter(|own| own.addr != local.address) {
            problems.push(format!(
                "the cluster calls it at {}, but its own --peers say {}",
                own.addr, local.address
            ));
        }
        problems
    }

    /// What to tell an operator of a node that has given this report.
    fn problems_of(&self, node: u64, report: Report) -> Vec<String> {
        let local = &self.local;
        let states = [
            (report.has_diverged, "its log has diverged from the leader's, so it stops; empty its directory"),
            (report.has_lost, "it has lost a part of its log, and is getting that from the others again"),
            (report.is_hung, "its disk hangs"),
        ];
        let mut problems: Vec<String> =
            states.iter().filter(|(holds, _)| *holds).map(|(_, text)| text.to_string()).collect();
        problems.extend(report.problems);
        problems.extend(report.refusal.map(|refusal| format!("its log cannot grow: {refusal}")));
        let error_ms = local.clock.error_ms((node != local.config.id).then_some(node));
        if let Some(error_ms) = error_ms.filter(|error_ms| error_ms.unsigned_abs() > MAX_CLOCK_ERROR_MS) {
            let way = if error_ms > 0 { "ahead of" } else { "behind" };
            problems.push(format!(
                "its clock is {:.0} s {way} the cluster's time",
                error_ms.unsigned_abs() as f64 / 1000.0
            ));
        }
        let own = lock(&local.settings);
        let differs = |(name, theirs): &(String, u32)| own.get(name).is_some_and(|own| own != theirs);
        let differing: Vec<String> =
            report.settings.into_iter().filter(differs).map(|(name, _)| name).collect();
        if !differing.is_empty() {
            problems.push(format!("it differs from node {} in {}", local.config.id, differing.join(", ")));
        }
        problems
    }

    pub fn status(&self) -> Status {
        let Local { config, log, lead, .. } = &*self.local;
        let metrics = self.metrics();
        let cluster = self.local.cluster_id();
        let role = match metrics.state {
            _ if cluster.is_none() => Role::Joining,
            ServerState::Leader => Role::Leader,
            ServerState::Candidate => Role::Candidate,
            ServerState::Follower => Role::Follower,
            ServerState::Learner | ServerState::Shutdown => Role::Learner,
        };
        let (leader, problem) = match lead.borrow().clone() {
            Lead::Here { .. } => (Some(config.id), None),
            Lead::There { node } => (Some(node), None),
            Lead::Nowhere(problem) => (None, Some(problem)),
        };
        let mut members = Vec::new();
        for (&id, node) in metrics.membership_config.nodes() {
            let theirs = || lock(&self.local.reports).get(&id).map(|(report, _)| report.clone());
            let report = if id == config.id { Some(self.report()) } else { theirs() };
            let has_diverged = report.as_ref().is_some_and(|report| report.has_diverged);
            let is_joining = report.as_ref().is_some_and(|report| report.cluster.is_none());
            let erased_before = report.as_ref().map_or(0, |report| report.erased_before);
            members.push(Member {
                pending_erasures: log.replica().store().source().state().erasures_from(erased_before),
                id,
                address: node.addr.clone(),
                is_voter: has_settled_vote(&metrics, id),
                lag_bytes: self.lag_of(&metrics, id, is_joining).filter(|_| !has_diverged),
                has_diverged,
                problems: report.map_or_else(Vec::new, |report| self.problems_of(id, report)),
                silent_for: silence_of(&metrics, id),
                unheard_for: self.local.unheard_for(id),
            });
        }
        let acknowledged = log.replica().log().offsets.acknowledged().get();
        Status {
            group: cluster,
            node: config.id,
            role,
            term: metrics.current_term,
            leader,
            problem,
            acknowledged,
            members,
        }
    }

    fn lag_of(&self, metrics: &RaftMetrics<Types>, id: u64, is_joining: bool) -> Option<u64> {
        let log = &self.local.log;
        let matched = *metrics.replication.as_ref()?.get(&id)?;
        // A report may be from before the election, or from before the node's last answer. But a node that is joining
        // answers nothing else, and has no log, whatever it once had.
        let silence = silence_of(metrics, id);
        let is_empty = is_joining && silence.is_none_or(|silence| silence > self.local.unheard_for(id));
        let (last, end) = log.last();
        let seal = match matched.filter(|_| !is_empty) {
            Some(matched) if last.is_some_and(|last| last.index <= matched.index) => return Some(0),
            Some(matched) => log.seal_now(matched.index).ok()?,
            None if self.local.answers(id) && (is_empty || silence.is_some()) => None,
            // It has been down since this node was elected, or since it was emptied.
            None => return None,
        };
        Some(end.saturating_sub(seal.map_or(log.replica().log().segments.start(), |seal| seal.end)))
    }
}

/// Whether a node votes, and no change of that is under way. Until then the cluster cannot do without any other voter.
fn has_settled_vote(metrics: &RaftMetrics<Types>, id: u64) -> bool {
    let memberships = [&metrics.membership_config, &metrics.committed_membership_config];
    memberships.iter().flat_map(|membership| membership.get_joint_config()).all(|voters| voters.contains(&id))
}
