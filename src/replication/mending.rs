//! Reading the acknowledged log slowly, again and again, and mending its damage with another node's bytes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::cluster::Cluster;
use super::link::wire::{Answer, Request};
use super::types::blocking;
use crate::store::Checked;
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// This much is read in each half of an election timeout, which makes 4 MiB/s by default.
const STEP: u64 = 1 << 20;
/// A node gives this much for mending at a time.
pub const MAX_PIECE: usize = 256 << 10;
/// The rest after a pass is this many times as long as the pass, within the two limits.
const REST_FACTOR: u32 = 10;
const LEAST_REST_TIMEOUTS: u32 = 10;
const LONGEST_REST: Duration = Duration::from_secs(24 * 3600);

/// Runs for as long as the node does.
pub async fn scrub(cluster: &Cluster) -> Result<()> {
    let local = &cluster.local;
    let segments = &local.log.replica().log().segments;
    // A node that is restarted often must get to its last segments too.
    let end = local.log.replica().mendable_end();
    let mut from = segments.floor(fastrand::u64(segments.start().min(end)..=end));
    loop {
        let begun = Instant::now();
        let is_whole_pass = from <= segments.start();
        let unmended = pass(cluster, from).await;
        let mut rest = local.config.election_timeout * if is_whole_pass { LEAST_REST_TIMEOUTS } else { 0 };
        if is_whole_pass && unmended.is_none() {
            rest = (begun.elapsed() * REST_FACTOR).min(LONGEST_REST).max(rest);
        }
        *lock(&local.unmended) = unmended;
        sleep(rest).await;
        from = 0;
    }
}

/// Mends the damage that reads have met, without waiting for the scrub to get there. Runs for as long as the node does.
pub async fn mend_suspects(cluster: &Cluster) -> Result<()> {
    let local = &cluster.local;
    loop {
        sleep(local.config.election_timeout / 5).await;
        for offset in local.log.replica().log().segments.take_suspects() {
            // A read may have been at an offset where no record starts. Then no node has bytes for it.
            if matches!(check(cluster, offset, 0).await, Ok(Checked::DamagedAt(_))) {
                let _ = mend(cluster, offset).await;
            }
        }
    }
}

/// Returns the first damage that could not be mended.
async fn pass(cluster: &Cluster, mut offset: u64) -> Option<Error> {
    let local = &cluster.local;
    let replica = local.log.replica();
    let segments = &replica.log().segments;
    let end = replica.mendable_end();
    let mut unmended = None;
    let mut unpaid = 0;
    loop {
        offset = offset.max(segments.start());
        if offset >= end {
            return unmended;
        }
        let next = match check(cluster, offset, STEP).await {
            Ok(Checked::SoundUntil(next)) => Ok(next),
            Ok(Checked::DamagedAt(_)) => mend(cluster, offset).await,
            Err(error) => Err(error),
        };
        let next = next.unwrap_or_else(|error| {
            // Retention may have deleted the segment meanwhile.
            if error.kind() != ErrorKind::NotFound && offset >= segments.start() {
                local.warn(&error);
                lock(&local.unmended).get_or_insert(error.clone());
                unmended.get_or_insert(error);
            }
            segments.floor(offset) + segments.size()
        });
        unpaid += next.saturating_sub(std::mem::replace(&mut offset, next));
        if unpaid >= STEP / 2 {
            sleep((local.config.election_timeout / 2).mul_f64(unpaid.min(STEP) as f64 / STEP as f64)).await;
            unpaid = 0;
        }
    }
}

async fn check(cluster: &Cluster, from: u64, max_len: u64) -> Result<Checked> {
    let log = Arc::clone(&cluster.local.log);
    blocking(move || log.replica().check(from, max_len)).await
}

/// Asks one node after another. Returns how far the log has been mended.
async fn mend(cluster: &Cluster, from: u64) -> Result<u64> {
    let local = &cluster.local;
    let segments = &local.log.replica().log().segments;
    let path = segments.path(from);
    let patience = local.config.election_timeout * 8;
    let (others, _) = cluster.others_and_voters();
    for (node, address) in others.into_iter().filter(|(node, _)| local.answers(*node)) {
        let Ok((connection, _)) = local.dial(node, &address).await else { continue };
        let Ok(Answer::Bytes(bytes)) = connection.call(Request::Bytes { from }, patience).await else {
            continue;
        };
        let log = Arc::clone(&local.log);
        let released = local.log.hold().released.get();
        match blocking(move || log.replica().mend(from, &bytes, released)).await {
            Ok(end) => {
                let path = path.display();
                tracing::warn!("{path} was damaged at log offset {from}, and is mended from node {node}");
                return Ok(end);
            }
            // That node has thinned those records. The next pass can follow it, once Raft has purged them here too.
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                local.log.hold().wanted.advance(segments.floor(from) + segments.size());
            }
            Err(_) => {}
        }
    }
    Err(Error::damaged(
        &path,
        format_args!("at log offset {from}, and no other node has given those bytes yet"),
    ))
}
