//! openraft's state machine. The store's queues and tables follow the acknowledged offset, so applying only raises that.
//!
//! A snapshot is the acknowledged log itself. So building one is free, and `snapshot.rs` pins the segments when one is sent.

use std::io;
use std::sync::Arc;

use futures::{Stream, TryStreamExt};
use openraft::RaftSnapshotBuilder;
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf};
use tokio::sync::OwnedMutexGuard;

use super::store::{LogStore, to_io};
use crate::Result;
use crate::replication::types::{Content, Digest, Id, LogId, Members, StoredMembership, Types, Witness};
use crate::store::{Incoming, Seed};

/// The files of a snapshot that another node has sent.
#[derive(Debug)]
pub struct Received {
    pub incoming: Incoming,
    pub seed: Seed,
    /// The digest of its last entry.
    pub digest: Digest,
    pub history: Vec<Witness>,
    /// Keeps any other snapshot from being received, until this one has been installed or dropped.
    pub turn: OwnedMutexGuard<()>,
}

#[derive(Debug)]
pub struct Machine {
    store: LogStore,
    applied: SnapshotMetaOf<Types>,
    has_snapshot: bool,
}

impl Machine {
    pub fn new(store: LogStore) -> Result<Self> {
        let last_log_id = store.log().acknowledged()?.map(Into::into);
        let last_membership = store.log().saved(|saved| saved.membership())?;
        Ok(Self {
            store,
            applied: SnapshotMetaOf::<Types> { last_log_id, last_membership },
            has_snapshot: false,
        })
    }

    async fn end_spell(&self, id: Id) -> Result<()> {
        let log = self.store.log();
        let purged = log.saved(|saved| saved.purged_digest.filter(|_| saved.purged == Some(id)));
        let sealed = log.seal(id.index).await?.map(|seal| seal.witness().digest);
        // An earlier release has kept no digest of a purged entry, and its entries have no spell.
        let digest = sealed.or(purged).unwrap_or_default();
        log.save(move |saved| saved.end_spell(Witness { id, digest })).await
    }

    /// A restart must find the membership even if its entry has been purged, so it is saved before it is acknowledged.
    async fn apply_membership(&mut self, id: LogId, members: Members, end: u64) -> Result<()> {
        let log = self.store.log();
        log.await_durable(end).await?;
        log.save(move |saved| (saved.members, saved.members_end) = (Some((id.into(), members)), end)).await?;
        self.applied.last_membership = log.saved(|saved| saved.membership())?;
        Ok(())
    }
}

impl RaftStateMachine<Types> for Machine {
    /// It is `None` for this node's own log.
    type SnapshotData = Option<Received>;
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.applied.last_log_id, self.applied.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let Content::EndsAt(end) = entry.content else {
                return Err(io::Error::other(format!(
                    "entry {entry} is to be applied, and is not in the log"
                )));
            };
            if let Some(before) =
                self.applied.last_log_id.filter(|before| before.leader_id != entry.id.leader_id)
            {
                to_io(self.end_spell(before.into()).await)?;
            }
            if let Some(membership) = &entry.membership {
                to_io(self.apply_membership(entry.id, membership.into(), end).await)?;
            }
            to_io(self.store.log().acknowledge(end).await)?;
            self.applied.last_log_id = Some(entry.id);
            if let Some(responder) = responder {
                responder.send(());
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        self.has_snapshot = true;
        Builder(self.applied.clone())
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<Types>,
        files: Option<Received>,
    ) -> io::Result<()> {
        let ids = meta.last_log_id.zip(*meta.last_membership.log_id());
        let Some((Received { incoming, seed, digest, history, turn }, (last, members_id))) = files.zip(ids)
        else {
            return Err(io::Error::other(
                "a snapshot is to be installed, and lacks its files or its entries",
            ));
        };
        self.store.settle().await?;
        let log = Arc::clone(self.store.log());
        let members = meta.last_membership.membership().into();
        let last = Witness { id: last.into(), digest };
        match to_io(log.seal(last.id.index).await)?.filter(|own| own.id == last.id) {
            Some(own) if own.witness() != last => return to_io(Err(log.divergence(last.id.index))),
            // The entries after it may count towards a majority, and openraft takes them as kept.
            Some(own) => {
                to_io(log.save(|saved| saved.history = history).await)?;
                to_io(self.apply_membership(members_id, members, own.end).await)?;
                to_io(log.acknowledge(own.end).await)?;
            }
            None => to_io(log.install(incoming, seed, last, (members_id.into(), members), history).await)?,
        }
        drop(turn);
        self.applied = meta.clone();
        self.has_snapshot = true;
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Option<Received>>>> {
        Ok(self.has_snapshot.then(|| own_snapshot(&self.applied)))
    }
}

#[derive(Debug)]
pub struct Builder(SnapshotMetaOf<Types>);

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = Option<Received>;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Option<Received>>> {
        Ok(own_snapshot(&self.0))
    }
}

fn own_snapshot(meta: &SnapshotMetaOf<Types>) -> SnapshotOf<Types, Option<Received>> {
    SnapshotOf::<Types, _> { meta: meta.clone(), snapshot: None }
}
