//! The public handle to one node, and the thread on which its tasks run.

use std::fmt;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use openraft::SnapshotPolicy;
use tokio_util::sync::CancellationToken;

use super::cluster::{Cluster, Lead, Local, Raft};
use super::config::Config;
use super::link::Dialer;
use super::network::Network;
use super::status::Status;
use super::storage::{LogStore, Machine, RaftLog};
use super::{duties, joining, listener, members};
use crate::io::Process;
use crate::sync::{Stoppable, deadline_after, lock};
use crate::{Error, ErrorKind, Options, Result, Store};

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
    /// If the node cannot go on, such as after a failed sync, its store fails with the reason.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a bad setting, for the directory of another node, or for an
    /// address beyond loopback with neither [`Config::tls`] nor [`Config::insecure`].
    /// [`Io`](ErrorKind::Io) if its address cannot be listened on. Otherwise as [`Replica::open`](crate::Replica::open).
    pub fn start(dir: impl AsRef<Path>, options: Options, config: Config) -> Result<Self> {
        let address = config.validate()?.to_owned();
        let dialer = Dialer::new(config.tls.as_ref())?;
        let listener = listen(&config, &address)?;
        let serves_at = options.store_host.to_string();
        let log = RaftLog::open(dir.as_ref(), options, config.id)?;
        let local = Arc::new(Local::new(config, address, log, dialer, serves_at));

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

    /// What this node knows of its cluster. It waits while the node is truncating or replacing its log.
    pub fn status(&self) -> Status {
        futures::executor::block_on(tokio::task::unconstrained(self.0.cluster.status()))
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

    #[cfg(feature = "server")]
    pub(crate) fn watch_lead(&self) -> tokio::sync::watch::Receiver<Lead> {
        self.0.cluster.local.lead.subscribe()
    }

    #[cfg(feature = "server")]
    pub(crate) async fn status_async(&self) -> Status {
        self.0.cluster.status().await
    }

    /// Where another node's server takes clients.
    #[cfg(feature = "server")]
    pub(crate) fn serves_at(&self, node: u64) -> Option<std::net::SocketAddr> {
        lock(&self.0.cluster.local.known).get(&node)?.serves_at.parse().ok()
    }

    #[cfg(feature = "server")]
    pub(crate) fn election_timeout(&self) -> Duration {
        self.0.cluster.local.config.election_timeout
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

fn listen(config: &Config, address: &str) -> Result<TcpListener> {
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
    let listener = TcpListener::bind(&resolved[..]).map_err(failure)?;
    listener.set_nonblocking(true).map_err(failure)?;
    Ok(listener)
}

/// The node's thread. However it ends, the store is then closed, so that nobody waits for ever.
fn live(
    local: &Arc<Local>,
    listener: TcpListener,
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
    local.lead.send_replace(Lead::Nowhere("this node has stopped".into()));
    if let Err(error) = &outcome
        && error.kind() != ErrorKind::Closed
    {
        replica.log().offsets.fail(error.clone());
    }
    let closed = replica.store().close();
    outcome.or_else(|error| if error.kind() == ErrorKind::Closed { Ok(()) } else { Err(error) }).and(closed)
}

async fn run(
    local: &Arc<Local>,
    listener: TcpListener,
    stopping: &CancellationToken,
    started: &mpsc::Sender<Arc<Cluster>>,
) -> Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener).map_err(cannot_start)?;
    let store = LogStore::new(Arc::clone(&local.log));
    let machine = Machine::new(store.clone())?;
    let settings = Arc::new(raft_settings(local.config.election_timeout));
    let raft = Raft::new(local.config.id, settings, Network(Arc::clone(local)), store, machine).await;
    let cluster = Arc::new(Cluster { local: Arc::clone(local), raft: raft.map_err(cannot_start)? });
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
        )
    };
    let stop = async {
        stopping.cancelled().await;
        let leads = matches!(*local.lead.borrow(), Lead::Here { .. });
        if leads && let Err(error) = members::hand_over(&cluster, None).await {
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
