//! A node's settings.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::link::{Carrier, Tcp};
use crate::error::excerpt;
use crate::{Error, Result};

/// A membership must fit one record in the smallest segment.
pub const MAX_MEMBERS: usize = 9;
const MAX_ADDRESS: usize = 260;

/// Settings for [`Node::start`](super::Node::start). They are checked there.
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(super) id: u64,
    pub(super) peers: Vec<(u64, String)>,
    pub(super) listen: Option<SocketAddr>,
    pub(super) tls: Option<Tls>,
    pub(super) insecure: bool,
    pub(super) election_timeout: Duration,
    /// Only tests set this.
    pub(crate) carrier: Arc<dyn Carrier>,
}

impl Config {
    /// `peers` has each node's id and its address for replication, as `HOST:PORT`. It includes this node's.
    ///
    /// Nodes with empty directories form a cluster of them. From then on the cluster keeps its own list, and a node needs
    /// this one only to find the cluster when its directory is empty again. It must name more than half of the nodes.
    pub fn new(id: u64, peers: impl IntoIterator<Item = (u64, impl Into<String>)>) -> Self {
        let peers = peers.into_iter().map(|(id, address)| (id, address.into())).collect();
        Self {
            id,
            peers,
            listen: None,
            tls: None,
            insecure: false,
            election_timeout: Duration::from_millis(500),
            carrier: Arc::new(Tcp),
        }
    }

    /// The address to listen on. Default: this node's own in `peers`.
    pub fn listen(self, address: SocketAddr) -> Self {
        Self { listen: Some(address), ..self }
    }

    /// Encrypts the link between nodes, and lets in only those with a certificate. Default: plain, which is
    /// refused beyond loopback.
    pub fn tls(self, tls: Tls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// Whether to listen beyond loopback without [`tls`](Self::tls). Whoever can connect can then read and change the
    /// whole log. Default: false.
    pub fn insecure(self, insecure: bool) -> Self {
        Self { insecure, ..self }
    }

    /// A new leader is elected after about twice this much silence from the old one. A leader that has heard from no
    /// majority for four times as long fails its appends. From 50 ms to a minute. Default: 500 ms.
    pub fn election_timeout(self, election_timeout: Duration) -> Self {
        Self { election_timeout, ..self }
    }

    /// A cluster is founded only if all the peers are empty. If they are most of these nodes, their cluster is then lost.
    pub(super) fn names_most_of(&self, nodes: &[u64]) -> bool {
        self.peers.iter().filter(|(id, _)| nodes.contains(id)).count() * 2 > nodes.len()
    }

    /// Checks the settings, and returns this node's address.
    pub(super) fn validate(&self) -> Result<&str> {
        let mut ids = BTreeSet::new();
        let mut addresses = BTreeSet::new();
        for (id, address) in &self.peers {
            check_member(*id, address)?;
            if !ids.insert(id) || !addresses.insert(address) {
                return Err(Error::invalid(format!("the peers name node {id} or {address} twice")));
            }
        }
        if ids.len() > MAX_MEMBERS {
            return Err(Error::invalid(format!(
                "a cluster has at most {MAX_MEMBERS} nodes, not {}",
                ids.len()
            )));
        }
        if !(Duration::from_millis(50)..=Duration::from_secs(60)).contains(&self.election_timeout) {
            let timeout = self.election_timeout;
            return Err(Error::invalid(format!(
                "the election timeout must be from 50ms to 60s, not {timeout:?}"
            )));
        }
        let own = self.peers.iter().find(|(id, _)| *id == self.id);
        own.map(|(_, address)| address.as_str())
            .ok_or_else(|| Error::invalid(format!("the peers must include this node, {}", self.id)))
    }
}

/// Checks a node's id, and the address at which others reach it.
pub fn check_member(id: u64, address: &str) -> Result<()> {
    if id == 0 {
        return Err(Error::invalid("a node's id must be above 0"));
    }
    let is_unspecified = address.parse::<SocketAddr>().is_ok_and(|address| address.ip().is_unspecified());
    let parts =
        address.rsplit_once(':').filter(|(host, _)| !host.is_empty() && !host.contains(char::is_whitespace));
    let has_port = parts.is_some_and(|(_, port)| port.parse::<u16>().is_ok_and(|port| port > 0));
    if !has_port || is_unspecified || address.len() > MAX_ADDRESS {
        let address = excerpt(address);
        return Err(Error::invalid(format!(
            "node {id} needs a HOST:PORT that others can reach, not {address:?}"
        )));
    }
    Ok(())
}

/// The files for TLS between nodes, all as PEM. Both ends show a certificate.
///
/// The files are read again within a few seconds of a change. If they are then invalid, the old ones stay in force.
#[derive(Clone, Debug)]
pub struct Tls {
    pub(super) cert: PathBuf,
    pub(super) key: PathBuf,
    pub(super) ca: PathBuf,
}

impl Tls {
    /// A node's certificate must name the host of its address. Whoever has one that `ca` has signed can read and change
    /// the whole log, so give the cluster an authority of its own.
    pub fn new(cert: impl Into<PathBuf>, key: impl Into<PathBuf>, ca: impl Into<PathBuf>) -> Self {
        Self { cert: cert.into(), key: key.into(), ca: ca.into() }
    }
}
