//! The public handle to one node, and the thread on which its tasks run.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use openraft::SnapshotPolicy;
use tokio_util::sync::CancellationToken;

use super::clock::ClusterClock;
use super::cluster::{Cluster, Lead, Local, Raft};
use super::config::Config;
use super::link::{Callers, Dialer};
use super::network::Network;
use super::status::{Leadership, Status};
use super::storage::{LogStore, Machine, RaftLog, doubt};
use super::{barrier, duties, joining, listener, members, mending, reports, snapshot};
use crate::clock::Clock;
use crate::io::Process;
use crate::sync::{Stoppable, any_of, deadline_after, lock};
use crate::{Error, ErrorKind, LogOffset, Options, Result, Store};

/// A node that needs damaged bytes waits for this many election timeouts. If no other has mended them by then, it stops.
const MENDING_TIMEOUTS: u32 = 20;

/// One node of a cluster. It is cheap to clone.
///
/// Dropping the last clone closes it as [`close`](Self::close) does, but can only log an error.
#[derive(Clone)]
pub struct Node(Arc<Inner>);

struct Inner {
    cluster: Arc<Cluster>,
    stopping: CancellationToken,
    phase: Mutex<Phase>,
    process: Process,
}

enum Phase {
    Running(JoinHandle<Result<()>>),
    Closed(Result<()>),
}

impl Node {
    /// Opens the store in `dir`, and starts the node's thread. It does not wait for the others.
    ///
    /// An empty directory joins the cluster of its peers, or forms one with them. A lone store becomes the first node
    /// of a new cluster, if the peers' directories are empty. All nodes need the same segment size.
    ///
    /// A node whose files are damaged gets their bytes from the others, and votes for no node that may lack them.
    /// If the node cannot go on, such as after a failed sync, its store fails with the reason.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a bad setting, for the directory of another node, or for an
    /// address beyond loopback with neither [`Config::tls`] nor [`Config::insecure`].
    /// [`Io`](ErrorKind::Io) if its address cannot be listened on. Otherwise as [`Replica::open`](crate::Replica::open).
    pub fn start(dir: impl AsRef<Path>, options: Options, config: Config) -> Result<Self> {
        let dir = dir.as_ref();
        match Self::start_once(dir, options.clone(), config.clone()) {
            Err(damage) if damage.kind() == ErrorKind::Damaged => {
                doubt::set_log_aside(dir, &options, config.id, config.peers.len() > 1, damage)?;
                Self::start_once(dir, options, config)
            }
            started => started,
        }
    }

    fn start_once(dir: &Path, mut options: Options, config: Config) -> Result<Self> {
        let address = config.validate()?.to_owned();
        let dialer = Dialer::new(Arc::clone(&config.carrier), config.tls.as_ref())?;
        let listener = listen(&config, &address)?;
        let clock = Arc::new(ClusterClock::new(options.clock));
        options.clock = Clock::new(clock.clone());
        let log = RaftLog::open(dir, options, config.id)?;
        let local = Arc::new(Local::new(config, address, log, dialer, clock));
        share_settings(&local);

        let stopping = CancellationToken::new();
        let (started, start) = mpsc::channel();
        let thread_stopping = stopping.clone();
        let life = move || live(&local, listener, &thread_stopping, &started);
        let thread = thread::Builder::new().name("ul-replicate".into()).spawn(life).map_err(cannot_start)?;
        match start.recv() {
            Ok(cluster) => {
                let phase = Mutex::new(Phase::Running(thread));
                Ok(Self(Arc::new(Inner { cluster, stopping, phase, process: Process::current() })))
            }
            // The thread ended before it was ready, and its result says why.
            Err(_) => Err(join(thread).err().unwrap_or_else(Error::closed)),
        }
    }

    /// The store, with the same calls as a lone one. Unless this node leads, those that append fail with
    /// [`NotLeader`](ErrorKind::NotLeader). A follower's readers may be a moment behind the leader's.
    pub fn store(&self) -> &Store {
        self.0.cluster.local.log.replica().store()
    }

