//! What a user can set on a server.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use crate::format::entry::DELAY_SECONDS;
use crate::rocketmq::topics::MAX_QUEUES;
use crate::{Error, Message, Result};

/// Each connection needs two places in the ring's completion queue, which has at most 65,536.
const MAX_CONNECTIONS: u32 = 30_000;
/// The lowest limit on the connections' memory.
pub const MIN_MEMORY: u64 = 1 << 20;
/// Durations are added to the present time, which must not overflow.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Settings for [`Server::bind`](super::Server::bind), which checks them. The defaults are those of `uringlog serve`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(super) listen: SocketAddr,
    pub(super) advertise: Option<SocketAddr>,
    pub(super) metrics: Option<SocketAddr>,
    pub(super) name_servers: Vec<String>,
    pub(super) name: Option<String>,
    pub(super) cluster: String,
    pub(super) queues: u32,
    pub(super) auto_create: bool,
    pub(super) auto_create_groups: bool,
    pub(super) vip_port: bool,
    pub(super) spread_sends: bool,
    pub(super) leave_behind: bool,
    pub(super) insecure: bool,
    pub(super) accounts: Vec<PathBuf>,
    pub(super) delay_levels: Vec<Duration>,
    pub(super) retry_delays: Vec<Duration>,
    pub(super) transaction_check: Duration,
    pub(super) transaction_max_checks: u32,
    pub(super) transaction_timeout: Option<Duration>,
    pub(super) max_topics: usize,
    pub(super) max_connections: u32,
    pub(super) max_frame_size: u64,
    pub(super) max_in_flight: u64,
    pub(super) memory_limit: Option<u64>,
    pub(super) idle_timeout: Duration,
    pub(super) tls: Option<Tls>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 10911).into(),
            advertise: None,
            metrics: None,
            name_servers: Vec::new(),
            name: None,
            cluster: "DefaultCluster".to_owned(),
            queues: 8,
            auto_create: true,
            auto_create_groups: true,
            vip_port: true,
            spread_sends: false,
            leave_behind: false,
            insecure: false,
            accounts: Vec::new(),
            delay_levels: DELAY_SECONDS.map(Duration::from_secs).into(),
            retry_delays: DELAY_SECONDS.map(Duration::from_secs).into(),
            transaction_check: Duration::from_secs(30),
            transaction_max_checks: 15,
            transaction_timeout: None,
            max_topics: 4096,
            max_connections: 1000,
            max_frame_size: 16 << 20,
            max_in_flight: 16 << 20,
            memory_limit: None,
            idle_timeout: Duration::from_secs(120),
            tls: None,
        }
    }
}

impl Config {
    /// The address to listen on. Port 0 takes a free port. Default: `127.0.0.1:10911`.
    ///
    /// An address beyond loopback needs [`accounts`](Self::accounts), a [`Tls::client_ca`] that every client must
    /// satisfy, or [`insecure`](Self::insecure).
    pub fn listen(mut self, listen: SocketAddr) -> Self {
        self.listen = listen;
        self
    }

    /// The address that clients are told to use. It is needed when listening on `0.0.0.0` or `::`.
    /// Default: the one listened on.
    pub fn advertise(mut self, advertise: SocketAddr) -> Self {
        self.advertise = Some(advertise);
        self
    }

    /// Serves Prometheus metrics at this address, as `GET /metrics` without TLS. Default: none.
    pub fn metrics(mut self, metrics: SocketAddr) -> Self {
        self.metrics = Some(metrics);
        self
    }

    /// The NameServers to register with, each as `HOST:PORT`. Default: none, and the server answers route lookups
    /// itself.
    pub fn name_servers(mut self, name_servers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.name_servers = name_servers.into_iter().map(Into::into).collect();
        self
    }

    /// The broker name, which no other node may have. It follows the rules for a topic's name.
    /// All nodes of one replicated group need the same. Default: made from the advertised address, or the group's id.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// The cluster that the server registers in. Default: `DefaultCluster`.
    pub fn cluster(mut self, cluster: impl Into<String>) -> Self {
        self.cluster = cluster.into();
        self
    }

    /// The queues in a topic that is created by its first use, from 1 to 1,024. Default: 8.
    pub fn queues(mut self, queues: u32) -> Self {
        self.queues = queues;
        self
    }

    /// Whether a topic is created by its first use. Otherwise only an operator's request creates one. Default: true.
    pub fn auto_create(mut self, auto_create: bool) -> Self {
        self.auto_create = auto_create;
        self
    }

