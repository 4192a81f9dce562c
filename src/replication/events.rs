//! Telling the log of elections, of this node's role, and of nodes that fall silent and come back.

use std::collections::BTreeSet;
use std::time::Instant;

use tokio::time::{sleep, timeout};

use super::cluster::{Cluster, Lead};
use super::status::Role;
use crate::Result;

/// A node counts as silent after this many election timeouts.
const SILENCE_TIMEOUTS: u32 = 6;
/// The lack of a leader is told after this many.
const PATIENCE_TIMEOUTS: u32 = 4;

/// Runs for as long as the node does.
pub async fn log_changes(cluster: &Cluster) -> Result<()> {
    let local = &cluster.local;
    let election_timeout = local.config.election_timeout;
    let mut leads = local.lead.subscribe();
    let mut told = (leads.borrow().clone(), 0);
    let mut led_at = Instant::now();
    let mut role = None;
    let mut silent = BTreeSet::new();
    loop {
        if let Ok(Err(_)) = timeout(election_timeout, leads.changed()).await {
            sleep(election_timeout).await;
        }
        let lead = leads.borrow_and_update().clone();
        let status = cluster.status();
        // A node that is cut off stands again and again.
        let term = if matches!(lead, Lead::Nowhere(_)) { 0 } else { status.term };
        if !matches!(lead, Lead::Nowhere(_)) {
            led_at = Instant::now();
        }
        // A start or a hand-over is over before this.
        let is_passing =
            matches!(lead, Lead::Nowhere(_)) && led_at.elapsed() < election_timeout * PATIENCE_TIMEOUTS;
        if !is_passing && told != (lead.clone(), term) {
            match &lead {
                Lead::Here { term } => {
                    tracing::info!("this node has been elected the leader, in term {term}")
                }
                Lead::There { node } => tracing::info!("node {node} is the leader, in term {term}"),
                Lead::Nowhere(problem) => tracing::warn!("no node takes appends: {problem}"),
            }
            told = (lead, term);
        }
        if status.role != Role::Candidate && role.replace(status.role) != Some(status.role) {
            tracing::info!("this node's role is now: {}", status.role);
        }
        silent.retain(|id| status.members.iter().any(|member| member.id == *id));
        for member in &status.members {
            let is_silent = member.unheard_for >= election_timeout * SILENCE_TIMEOUTS;
            if is_silent && silent.insert(member.id) {
                tracing::warn!("node {} at {} does not answer", member.id, member.address);
            } else if !is_silent && silent.remove(&member.id) {
                tracing::info!("node {} answers again", member.id);
            }
        }
    }
}
