//! openraft's interface to the other nodes.

use std::iter;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::{FutureExt, Stream, StreamExt, stream};
use openraft::base::{BoxFuture, BoxStream};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::SnapshotOf;
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};
use tokio::time::timeout;

use super::cluster::Local;
use super::link::Connection;
use super::link::wire::{Answer, RaftRequest, RawEntry, Request};
use super::storage::Received;
use super::types::{Content, Entry, Id, Types, Vote};
use super::{agreement, snapshot};
use crate::{Error, ErrorKind, Result};

/// How many requests to append may be under way to one node.
const WINDOW: usize = 8;
/// A follower may learn of a commit this much later, with the next entries.
const COMMIT_WAIT: Duration = Duration::from_millis(1);
/// A request gets one more second for each of this many bytes in it.
const SLOWEST_BYTES_PER_SECOND: u64 = 256 << 10;

pub struct Network(pub Arc<Local>);

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, id: u64, node: &BasicNode) -> Peer {
        Peer { local: Arc::clone(&self.0), id, address: node.addr.clone(), connection: None }
    }
}

/// One way to another node. Appends, heartbeats, votes and snapshots each have their own.
pub struct Peer {
    local: Arc<Local>,
    id: u64,
    address: String,
    connection: Option<Connection>,
}

impl Peer {
    async fn connect(&mut self) -> Result<&Connection> {
        let connection = match self.connection.take().filter(|connection| !connection.is_broken()) {
            Some(connection) => connection,
            None => {
                self.local.dial(self.id, &self.address).await.inspect_err(|error| self.local.warn(error))?.0
            }
        };
        Ok(self.connection.insert(connection))
    }

    fn patience(&self) -> Duration {
        self.local.config.election_timeout * 8
    }

    async fn call(&mut self, request: RaftRequest) -> Result<Answer, RPCError<Types>> {
        let patience = self.patience();
        let connection = self.connect().await.map_err(unreachable)?;
        Ok(connection.call(Request::Raft(request), patience).await.map_err(unreachable)?)
    }

    async fn ask_for_vote(
        &mut self,
        request: VoteRequest<Types>,
        is_trial: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let request = RaftRequest::Vote {
            vote: request.vote.into(),
            last: request.last_log_id.map(Into::into),
            is_trial,
            handed_over_by: request.leadership_transfer_from.map(Into::into),
        };
        match self.call(request).await? {
            Answer::Vote { vote, last, is_granted, witnesses } => {
                if is_granted && !agreement::accepts_voter(&self.local.log, witnesses) {
                    let text = format!("the logs of this node and of node {} have diverged", self.id);
                    self.local.warn(&text);
                    return Err(unreachable(Error::new(ErrorKind::Conflict, text)).into());
                }
                Ok(VoteResponse::new(Vote::from(vote), last.map(Into::into), is_granted))
            }
            other => Err(unreachable(other.into_error()).into()),
        }
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = Option<Received>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _option: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let (request, _) = append_request(&self.local, request).map_err(unreachable)?;
        appended(self.call(request).await?)
    }