    /// Whether a group may consume that no operator has set up. Default: true.
    pub fn auto_create_groups(mut self, auto_create_groups: bool) -> Self {
        self.auto_create_groups = auto_create_groups;
        self
    }

    /// Whether to listen two ports lower as well, if that is free. Clients up to 4.4 send there. Default: true.
    pub fn vip_port(mut self, vip_port: bool) -> Self {
        self.vip_port = vip_port;
        self
    }

    /// Whether a cluster's routes show the other nodes as brokers too, so that producers go on at once when the leader
    /// dies. Ordered sends can then be reordered, and tools count everything once for each node. Default: false.
    pub fn spread_sends(mut self, spread_sends: bool) -> Self {
        self.spread_sends = spread_sends;
        self
    }

    /// Whether to start although a broker has left work that cannot be carried on. Default: false.
    pub fn leave_behind(mut self, leave_behind: bool) -> Self {
        self.leave_behind = leave_behind;
        self
    }

    /// Whether to listen beyond loopback although anyone who can connect can then read, write and delete every topic.
    /// Default: false.
    pub fn insecure(mut self, insecure: bool) -> Self {
        self.insecure = insecure;
        self
    }

    /// Takes only requests that an account at this path has signed, and may make. Each call adds a path.
    /// Default: anyone may make any request.
    ///
    /// The path is a file like RocketMQ's `plain_acl.yml`, or a directory of such. As in a broker, a file of that very
    /// name brings along the directory `acl` beside it. The files are read again within a few seconds of a change. If
    /// they are then invalid, the old accounts stay in force.
    pub fn accounts(mut self, accounts: impl Into<PathBuf>) -> Self {
        self.accounts.push(accounts.into());
        self
    }

    /// The delay of each level that a producer can ask for. Default: RocketMQ's 18 levels, from 1 s to 2 h.
    pub fn delay_levels(mut self, delay_levels: impl IntoIterator<Item = Duration>) -> Self {
        self.delay_levels = delay_levels.into_iter().collect();
        self
    }

    /// The waits before a failed message is delivered again, by delay level. The first retry has level 3.
    /// Default: RocketMQ's 18 levels, from 1 s to 2 h.
    pub fn retry_delays(mut self, retry_delays: impl IntoIterator<Item = Duration>) -> Self {
        self.retry_delays = retry_delays.into_iter().collect();
        self
    }

    /// How often producers are asked about undecided transactions. Default: 30 s.
    pub fn transaction_check(mut self, transaction_check: Duration) -> Self {
        self.transaction_check = transaction_check;
        self
    }

    /// How often a producer is asked about one transaction before that is given up. Default: 15.
    pub fn transaction_max_checks(mut self, count: u32) -> Self {
        self.transaction_max_checks = count;
        self
    }

    /// How long a producer has to decide before it is first asked. Default: 6 s, or the time between checks if that is less.
    pub fn transaction_timeout(mut self, timeout: Duration) -> Self {
        self.transaction_timeout = Some(timeout);
        self
    }

    /// The most topics that clients can create. Those for retries and dead letters may take the count to three
    /// times this. Default: 4,096.
    pub fn max_topics(mut self, max_topics: usize) -> Self {
        self.max_topics = max_topics;
        self
    }

    /// The most connections, from 1 to 30,000. Further ones are closed at once. Default: 1,000.
    ///
    /// Each takes a descriptor, and the server does not raise the process's limit on those.
    pub fn max_connections(mut self, max_connections: u32) -> Self {
        self.max_connections = max_connections;
        self
    }

    /// The longest request, in bytes. A longer one closes its connection. Default: 16 MiB.
    pub fn max_frame_size(mut self, max_frame_size: u64) -> Self {
        self.max_frame_size = max_frame_size;
        self
    }

    /// A connection is not read from while its open requests and unsent responses take this many bytes.
    /// Default: 16 MiB.
    pub fn max_in_flight(mut self, max_in_flight: u64) -> Self {
        self.max_in_flight = max_in_flight;
        self
    }

    /// The most bytes for all connections together, at least 1 MiB. Requests wait for their turn while it is used up,
    /// and connections that have stalled are then closed. Default: a quarter of the host's memory, or of the cgroup's.
    pub fn memory_limit(mut self, memory_limit: u64) -> Self {
        self.memory_limit = Some(memory_limit);
        self
    }

