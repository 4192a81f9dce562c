//! Copying the whole log to a node that is new, or behind retention. Appends go on meanwhile.
//!
//! Every leader has the same acknowledged bytes, so a copy that was interrupted goes on where it was, unless the rest has been thinned.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf};
use tokio::time::sleep;

use super::agreement;
use super::cluster::{Cluster, Local};
use super::link::Connection;
use super::link::wire::{Answer, RaftRequest, Request, SnapshotPart};
use super::storage::{Received, Seal};
use super::types::{Ballot, Digest, Types, blocking};
use crate::format::meta::Mark;
use crate::store::{Extent, Outgoing, Seed};
use crate::{Error, ErrorKind, Result};

const PART_BYTES: usize = 4 << 20;
const PART_PATIENCE: Duration = Duration::from_secs(20);
/// The receiver checks up to one segment of an earlier copy, before it answers.
const BEGIN_PATIENCE: Duration = Duration::from_secs(120);
/// The receiver builds its queues and its index from the whole log, before it answers. It is given one second for
/// each of this many bytes.
const SLOWEST_REBUILD: u64 = 4 << 20;
/// The catalog and the tables may take this much memory together.
const MAX_SEED: usize = 1 << 30;
/// Retention may itself need this node for a majority, so it is not waited for longer.
const RETENTION_STEPS: u32 = 10;

/// Counts a snapshot as being sent for as long as it lives.
struct Sending<'a>(&'a AtomicUsize);

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Returns the other node's vote.
pub async fn send(local: &Local, connection: &Connection, vote: Ballot) -> Result<Ballot> {
    local.snapshots_being_sent.fetch_add(1, Ordering::Relaxed);
    let _sending = Sending(&local.snapshots_being_sent);
    let call = |part: SnapshotPart, patience: Duration| {
        connection.call(Request::Raft(RaftRequest::Snapshot(part)), patience)
    };
    let send_part = async |part: SnapshotPart| match call(part, PART_PATIENCE).await? {
        Answer::Done => Ok(()),
        other => Err(other.into_error()),
    };

    await_retention(local).await;
    let log = Arc::clone(&local.log);
    let outgoing: Arc<Outgoing> = Arc::new(blocking(move || log.replica().send_log()).await?);
    let Extent { start, end, whole_from } = outgoing.extent;
    let last = Seal::ending_at(&outgoing.segments, end)?.witness();
    let members = local.log.saved(|saved| saved.members.clone()).filter(|(id, _)| *id <= last.id);
    let members =
        members.ok_or_else(|| Error::new(ErrorKind::Conflict, "the membership has just changed"))?;

    let mut history = local.log.saved(|saved| saved.history.clone());
    history.retain(|earlier| earlier.id.made_by() < last.id.made_by());

    let mut from = match call(SnapshotPart::Begin { start, end, whole_from }, BEGIN_PATIENCE).await? {
        Answer::Offset(from) if (start..=end).contains(&from) => from,
        Answer::Offset(_) => return Err(Error::new(ErrorKind::Conflict, "its earlier copy reaches further")),
        other => return Err(other.into_error()),
    };
    let read = async |from: u64| {
        let outgoing = Arc::clone(&outgoing);
        blocking(move || outgoing.read(from, PART_BYTES)).await
    };
    let mut part = read(from).await?;
    while from < end {
        from = part.end.0;
        let sent = send_part(SnapshotPart::Log { records: part.bytes.into(), end: from });
        (part, ()) = tokio::try_join!(read(from), sent)?;
    }
    let Seed { mark, catalog, tables } = &outgoing.seed;
    for chunk in catalog.chunks(PART_BYTES) {
        send_part(SnapshotPart::Catalog(Bytes::copy_from_slice(chunk))).await?;
    }
    for chunk in tables.chunks(PART_BYTES) {
        send_part(SnapshotPart::Tables(Bytes::copy_from_slice(chunk))).await?;
    }
    let patience = PART_PATIENCE + Duration::from_secs((end - start) / SLOWEST_REBUILD);
    match call(SnapshotPart::End { vote, last, history, members, end, anchor: mark.anchor }, patience).await?
    {
        Answer::HasVoted(vote) => Ok(vote),
        other => Err(other.into_error()),
    }
}