    fn stream_append<'a, S>(
        &'a mut self,
        requests: S,
        _option: RPCOption,
    ) -> BoxFuture<'a, Result<BoxStream<'a, Result<AppendResult<Types>, RPCError<Types>>>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        Box::pin(async move {
            let patience = self.patience();
            let local = Arc::clone(&self.local);
            let connection = self.connect().await.map_err(unreachable)?;
            let sender = Arc::clone(&local);
            let calls = without_needless_commits(requests).map(move |request| {
                let last_index = request.entries.last().map(|last| last.id.index);
                let call = append_request(&sender, request).map(|(request, len)| {
                    let patience = patience + Duration::from_secs(len / SLOWEST_BYTES_PER_SECOND);
                    connection.call(Request::Raft(request), patience)
                });
                async move { call?.await }.map(move |answer| (answer, last_index))
            });
            let answers = calls.buffered(WINDOW).map(move |(answer, last_index)| {
                if last_index.is_some_and(|index| index < local.sends_after.load(Ordering::Relaxed)) {
                    return Err(
                        unreachable(Error::new(ErrorKind::OutOfRange, "it is behind retention")).into()
                    );
                }
                appended(answer.map_err(unreachable)?)
            });
            Ok(Box::pin(answers) as BoxStream<'a, _>)
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(request, false).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(request, true).await
    }

    /// It sends the log as it is now, which reaches at least as far as the snapshot that it is given.
    async fn full_snapshot(
        &mut self,
        vote: Vote,
        _snapshot: SnapshotOf<Types, Option<Received>>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let send = async {
            let (connection, _) = self.local.dial(self.id, &self.address).await?;
            snapshot::send(&self.local, &connection, vote.into()).await
        };
        let sent = tokio::select! {
            closed = cancel => return Err(closed.into()),
            sent = send => sent,
        };
        let report = |error: &Error| {
            self.local.warn(format_args!("cannot copy the log to node {} for now: {error}", self.id))
        };
        Ok(SnapshotResponse::new(sent.inspect_err(report).map_err(unreachable)?.into()))
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let vote = (*request.from_leader()).into();
        let last = request.last_log_id().copied().map(Into::into);
        match self.call(RaftRequest::TakeLead { vote, to: *request.to_node_id(), last }).await? {
            Answer::Done => Ok(Ok(())),
            other => Err(unreachable(other.into_error()).into()),
        }
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(iter::repeat(self.local.config.election_timeout / 5)))
    }
}

/// Leaves out a request that only tells of a commit, if the next comes soon and tells of that too. With one append after
/// another, those would be half of all.
fn without_needless_commits(
    requests: impl Stream<Item = AppendEntriesRequest<Types>> + Unpin,
) -> impl Stream<Item = AppendEntriesRequest<Types>> {
    stream::unfold(requests.fuse(), async |mut requests| {
        let mut request = requests.next().await?;
        if request.entries.is_empty()
            && let Ok(Some(next)) = timeout(COMMIT_WAIT, requests.next()).await
        {
            request = next;
        }
        Some((request, requests))
    })
}

/// Also returns how many bytes of log it has.
fn append_request(local: &Local, request: AppendEntriesRequest<Types>) -> Result<(RaftRequest, u64)> {
    let raw = |entry: Entry| {
        let Content::Raw { start, bytes, digest } = entry.content else {
            return Err(Error::invalid(format!("entry {} is to be sent, and lacks its bytes", entry.id)));
        };
        let members = entry.membership.as_ref().map(Into::into);
        Ok(RawEntry { id: entry.id.into(), members, start, bytes, digest })
    };
    let entries: Vec<RawEntry> = request.entries.into_iter().map(raw).collect::<Result<_>>()?;
    let len = entries.iter().map(|entry| entry.bytes.len() as u64).sum();
    let previous: Option<Id> = request.prev_log_id.map(Into::into);
    let own = previous.and_then(|previous| local.log.witness(previous.index));
    let previous_digest = own.filter(|(own, _)| Some(own.id) == previous).map(|(own, _)| own.digest);
    let committed = request.leader_commit.map(Into::into);
    Ok((
        RaftRequest::Append { vote: request.vote.into(), previous, previous_digest, committed, entries },
        len,
    ))
}

fn appended(answer: Answer) -> Result<AppendResult<Types>, RPCError<Types>> {
    match answer {
        Answer::Matches(last) => Ok(Ok(last.map(Into::into))),
        Answer::Lacks(id) => Ok(Err(AppendError::Conflict { log_id: id.into(), hint: None })),
        Answer::HasVoted(vote) => Ok(Err(AppendError::HigherVote(vote.into()))),
        other => Err(unreachable(other.into_error()).into()),
    }
}

fn unreachable(error: Error) -> Unreachable<Types> {
    Unreachable::new(&error)
}