    /// A connection is closed if it sends no whole request, or takes no response, for this long. Default: 120 s.
    pub fn idle_timeout(mut self, idle_timeout: Duration) -> Self {
        self.idle_timeout = idle_timeout;
        self
    }

    /// Turns TLS on. Default: plain connections only.
    pub fn tls(mut self, tls: Tls) -> Self {
        self.tls = Some(tls);
        self
    }

    pub(super) fn validate(&self) -> Result<()> {
        let advertised = self.advertise.unwrap_or(self.listen);
        if advertised.ip().is_unspecified() {
            let text = format!("clients cannot connect to {advertised}; advertise an address that they can");
            return Err(Error::invalid(text));
        }
        let knows_clients = !self.accounts.is_empty() || self.tls.as_ref().is_some_and(Tls::authenticates);
        if !self.listen.ip().to_canonical().is_loopback() && !knows_clients && !self.insecure {
            return Err(Error::invalid(format!(
                "anyone who can reach {} could read, write and delete every topic; give --accounts, demand client \
                 certificates with --tls-client-ca, or give --insecure if the network lets in only trusted clients",
                self.listen
            )));
        }
        if let Some(name) = &self.name
            && let Err(error) = Message::new(name, b"").validate()
        {
            return Err(Error::invalid(format!("the server's name follows the rules for a topic: {error}")));
        }
        for name_server in &self.name_servers {
            let has_port = name_server.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
            if !has_port {
                return Err(Error::invalid(format!(
                    "the NameServer {name_server} needs a port, such as :9876"
                )));
            }
        }
        check_count("the number of queues", self.queues, MAX_QUEUES)?;
        check_count("the limit on connections", self.max_connections, MAX_CONNECTIONS)?;
        if self.memory_limit.is_some_and(|limit| limit < MIN_MEMORY) {
            return Err(Error::invalid("the memory limit must be at least 1 MiB"));
        }
        check_duration("the time between transaction checks", self.transaction_check)?;
        check_duration("the idle timeout", self.idle_timeout)?;
        if self.retry_delays.iter().any(|delay| *delay > MAX_DURATION) {
            return Err(Error::invalid("a retry delay must be at most 100 years"));
        }
        if self.delay_levels.is_empty() || self.delay_levels.iter().any(|delay| *delay > MAX_DURATION) {
            return Err(Error::invalid("there must be a delay level, and each must be at most 100 years"));
        }
        Ok(())
    }
}

fn check_count(what: &str, count: u32, max: u32) -> Result<()> {
    if !(1..=max).contains(&count) {
        return Err(Error::invalid(format!("{what} must be from 1 to {max}, not {count}")));
    }
    Ok(())
}

fn check_duration(what: &str, duration: Duration) -> Result<()> {
    if duration.is_zero() || duration > MAX_DURATION {
        return Err(Error::invalid(format!("{what} must be above zero, and at most 100 years")));
    }
    Ok(())
}

/// Settings for [`Config::tls`].
///
/// The files are read again within a few seconds of a change. If they are then invalid, the old ones stay in force.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tls {
    pub(super) cert: PathBuf,
    pub(super) key: PathBuf,
    pub(super) client_ca: Option<PathBuf>,
    pub(super) client_optional: bool,
    pub(super) allow_plain: bool,
}

impl Tls {
    /// TLS with the certificate chain and the private key in these PEM files. The key must have no password.
    pub fn new(cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self {
            cert: cert.into(),
            key: key.into(),
            client_ca: None,
            client_optional: false,
            allow_plain: false,
        }
    }

    /// Demands a client certificate that one of the authorities in this PEM file has signed. Default: none is
    /// asked for.
    pub fn client_ca(mut self, client_ca: impl Into<PathBuf>) -> Self {
        self.client_ca = Some(client_ca.into());
        self
    }

    /// With [`client_ca`](Self::client_ca), also takes clients that show no certificate. Default: false.
    pub fn client_optional(mut self, client_optional: bool) -> Self {
        self.client_optional = client_optional;
        self
    }

    /// Also takes plain connections on the same port. Those show no certificate, whatever else is set.
    /// Default: false.
    pub fn allow_plain(mut self, allow_plain: bool) -> Self {
        self.allow_plain = allow_plain;
        self
    }

    /// Whether every client must show a certificate.
    fn authenticates(&self) -> bool {
        self.client_ca.is_some() && !self.client_optional && !self.allow_plain
    }
}
