//! The answering end of the link.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::future::{BoxFuture, FutureExt, TryFutureExt, ready};
use openraft::raft::{AppendEntriesRequest, AppendError, TransferLeaderRequest, VoteRequest};
use tokio::io::BufReader;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::cluster::Cluster;
use super::link::wire::{Answer, Hello, PROTOCOL, RaftRequest, RawEntry, Request};
use super::link::{Callers, MAX_FRAME, SMALL_FRAME, Socket, read_frame, write_frame};
use super::types::{Ballot, Content, Entry, Id, blocking};
use super::{agreement, barrier, members, mending, snapshot};
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

const MAX_CONNECTIONS: usize = 256;
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);
/// A caller that has gone without a word holds its connection, and perhaps half a snapshot, for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// A connection is not read from while this many of its requests are open.
const MAX_OPEN: usize = 16;

pub async fn listen(cluster: &Arc<Cluster>, mut callers: Callers) -> Result<()> {
    let mut connections = JoinSet::new();
    while let Some(accepted) = callers.next().await {
        while connections.try_join_next().is_some() {}
        match accepted {
            Ok((stream, address)) if connections.len() < MAX_CONNECTIONS => {
                connections.spawn(serve(Arc::clone(cluster), stream, address));
            }
            Ok(_) => cluster
                .local
                .warn(format_args!("refusing a node: there are {MAX_CONNECTIONS} connections already")),
            Err(cause) => {
                cluster.local.warn(format_args!("cannot accept a connection from a node: {cause}"));
                sleep(Duration::from_millis(10)).await;
            }
        }
    }
    Err(Error::new(ErrorKind::Io, "cannot listen for other nodes"))
}

async fn serve(cluster: Arc<Cluster>, stream: Socket, address: SocketAddr) {
    let served = async {
        let (mut socket, distrusted) =
            timeout(HELLO_TIMEOUT, cluster.local.dialer.sockets().accept(stream)).await??;
        let hello = timeout(HELLO_TIMEOUT, greet(&cluster, &mut socket)).await??;
        tokio::select! {
            answered = answer_all(&cluster, socket, hello.from.and_then(|from| from.cluster)) => answered,
            () = distrusted => Err(io::Error::new(io::ErrorKind::InvalidData, "its certificate is no longer trusted")),
        }
    };
    if let Err(cause) = served.await
        && cause.kind() == io::ErrorKind::InvalidData
    {
        cluster.local.warn(format_args!("closing the replication link from {}: {cause}", address.ip()));
    }
}

