//! Operating a cluster from outside, through any of its nodes.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::config::{Tls, check_member};
use super::link::wire::{Answer, Change, Request};
use super::link::{Carrier, Dialer, Tcp};
use super::status::Status;
use crate::{Error, ErrorKind, Result};

const STATUS_TIMEOUT: Duration = Duration::from_secs(3);

/// Looks at a cluster and changes it. Its calls block, and each makes a connection of its own.
///
/// All can fail with [`Io`](ErrorKind::Io) if the node cannot be reached. A change can also fail with
/// [`InvalidInput`](ErrorKind::InvalidInput) if it makes no sense, and with [`NotLeader`](ErrorKind::NotLeader) if the
/// cluster cannot make it now.
#[derive(Clone)]
pub struct Operator {
    address: String,
    dialer: Dialer,
}

impl Operator {
    /// `address` is any node's address for replication. If the nodes use TLS, the operator needs a certificate too.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if a file for TLS cannot be used.
    pub fn new(address: impl Into<String>, tls: Option<&Tls>) -> Result<Self> {
        Self::over(Arc::new(Tcp), address.into(), tls)
    }

    pub(crate) fn over(carrier: Arc<dyn Carrier>, address: String, tls: Option<&Tls>) -> Result<Self> {
        Ok(Self { address, dialer: Dialer::new(carrier, tls)? })
    }

    /// What the leader knows of the cluster, or else what this node does.
    ///
    /// # Errors
    /// See [`Operator`].
    pub fn status(&self) -> Result<Status> {
        let ask = async |address: &str| {
            let (connection, _) = self.dialer.dial(address, None, None).await?;
            match connection.call(Request::Status, STATUS_TIMEOUT).await? {
                Answer::Status(status) => Ok(status),
                other => Err(other.into_error()),
            }
        };
        run(async {
            let status = ask(&self.address).await?;
            match status
                .members
                .iter()
                .find(|member| Some(member.id) == status.leader && member.id != status.node)
            {
                Some(leader) => Ok(ask(&leader.address).await.unwrap_or(status)),
                None => Ok(status),
            }
        })
    }

    /// Lets in a node with an empty directory. It gets its vote by itself, once it has caught up. The leader's peers
    /// must name more than half of the nodes that the cluster then has.
    ///
    /// # Errors
    /// See [`Operator`].
    pub fn add(&self, node: u64, address: &str) -> Result<()> {
        check_member(node, address)?;
        self.change(Change::Add { node, address: address.to_owned() })
    }

    /// Takes a node out of the cluster, whether or not it is running.
    ///
    /// # Errors
    /// See [`Operator`].
    pub fn remove(&self, node: u64) -> Result<()> {
        self.change(Change::Remove { node })
    }

    /// Has another node lead. `None` chooses the one that is furthest on.
    ///
    /// # Errors
    /// See [`Operator`].
    pub fn transfer(&self, to: Option<u64>) -> Result<()> {
        self.change(Change::Transfer { to })
    }

    fn change(&self, change: Change) -> Result<()> {
        match run(self.dialer.ask_leader(&self.address, None, change))? {
            Answer::Done => Ok(()),
            Answer::AskLeader(_) => Err(Error::not_leader(None, "the lead is changing; try again")),
            other => Err(other.into_error()),
        }
    }
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operator").field("address", &self.address).finish_non_exhaustive()
    }
}

/// It takes a thread, since tokio panics if a runtime is started within the caller's own.
fn run<T: Send>(call: impl Future<Output = Result<T>> + Send) -> Result<T> {
    let failure =
        |cause: &dyn fmt::Display| Error::new(ErrorKind::Io, format!("cannot call the cluster: {cause}"));
    let on_runtime = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.map_err(|cause| failure(&cause))?.block_on(call)
    };
    std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().spawn_scoped(scope, on_runtime).map_err(|cause| failure(&cause))?;
        thread.join().unwrap_or_else(|_| Err(failure(&"its thread panicked")))
    })
}