    /// What this node knows of its cluster.
    pub fn status(&self) -> Status {
        self.0.cluster.status()
    }

    /// Blocks until this node's readers see all that any node had acknowledged before the call, and returns a log
    /// offset that covers that. It takes a round trip from the leader to a majority, and one more on a follower.
    ///
    /// # Errors
    /// [`NotLeader`](ErrorKind::NotLeader) when the time runs out. [`Failed`](ErrorKind::Failed) or
    /// [`Closed`](ErrorKind::Closed) if the node has stopped.
    pub fn read_barrier(&self, timeout: Duration) -> Result<LogOffset> {
        futures::executor::block_on(tokio::task::unconstrained(self.read_barrier_async(timeout)))
    }

    /// As [`read_barrier`](Self::read_barrier), awaited on any executor.
    ///
    /// # Errors
    /// As `read_barrier`.
    pub async fn read_barrier_async(&self, timeout: Duration) -> Result<LogOffset> {
        let passed = self.on_thread(|cluster| async move {
            let passed = tokio::time::timeout(timeout, barrier::pass(&cluster)).await;
            passed.unwrap_or_else(|_| {
                Err(Error::not_leader(
                    None,
                    "no leader has confirmed in time that this node has all that is acknowledged",
                ))
            })
        });
        passed.await.map(LogOffset)
    }

    /// The cluster's time in Unix milliseconds, which is the median of the nodes' clocks. Store times, timed messages and
    /// retention go by it, so give [`Message::deliver_at_ms`](crate::Message::deliver_at_ms) a time that is based on it.
    pub fn now_ms(&self) -> i64 {
        self.store().options().clock.now_ms()
    }

    /// Who takes appends, as far as this node knows now.
    pub fn leadership(&self) -> Leadership {
        *lock(&self.0.cluster.local.leadership)
    }

    /// Blocks until the [leadership](Self::leadership) has changed since `known`, even if it has changed back, or until
    /// the time runs out. Returns what it is then.
    ///
    /// # Errors
    /// [`Failed`](ErrorKind::Failed) or [`Closed`](ErrorKind::Closed) if the node has stopped.
    pub fn wait_for_change(&self, known: Leadership, timeout: Duration) -> Result<Leadership> {
        self.store().check_writable()?;
        self.0.cluster.local.lead_changes.wait(known.changes + 1, deadline_after(timeout));
        self.store().check_writable().map(|()| self.leadership())
    }

    /// As [`wait_for_change`](Self::wait_for_change), awaited on any executor, and for as long as it takes.
    ///
    /// # Errors
    /// As `wait_for_change`.
    pub async fn wait_for_change_async(&self, known: Leadership) -> Result<Leadership> {
        self.store().check_writable()?;
        any_of([(&self.0.cluster.local.lead_changes, known.changes + 1)]).await;
        self.store().check_writable().map(|()| self.leadership())
    }