async fn greet(cluster: &Cluster, socket: &mut Socket) -> io::Result<Hello> {
    let local = &cluster.local;
    let hello: Hello = read_frame(socket, SMALL_FRAME).await?;
    let id = local.config.id;
    let checked = match (&hello.from, hello.to) {
        _ if hello.protocol != PROTOCOL => Err(Error::invalid(
            "the two ends are of releases that speak different protocols; upgrade the older one",
        )),
        (_, Some(to)) if to != id => {
            Err(Error::invalid(format!("the node at {} is {id}, not {to}", local.address)))
        }
        (Some(from), _) => local.meet(from),
        (None, _) => Ok(()),
    };
    write_frame(socket, &checked.clone().map_or_else(Answer::from, |()| Answer::Welcome(local.identity())))
        .await?;
    checked.map(|()| hello).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// Appends are started as they come, so that one sync can cover several. All answers go out in order.
async fn answer_all(cluster: &Arc<Cluster>, socket: Socket, callers_cluster: Option<u64>) -> io::Result<()> {
    let (input, mut output) = tokio::io::split(socket);
    let (started, mut open) = mpsc::channel::<BoxFuture<'_, Result<Answer>>>(MAX_OPEN);
    let read = async {
        let mut input = BufReader::new(input);
        let mut snapshot = None;
        let limit = if callers_cluster.is_some() { MAX_FRAME } else { SMALL_FRAME };
        loop {
            let answer = match timeout(IDLE_TIMEOUT, read_frame(&mut input, limit)).await?? {
                Request::Status => ready(Ok(Answer::Status(cluster.status()))).boxed(),
                Request::Change(change) => ready(members::change(cluster, change).await).boxed(),
                Request::Report => ready(Ok(Answer::Report(cluster.report()))).boxed(),
                Request::Barrier => {
                    start(barrier::confirmed_end(cluster).map_ok(Answer::Offset).boxed()).await
                }
                Request::Bytes { from } => {
                    ready(read_for_mending(cluster, callers_cluster, from).await).boxed()
                }
                Request::Raft(request) => match check(cluster, callers_cluster, &request).map(|()| request) {
                    Err(error) => ready(Err(error)).boxed(),
                    Ok(RaftRequest::Snapshot(part)) => {
                        ready(snapshot::receive(cluster, &mut snapshot, part).await).boxed()
                    }
                    Ok(request) => start(answer_raft(cluster, request).boxed()).await,
                },
            };
            started.send(answer).await.map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
    };
    let write = async {
        while let Some(answer) = open.recv().await {
            write_frame(&mut output, &answer.await.unwrap_or_else(Answer::from)).await?;
        }
        Ok(())
    };
    tokio::select! {
        ended = read => ended,
        ended = write => ended,
    }
}

/// Polls an answer once, which hands its request to Raft. So Raft gets the requests in their order.
async fn start(mut answer: BoxFuture<'_, Result<Answer>>) -> BoxFuture<'_, Result<Answer>> {
    let first = std::future::poll_fn(|context| answer.as_mut().poll(context).into());
    match tokio::task::unconstrained(first).await {
        std::task::Poll::Ready(answered) => ready(answered).boxed(),
        std::task::Poll::Pending => answer,
    }
}

fn check_caller(cluster: &Cluster, callers_cluster: Option<u64>) -> Result<()> {
    let own_cluster = cluster.local.cluster_id();
    if own_cluster.is_none() {
        return Err(Error::not_leader(None, "it has not been admitted to the cluster yet"));
    }
    if own_cluster != callers_cluster {
        return Err(Error::invalid("only a node of the same cluster may ask that"));
    }
    match cluster.local.divergence.get() {
        Some(_) => Err(Error::not_leader(None, "its log has diverged from the leader's")),
        None => Ok(()),
    }
}

/// Fails unless this node may help the caller.
fn check(cluster: &Cluster, callers_cluster: Option<u64>, request: &RaftRequest) -> Result<()> {
    check_caller(cluster, callers_cluster)?;
    let local = &cluster.local;
    let (admitted_by, must_reach) = local.log.saved(|saved| (saved.admitted_by, saved.must_reach()));
    let refusal = match request {
        RaftRequest::Append { vote, .. } if admitted_by.is_some_and(|by| !vote.covers(by)) => {
            "it was admitted by a later leader"
        }
        RaftRequest::Vote { last, .. } if *last < must_reach => {
            "it may have had entries that the caller lacks"
        }
        RaftRequest::TakeLead { to, .. } if *to == local.config.id && !local.may_lead() => {
            "it cannot lead now"
        }
        _ => return Ok(()),
    };
    Err(Error::not_leader(None, refusal))
}

async fn read_for_mending(cluster: &Cluster, callers_cluster: Option<u64>, from: u64) -> Result<Answer> {
    check_caller(cluster, callers_cluster)?;
    let log = Arc::clone(&cluster.local.log);
    Ok(Answer::Bytes(
        blocking(move || log.replica().read_for_mending(from, mending::MAX_PIECE)).await?.into(),
    ))
}

async fn answer_raft(cluster: &Cluster, request: RaftRequest) -> Result<Answer> {
    let raft = &cluster.raft;
    let answer = match request {
        RaftRequest::Append { vote, previous, previous_digest, committed, entries } => {
            let local = &cluster.local;
            let theirs = entries.iter().map(|entry| (entry.id, Some(entry.digest)));
            for (id, digest) in previous.map(|id| (id, previous_digest)).into_iter().chain(theirs) {
                if let Err(error) = agreement::check_entry(&local.log, vote, id, digest) {
                    return Err(local.divergence.get_or_init(|| error).clone());
                }
            }
            append(cluster, vote, previous, committed, entries).await?
        }
        RaftRequest::Vote { vote, last, is_trial, handed_over_by } => {
            let request = VoteRequest {
                vote: vote.into(),
                last_log_id: last.map(Into::into),
                leadership_transfer_from: handed_over_by.map(Into::into),
            };
            let answer = if is_trial { raft.pre_vote(request).await } else { raft.vote(request).await };
            answer.ok().map(|answer| Answer::Vote {
                vote: answer.vote.into(),
                last: answer.last_log_id.map(Into::into),
                is_granted: answer.vote_granted,
                witnesses: agreement::witnesses(&cluster.local.log),
            })
        }
        RaftRequest::TakeLead { vote, to, last } => {
            let request = TransferLeaderRequest::new(vote.into(), to, last.map(Into::into));
            raft.handle_transfer_leader(request).await.ok().map(|_| Answer::Done)
        }
        RaftRequest::Snapshot(_) => None,
    };
    answer.ok_or_else(Error::closed)
}

/// `None` if Raft has stopped.
async fn append(
    cluster: &Cluster,
    vote: Ballot,
    previous: Option<Id>,
    committed: Option<Id>,
    entries: Vec<RawEntry>,
) -> Result<Option<Answer>> {
    let mut last = previous;
    for entry in &entries {
        if Some(entry.id) < last
            || Some(entry.id.index) != last.map_or(Some(0), |last| last.index.checked_add(1))
        {
            return Err(Error::invalid("the entries are not in order"));
        }
        last = Some(entry.id);
    }
    if !vote.is_granted || last.is_some_and(|last| !vote.covers(last)) {
        return Err(Error::invalid("the entries are ahead of their sender"));
    }
    let entry = |RawEntry { id, members, start, bytes, digest }| {
        let membership = members.map(TryInto::try_into).transpose()?;
        Ok(Entry { id: id.into(), membership, content: Content::Raw { start, bytes, digest } })
    };
    let request = AppendEntriesRequest {
        vote: vote.into(),
        prev_log_id: previous.map(Into::into),
        entries: entries.into_iter().map(entry).collect::<Result<_>>()?,
        leader_commit: committed.map(Into::into),
    };
    if cluster.local.log.saved(|saved| saved.vote == Some(vote)) {
        *lock(&cluster.local.followed_at) = Some(Instant::now());
    }
    Ok(match cluster.raft.append_entries(request).await {
        Ok(Ok(matched)) => Some(Answer::Matches(matched.map(Into::into))),
        Ok(Err(AppendError::Conflict { log_id, hint: _ })) => Some(Answer::Lacks(log_id.into())),
        Ok(Err(AppendError::HigherVote(vote))) => Some(Answer::HasVoted(vote.into())),
        Err(_) => None,
    })
}
