//! The commit log as openraft's log.

use std::io;
use std::path::Path;
use std::sync::Arc;

use futures::{Stream, TryStreamExt};
use openraft::entry::RaftEntry;
use openraft::impls::leader_id_adv::LeaderId;
use openraft::storage::{EntryResponder, RaftLogStorage, RaftLogStorageExt, RaftStateMachine};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf};
use openraft::{RaftLogReader, RaftSnapshotBuilder, StorageError};
use tempfile::{TempDir, tempdir};

use super::support::*;
use crate::replication::storage::{LogStore, Machine, RaftLog, Received};
use crate::replication::types::{Content, Entry, LogId, Membership, StoredMembership, Types};
use crate::{Message, Options, WritePath};

fn open(dir: &Path, options: Options) -> (LogStore, Machine) {
    let store = LogStore::new(RaftLog::open(dir, Options { skips_syncs: true, ..options }, 1).unwrap());
    (store.clone(), Machine::new(store).unwrap())
}

fn id(index: u64) -> LogId {
    LogId::new(LeaderId { term: 1 + index / 100, node_id: 1 }, index)
}

struct Builder;

impl StoreBuilder<Types, LogStore, InMemory, Directory> for Builder {
    async fn build(&self) -> Result<(Directory, LogStore, InMemory), StorageError<Types>> {
        let dir = tempdir().unwrap();
        let (store, _) = open(dir.path(), tiny());
        Ok((
            Directory { store: store.log().replica().store().clone(), _dir: dir },
            store,
            InMemory::default(),
        ))
    }
}

/// The suite applies entries that are in no log, which the real machine refuses.
#[derive(Clone, Default)]
struct InMemory {
    applied: SnapshotMetaOf<Types>,
    has_snapshot: bool,
}

impl RaftStateMachine<Types> for InMemory {
    type SnapshotData = ();
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.applied.last_log_id, self.applied.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            self.applied.last_log_id = Some(entry.id);
            if let Some(membership) = entry.membership {
                self.applied.last_membership = StoredMembership::new(Some(entry.id), membership);
            }
            responder.into_iter().for_each(|responder| responder.send(()));
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.has_snapshot = true;
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMetaOf<Types>, (): ()) -> io::Result<()> {
        *self = Self { applied: meta.clone(), has_snapshot: true };
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, ()>>> {
        Ok(Some(self.build_snapshot().await?).filter(|_| self.has_snapshot))
    }
}

impl RaftSnapshotBuilder<Types> for InMemory {
    type SnapshotData = ();

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, ()>> {
        Ok(SnapshotOf::<Types, ()> { meta: self.applied.clone(), snapshot: () })
    }
}

/// Closes the store before its directory goes.
struct Directory {
    store: crate::Store,
    _dir: TempDir,
}

impl Drop for Directory {
    fn drop(&mut self) {
        self.store.close().unwrap();
    }
}

#[tokio::test]
async fn openrafts_own_suite_passes() {
    Suite::test_all(Builder).await.unwrap();
}

/// The leaders differ in the length of their records, and the follower in how its bytes reach the file.
#[tokio::test]
async fn every_entry_is_found_and_copied_after_restarts_and_purges() {
    let (first, second) = (tempdir().unwrap(), tempdir().unwrap());
    let (mut follower, _) = open(second.path(), tiny().write_path(WritePath::Staged));
    for (round, host) in (0..).zip(["127.0.0.1:1", "[::1]:1", "127.0.0.1:1"]) {
        let (mut store, mut machine) = open(first.path(), tiny().store_host(host.parse().unwrap()));
        let log = store.log().clone();
        let last = (round * 100_u64).checked_sub(1);
        assert_eq!(store.get_log_state().await.unwrap().last_log_id, last.map(id));
        assert_eq!(machine.applied_state().await.unwrap().0, last.map(|last| id(last - 9)));

        log.replica().lead(true);
        for index in round * 100..(round + 1) * 100 {
            for _ in 0..index % 3 {
                drop(log.replica().store().append(Message::new("t", &[7; 300])).unwrap());
            }
            store.blocking_append([Entry::new_blank(id(index))]).await.unwrap();
        }
        let end = (round + 1) * 100;
        while let next = follower.log().last().0.map_or(0, |last| last.index + 1)
            && next < end
        {
            let entries = store.limited_get_log_entries(next, end.min(next + 17)).await.unwrap();
            follower.blocking_append(entries).await.unwrap();
        }
        let ends = |entries: Vec<Entry>| -> Vec<(LogId, u64)> {
            entries
                .iter()
                .map(|it| if let Content::EndsAt(end) = it.content { (it.id, end) } else { panic!() })
                .collect()
        };
        let all = ends(follower.try_get_log_entries(..).await.unwrap());
        assert!(all.iter().map(|(id, _)| *id).eq((0..end).map(id)));
        for index in round * 40..end {
            assert_eq!(ends(store.try_get_log_entries(index..=index).await.unwrap()), [all[index as usize]]);
        }

        log.acknowledge(all[end as usize - 10].1).await.unwrap();
        assert_eq!(log.replica().store().trim_before(log.replica().end()).unwrap().segments, 0);
        store.purge(id(round * 40 + 39)).await.unwrap();
        let base = all[round as usize * 40 + 39].1;
        eventually("retention goes on", || {
            log.replica().store().stats().min_offset.0 == base - base % SEGMENT
        });
        log.replica().store().close().unwrap();
    }
}

#[tokio::test]
async fn a_snapshot_of_entries_that_the_log_has_keeps_those_after_it() {
    let dirs = [tempdir().unwrap(), tempdir().unwrap()];
    let (mut leader, _) = open(dirs[0].path(), tiny());
    let (mut follower, mut machine) = open(dirs[1].path(), tiny());
    leader.blocking_append((0..9).map(|index| Entry::new_blank(id(index)))).await.unwrap();
    follower.blocking_append(leader.limited_get_log_entries(0, 9).await.unwrap()).await.unwrap();
    let seal = leader.log().seal(7).await.unwrap().unwrap();
    let (end, digest) = (seal.end, seal.witness().digest);
    leader.log().acknowledge(end).await.unwrap();

    let outgoing = leader.log().replica().send_log().unwrap();
    let mut incoming = follower.log().replica().receive_log(outgoing.extent).unwrap();
    copy_part(&outgoing, &mut incoming, usize::MAX);
    incoming.finish(end).unwrap();
    let turn = Arc::new(tokio::sync::Mutex::new(())).lock_owned().await;
    let last_membership =
        StoredMembership::new(Some(id(0)), Membership::new_with_defaults(vec![[1].into()], []));
    let meta = SnapshotMetaOf::<Types> { last_log_id: Some(id(7)), last_membership };
    machine
        .install_snapshot(
            &meta,
            Some(Received { incoming, seed: outgoing.seed, digest, history: vec![], turn }),
        )
        .await
        .unwrap();

    assert_eq!(follower.get_log_state().await.unwrap().last_log_id, Some(id(8)));
    assert_eq!(follower.log().acknowledged().unwrap(), Some(id(7).into()));
    for store in [leader, follower] {
        store.log().replica().store().close().unwrap();
    }
}