    /// Blocks until this node knows of a leader that takes appends, and returns its id.
    ///
    /// # Errors
    /// [`NotLeader`](ErrorKind::NotLeader), with the reason, when the time runs out. [`Failed`](ErrorKind::Failed) or
    /// [`Closed`](ErrorKind::Closed) if the node has stopped.
    pub fn wait_for_leader(&self, timeout: Duration) -> Result<u64> {
        const POLL_INTERVAL: Duration = Duration::from_millis(5);
        let local = &self.0.cluster.local;
        let deadline = deadline_after(timeout);
        loop {
            local.log.replica().store().check_writable()?;
            let problem = match local.lead.borrow().clone() {
                Lead::Here { .. } => return Ok(local.config.id),
                Lead::There { node } => return Ok(node),
                Lead::Nowhere(problem) => problem,
            };
            if deadline.is_some_and(|deadline| deadline <= std::time::Instant::now()) {
                return Err(Error::not_leader(None, problem));
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Has the files of [`Config::tls`] read again now, and returns at once. The node also does that by itself, within a
    /// few seconds of a change.
    pub fn reload_certificates(&self) {
        self.0.cluster.local.dialer.sockets().reload();
    }

    /// Hands over the lead if this node has it, stops the node's thread and closes the store, for all clones.
    ///
    /// # Errors
    /// Whatever has stopped the node earlier. Otherwise as [`Store::close`].
    pub fn close(&self) -> Result<()> {
        self.0.close()
    }

    /// What the node's server shares with it.
    #[cfg(any(test, feature = "server"))]
    pub(crate) fn local(&self) -> &Local {
        &self.0.cluster.local
    }

    /// Has another node lead, if this one does.
    #[cfg(feature = "server")]
    pub(crate) async fn hand_over(&self) -> Result<()> {
        self.on_thread(|cluster| async move { members::hand_over_if_leading(&cluster).await }).await
    }

    async fn on_thread<T, Task>(&self, task: impl FnOnce(Arc<Cluster>) -> Task) -> Result<T>
    where
        T: Send + 'static,
        Task: Future<Output = Result<T>> + Send + 'static,
    {
        self.store().check_writable()?;
        let outcome = self.0.cluster.runtime.spawn(task(Arc::clone(&self.0.cluster))).await;
        outcome.unwrap_or_else(|_| self.store().check_writable().and(Err(Error::closed())))
    }
}

impl Inner {
    fn close(&self) -> Result<()> {
        self.process.check()?;
        self.stopping.cancel();
        let mut phase = lock(&self.phase);
        let result = match std::mem::replace(&mut *phase, Phase::Closed(Ok(()))) {
            Phase::Running(thread) => join(thread),
            Phase::Closed(result) => result,
        };
        *phase = Phase::Closed(result.clone());
        result
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // A forked child has no thread to join.
            return std::mem::forget(std::mem::replace(&mut self.phase, Mutex::new(Phase::Closed(Ok(())))));
        }
        self.stopping.cancel();
        // The node's thread may run a waker that holds the last handle, and it cannot join itself.
        let is_others = |thread: &JoinHandle<_>| thread.thread().id() != thread::current().id();
        let must_join = matches!(&*lock(&self.phase), Phase::Running(thread) if is_others(thread));
        if must_join && let Err(error) = self.close() {
            tracing::error!("the node did not stop cleanly: {error}");
        }
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node")
            .field("id", &self.0.cluster.local.config.id)
            .field("store", self.store())
            .finish()
    }
}

fn listen(config: &Config, address: &str) -> Result<Callers> {
    let address = config.listen.map_or_else(|| address.to_owned(), |listen| listen.to_string());
    let failure =
        |cause| Error::new(ErrorKind::Io, format!("cannot listen for other nodes on {address}: {cause}"));
    let resolved: Vec<SocketAddr> = address.to_socket_addrs().map_err(failure)?.collect();
    let is_local = resolved.iter().all(|address| address.ip().to_canonical().is_loopback());
    if !is_local && config.tls.is_none() && !config.insecure {
        return Err(Error::invalid(format!(
            "anyone who can reach {address} could read and change the whole log; give the nodes certificates with \
             --peer-cert, or --insecure if the network lets in only them"
        )));
    }
    config.carrier.listen(&resolved).map_err(failure)
}

/// The leader's settings are the ones that count, so these should not differ.
fn share_settings(local: &Local) {
    let options = local.log.replica().store().options();
    local.share_setting("--election-timeout", local.config.election_timeout);
    local.share_setting("--max-message-size", options.max_message_size);
    local.share_setting("--retention-age", options.retention_age);
    local.share_setting("--retention-size", options.retention_bytes);
    local.share_setting("--retention-consumed", options.retention_consumed);
    local.share_setting("--segment-age", options.segment_age);
    local.share_setting("--delete-when-full", options.delete_when_full);
}

/// The node's thread. However it ends, the store is then closed, so that nobody waits for ever.
fn live(
    local: &Arc<Local>,
    listener: Callers,
    stopping: &CancellationToken,
    started: &mpsc::Sender<Arc<Cluster>>,
) -> Result<()> {
    let replica = local.log.replica();
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().thread_name("ul-replicate-io").build();
    let runtime = runtime.map_err(cannot_start)?;
    let life = std::panic::AssertUnwindSafe(|| runtime.block_on(run(local, listener, stopping, started)));
    let outcome = std::panic::catch_unwind(life).unwrap_or_else(|_| Err(panicked()));
    replica.give_up_lead(Error::closed());
    // This waits for a truncation that is under way.
    drop(runtime);
    if let Err(error) = &outcome
        && error.kind() != ErrorKind::Closed
    {
        replica.log().offsets.fail(error.clone());
    }
    let closed = replica.store().close();
    local.announce(Lead::Nowhere("this node has stopped".into()), 0);
    local.lead_changes.close();
    outcome.or_else(|error| if error.kind() == ErrorKind::Closed { Ok(()) } else { Err(error) }).and(closed)
}

async fn run(
    local: &Arc<Local>,
    listener: Callers,
    stopping: &CancellationToken,
    started: &mpsc::Sender<Arc<Cluster>>,
) -> Result<()> {
    let store = LogStore::new(Arc::clone(&local.log));
    let machine = Machine::new(store.clone())?;
    let settings = Arc::new(raft_settings(local.config.election_timeout));
    let raft = Raft::new(local.config.id, settings, Network(Arc::clone(local)), store, machine).await;
    let raft =
        raft.map_err(|cause| local.log.damage.get().cloned().unwrap_or_else(|| cannot_start(cause)))?;
    local.log.mending_patience.get_or_init(|| local.config.election_timeout * MENDING_TIMEOUTS);
    let runtime = tokio::runtime::Handle::current();
    let cluster = Arc::new(Cluster { local: Arc::clone(local), raft, runtime });
    // `start` is waiting for this.
    let _ = started.send(Arc::clone(&cluster));

    let work = async {
        tokio::try_join!(
            listener::listen(&cluster, listener),
            joining::join(&cluster),
            duties::follow_role(&cluster),
            duties::propose(&cluster),
            duties::purge(&cluster),
            duties::tend_members(&cluster),
            duties::watch_disk(&cluster),
            super::events::log_changes(&cluster),
            reports::gather(&cluster),
            mending::scrub(&cluster),
            mending::mend_suspects(&cluster),
            snapshot::discard_unneeded(local),
        )
    };
    let stop = async {
        stopping.cancelled().await;
        if let Err(error) = members::hand_over_if_leading(&cluster).await {
            tracing::debug!("the lead is not handed over: {error}");
        }
    };
    tokio::select! {
        failed = work => failed.map(drop),
        () = stop => Ok(()),
    }
}

fn raft_settings(election_timeout: Duration) -> openraft::Config {
    let timeout_ms = election_timeout.as_millis() as u64;
    openraft::Config {
        heartbeat_interval: timeout_ms / 5,
        election_timeout_min: timeout_ms * 3 / 5,
        election_timeout_max: timeout_ms,
        // `duties::follow_role` turns this on.
        enable_elect: false,
        // A node that was cut off must not depose a leader when it is back.
        enable_pre_vote: Some(true),
        // A leader that can send and not receive must fall silent, so that the others elect a new one.
        quorum_loss_probe_interval: Some(timeout_ms * 4),
        // A leader may have sent entries that its own disk has lost, so after a restart it needs a new term.
        enable_leader_restore: Some(false),
        // A node that has been wiped and admitted again has less than it had.
        allow_log_reversion: Some(true),
        broadcast_submitted_on_append: Some(true),
        // Requests wait there with their bytes while the disk is slow.
        api_channel_size: Some(256),
        // Only retention purges, and `snapshot.rs` has its own timeouts.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        ..openraft::Config::default()
    }
}

fn join(thread: JoinHandle<Result<()>>) -> Result<()> {
    thread.join().unwrap_or_else(|_| Err(panicked()))
}

fn panicked() -> Error {
    Error::new(ErrorKind::Failed, "the replication thread panicked")
}

fn cannot_start(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot start replication: {cause}"))
}
