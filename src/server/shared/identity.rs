//! How this server presents itself in routes.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use crate::server::config::Config;
use crate::{Result, Store};

const NAME_ROW: &str = "name";

#[derive(Clone, Debug)]
pub struct Identity {
    /// The broker name.
    pub name: String,
    pub cluster: String,
    /// The address that clients are told to use.
    pub address: SocketAddr,
    /// If so, clients get their routes from the NameServers and not from this server.
    pub has_name_servers: bool,
    /// Set while the server leads a cluster.
    pub leadership: Option<Leadership>,
}

#[derive(Clone, Debug, Default)]
pub struct Leadership {
    pub term: u64,
    /// One address for each other node of the cluster, to which producers may send. It is this server's own where the
    /// node does not answer.
    pub others: Arc<Mutex<Vec<SocketAddr>>>,
}

impl Identity {
    /// For a server whose socket is bound to `local`.
    pub fn new(config: &Config, local: SocketAddr) -> Self {
        let address = config.advertise.unwrap_or(local);
        let name_from_address = || {
            format!("uringlog-{address}").replace(|character: char| !character.is_ascii_alphanumeric(), "-")
        };
        Self {
            name: config.name.clone().unwrap_or_else(name_from_address),
            cluster: config.cluster.clone(),
            address,
            has_name_servers: !config.name_servers.is_empty(),
            leadership: None,
        }
    }
}

/// The name that a cluster has served this log under. Queues are known to clients by it, so a backup keeps it.
pub fn saved_name(store: &Store) -> Result<Option<String>> {
    Ok(store.settings()?.get(NAME_ROW).map(|name| String::from_utf8_lossy(name).into_owned()))
}

#[cfg(feature = "replication")]
pub fn save_name(store: &Store, name: &str) -> Result<()> {
    store.save_settings([(NAME_ROW, name.as_bytes())].into_iter())
}