/// Waits a moment for the segments that have just been purged to be deleted, so that they are not sent.
async fn await_retention(local: &Local) {
    let is_pending = || {
        let log = local.log.replica().log();
        let deletable = local.log.hold().expired.get().min(local.log.hold().released.get());
        log.segments.start() + log.segments.size() <= deletable
    };
    let step = local.config.election_timeout / 5;
    // Raft purges as it asks for the snapshot.
    sleep(step).await;
    for _ in 0..RETENTION_STEPS {
        if !is_pending() {
            return;
        }
        sleep(step).await;
    }
}

/// Takes the next part. `so_far` belongs to the connection, and is emptied by an error.
pub async fn receive(cluster: &Cluster, so_far: &mut Option<Received>, part: SnapshotPart) -> Result<Answer> {
    let received = so_far.take();
    if let SnapshotPart::Begin { start, end, whole_from } = part {
        drop(received);
        let begun = so_far.insert(begin(&cluster.local, Extent { start, end, whole_from }).await?);
        return Ok(Answer::Offset(begun.incoming.end()));
    }
    let mut received = received.ok_or_else(|| Error::invalid("no snapshot has begun on this connection"))?;
    match part {
        SnapshotPart::Begin { .. } => {}
        SnapshotPart::Log { records, end } => {
            received = blocking(move || received.incoming.write(&records, end).map(|()| received)).await?;
        }
        SnapshotPart::Catalog(bytes) => received.seed.catalog.extend_from_slice(&bytes),
        SnapshotPart::Tables(bytes) => received.seed.tables.extend_from_slice(&bytes),
        SnapshotPart::End { vote, last, history, members: (members_id, members), end, anchor } => {
            if !vote.is_granted || !vote.covers(last.id) || members_id > last.id {
                return Err(Error::invalid("the snapshot is ahead of its sender"));
            }
            if let Err(error) = agreement::check_snapshot(&cluster.local.log, vote, &history, last) {
                return Err(cluster.local.divergence.get_or_init(|| error).clone());
            }
            received.history = history;
            received.seed.mark = Mark { offset: end, anchor };
            received.digest = last.digest;
            let received = blocking(move || received.incoming.finish(end).map(|()| received)).await?;
            let last_membership = members.stored_at(members_id)?;
            let meta = SnapshotMetaOf::<Types> { last_log_id: Some(last.id.into()), last_membership };
            let snapshot = SnapshotOf::<Types, _> { meta, snapshot: Some(received) };
            let installed = cluster.raft.install_full_snapshot(vote.into(), snapshot).await;
            return installed.map(|answer| Answer::HasVoted(answer.vote.into())).map_err(|_| Error::closed());
        }
    }
    if received.seed.catalog.len() + received.seed.tables.len() > MAX_SEED {
        return Err(Error::invalid(format!("the snapshot's tables have more than {MAX_SEED} bytes")));
    }
    *so_far = Some(received);
    Ok(Answer::Done)
}

async fn begin(local: &Local, extent: Extent) -> Result<Received> {
    let busy = |_| Error::new(ErrorKind::WouldBlock, "it is still busy with an earlier copy");
    let turn = Arc::clone(&local.receiving).try_lock_owned().map_err(busy)?;
    local.may_have_incoming.store(true, Ordering::Relaxed);
    let log = Arc::clone(&local.log);
    blocking(move || {
        Ok(Received {
            incoming: log.replica().receive_log(extent)?,
            seed: Seed::default(),
            digest: Digest::default(),
            history: Vec::new(),
            turn,
        })
    })
    .await
}

/// Removes what an interrupted copy has left, once the node gets entries and so has no need of it. Runs for as long as
/// the node does.
pub async fn discard_unneeded(local: &Local) -> Result<()> {
    loop {
        let (before, _) = local.log.last();
        sleep(local.config.election_timeout).await;
        if local.log.last().0 != before
            && let Ok(_turn) = local.receiving.try_lock()
            && local.may_have_incoming.swap(false, Ordering::Relaxed)
        {
            let log = Arc::clone(&local.log);
            blocking(move || log.replica().discard_incoming()).await?;
        }
    }
}
