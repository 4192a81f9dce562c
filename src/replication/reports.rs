//! Each node asks each other one for a report. So it learns their clocks, and whether it can stop doubting its own log.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;

use super::cluster::{Cluster, Local};
use super::link::Connection;
use super::link::wire::{Answer, Report, Request};
use super::types::{Ballot, Id, blocking};
use crate::sync::lock;
use crate::{ErrorKind, Result};

/// Runs for as long as the node does.
pub async fn gather(cluster: &Cluster) -> Result<()> {
    let local = &cluster.local;
    let mut tasks = JoinSet::new();
    let mut asked: BTreeMap<(u64, String), AbortHandle> = BTreeMap::new();
    loop {
        let (others, voters) = cluster.others_and_voters();
        asked.retain(|(node, address), task| {
            let stays = others.get(node) == Some(address);
            if !stays {
                task.abort();
            }
            stays
        });
        for (&node, address) in &others {
            let ask = || tasks.spawn(keep_asking(Arc::clone(local), node, address.clone()));
            asked.entry((node, address.clone())).or_insert_with(ask);
        }
        while tasks.try_join_next().is_some() {}
        lock(&local.reports).retain(|node, _| others.contains_key(node));
        local.clock.keep(|node| others.contains_key(&node), &voters);
        regain(local).await?;
        sleep(local.config.election_timeout / 5).await;
    }
}

pub async fn ask(local: &Local, connection: &Connection) -> Result<Report> {
    match connection.call(Request::Report, local.config.election_timeout * 4).await? {
        Answer::Report(report) => Ok(report),
        other => Err(other.into_error()),
    }
}

async fn keep_asking(local: Arc<Local>, node: u64, address: String) {
    let pause = local.config.election_timeout / 2;
    loop {
        match local.dial(node, &address).await {
            Ok((connection, _)) => loop {
                let asked = Instant::now();
                let Ok(report) = ask(&local, &connection).await else { break };
                local.clock.note(node, report.time_ms, asked);
                lock(&local.reports).insert(node, (report, asked));
                sleep(pause).await;
            },
            Err(refusal) if refusal.kind() == ErrorKind::InvalidInput => local.warn(refusal),
            // The leader warns of a node that is down.
            Err(_) => {}
        }
        sleep(pause / 2).await;
    }
}

/// Ends this node's doubt once it has again what it may have lost.
///
/// A leader that is no older than this node's vote has all that can ever be acknowledged of what the node had. So the
/// node need only get as far as that leader was at some time after the loss.
async fn regain(local: &Arc<Local>) -> Result<()> {
    let log = &local.log;
    let (may_have_had, vote, cluster) = log.saved(|saved| (saved.may_have_had, saved.vote, saved.cluster));
    let Some(may_have_had) = may_have_had.filter(|_| cluster.is_some()) else { return Ok(()) };
    let discard = |only_for_room: bool| {
        let log = Arc::clone(log);
        blocking(move || log.replica().discard_damaged(only_for_room))
    };
    let (last, end) = log.last();
    if last >= Some(may_have_had) && log.replica().log().offsets.durable().get() >= end {
        discard(false).await?;
        return log.save(|saved| saved.may_have_had = None).await;
    }
    let is_current =
        |(leader, _): &(Ballot, Id)| vote.is_none_or(|vote| leader.covers(vote.latest_possible()));
    let leaders_last = lock(&local.reports)
        .values()
        .filter_map(|(report, _)| report.leads.filter(is_current))
        .map(|(_, last)| last)
        .min();
    let Some(leaders_last) = leaders_last else { return Ok(()) };
    // A node that has lost its vote cannot tell a deposed leader. But the one that admitted it again had everything.
    let enough = log.saved(|saved| saved.admitted_by).map_or(leaders_last, |by| by.max(leaders_last));
    if enough < may_have_had {
        log.save(move |saved| saved.may_have_had = Some(enough)).await?;
    }
    discard(true).await
}
