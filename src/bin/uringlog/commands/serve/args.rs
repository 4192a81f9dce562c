//! The flags of `serve`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{Args, value_parser};
use uringlog::Message;
use uringlog::server::Config;

use super::logging::LogArgs;
use super::tls::TlsArgs;
use crate::commands::handover::config_of;
use crate::config::Broker;
use crate::settings::StoreArgs;
use crate::{Usage, units};

#[derive(Clone, Debug, Args)]
pub struct ServeArgs {
    /// The store, which is created if need be
    pub dir: PathBuf,
    /// The address to listen on. Without it, listenPort in --config sets the port [default: 127.0.0.1:10911]
    #[arg(long, value_name = "IP:PORT")]
    pub listen: Option<SocketAddr>,
    /// The address that clients are told to use [default: the one listened on, or for 0.0.0.0 brokerIP1 in --config]
    #[arg(long, value_name = "IP:PORT")]
    pub advertise: Option<SocketAddr>,
    /// Serve Prometheus metrics, /health and /ready over HTTP at this address
    #[arg(long, value_name = "IP:PORT")]
    pub metrics: Option<SocketAddr>,
    /// Register with these NameServers, given with commas or semicolons [default: namesrvAddr in --config, or answer route lookups itself]
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    pub namesrv: Vec<String>,
    /// This node's broker name, which only the nodes of its cluster share [default: brokerName in --config, or made from the advertised address, or the cluster's id]
    #[arg(long)]
    pub name: Option<String>,
    /// The cluster that it registers in, in place of brokerClusterName in --config [default: DefaultCluster]
    #[arg(long, value_name = "NAME")]
    pub cluster: Option<String>,
    /// Queues in a topic that is created by its first use
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u32).range(1..=1024))]
    pub queues: u32,
    /// Create a topic only on an operator's request, and not by its first use
    #[arg(long)]
    pub no_auto_create: bool,
    /// Do not also listen two ports lower, where clients up to 4.4 send
    #[arg(long)]
    pub no_vip_port: bool,
    /// Take only requests that an account in this plain_acl.yml, or in this directory of such files, has signed
    #[arg(long, value_name = "PATH")]
    pub accounts: Vec<PathBuf>,
    /// Listen beyond loopback with neither accounts nor client certificates, or for nodes without certificates
    #[arg(long)]
    pub insecure: bool,
    /// Start although a broker has left work that cannot be carried on, such as popped messages
    #[arg(long)]
    pub leave_behind: bool,
    /// The delay of each level that producers can ask for [default: messageDelayLevel in --config, or RocketMQ's]
    #[arg(long, value_name = "D,D", value_delimiter = ',', value_parser = units::duration)]
    pub delay_levels: Vec<Duration>,
    /// The pauses before a failed message comes again, by delay level. The first retry has level 3 [default: messageDelayLevel in --config, or RocketMQ's]
    #[arg(long, value_name = "D,D", value_delimiter = ',', value_parser = units::duration)]
    pub retry_delays: Vec<Duration>,
    /// How often producers are asked about undecided transactions, in place of transactionCheckInterval in --config [default: 30s]
    #[arg(long, value_name = "D", value_parser = units::positive_duration)]
    pub transaction_check: Option<Duration>,
    /// The most topics. Those for retries and dead letters may take the count to three times this
    #[arg(long, value_name = "N", default_value_t = 4096, help_heading = "Limits")]
    pub max_topics: usize,
    /// The most connections; further ones are closed at once
    #[arg(long, value_name = "N", default_value_t = 1000, help_heading = "Limits", value_parser = value_parser!(u32).range(1..=30_000))]
    pub max_connections: u32,
    /// The longest request
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = units::size, help_heading = "Limits")]
    pub max_frame_size: u64,
    /// A connection is not read from while its open requests and unsent responses take this much
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = units::size, help_heading = "Limits")]
    pub max_in_flight: u64,
    /// The most memory for all connections together [default: a quarter of the host's, or of the cgroup's]
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = "Limits")]
    pub memory_limit: Option<u64>,
    /// Close a connection that sends no whole request, or takes no response, for this long
    #[arg(long, value_name = "D", default_value = "120s", value_parser = units::positive_duration, help_heading = "Limits")]
    pub idle_timeout: Duration,
    #[command(flatten)]
    pub tls: TlsArgs,
    #[command(flatten)]
    pub log: LogArgs,
    #[cfg(feature = "replication")]
    #[command(flatten)]
    pub node: crate::commands::cluster::NodeArgs,
    #[command(flatten)]
    pub store: StoreArgs,
}

impl ServeArgs {
    pub fn to_config(&self, broker: &Broker) -> Result<Config> {
        let tls = self.tls.to_settings()?;
        self.check_access(broker)?;
        let mut config = self
            .place(config_of(broker), broker)?
            .vip_port(!self.no_vip_port)
            .leave_behind(self.leave_behind)
            .insecure(self.insecure)
            .queues(self.queues)
            .max_topics(self.max_topics)
            .max_connections(self.max_connections)
            .max_frame_size(self.max_frame_size)
            .max_in_flight(self.max_in_flight)
            .idle_timeout(self.idle_timeout);
        if let Some(interval) = self.transaction_check.or(broker.transaction_check) {
            config = config.transaction_check(interval);
        }
        if let Some(count) = broker.transaction_max_checks {
            config = config.transaction_max_checks(count);
        }
        if let Some(timeout) = broker.transaction_timeout {
            config = config.transaction_timeout(timeout);
        }
        if !self.retry_delays.is_empty() {
            config = config.retry_delays(self.retry_delays.iter().copied());
        }
        if !self.delay_levels.is_empty() {
            config = config.delay_levels(self.delay_levels.iter().copied());
        }
        #[cfg(feature = "replication")]
        if self.node.spread_sends {
            config = config.spread_sends(true);
        }
        if self.no_auto_create {
            config = config.auto_create(false);
        }
        config = self.accounts.iter().fold(config, Config::accounts);
        if let Some(limit) = self.memory_limit {
            config = config.memory_limit(limit);
        }
        if let Some(address) = self.metrics {
            config = config.metrics(address);
        }
        if let Some(tls) = tls {
            config = config.tls(tls);
        }
        Ok(config)
    }

    /// A `broker.conf` that restricts access must never lead to a server that does not.
    fn check_access(&self, broker: &Broker) -> Result<()> {
        if let Some(setting) = &broker.unsupported_access {
            bail!(Usage(format!(
                "{setting} asks for access control that uringlog lacks; it has plain ACL accounts, so remove the setting and give --accounts"
            )));
        }
        ensure!(
            !broker.needs_accounts || !self.accounts.is_empty(),
            Usage("aclEnable is set, so give the broker's plain_acl.yml with --accounts".into())
        );
        Ok(())
    }

    /// Sets the addresses and names. The library would refuse bad ones too, but here the error can name the flag.
    fn place(&self, config: Config, broker: &Broker) -> Result<Config> {
        let listen = self.listen.unwrap_or((Ipv4Addr::LOCALHOST, broker.port.unwrap_or(10911)).into());
        let of_broker =
            broker.address.as_deref().filter(|_| listen.ip().is_unspecified() && self.advertise.is_none());
        let of_broker = of_broker.map(|address| {
            let mistake =
                |_| Usage(format!("brokerIP1 is {address}, which is no IP address; give --advertise"));
            address.parse().map(|ip| SocketAddr::new(ip, listen.port())).map_err(mistake)
        });
        let advertise = self.advertise.or(of_broker.transpose()?);
        let advertised = advertise.unwrap_or(listen);
        ensure!(
            !advertised.ip().is_unspecified(),
            Usage(format!(
                "clients cannot connect to {advertised}; give --advertise an address that they can"
            ))
        );
        let name = self.name.as_ref().or(broker.name.as_ref());
        if let Some(Err(error)) = name.map(|name| Message::new(name, b"").validate()) {
            let source = if self.name.is_some() { "--name" } else { "brokerName, like --name," };
            bail!(Usage(format!("{source} follows the rules for a topic: {error}")));
        }
        // A broker reads a comment after the name as a part of it, and UTF-8 as Latin-1.
        let is_doubtful =
            |name: &&String| name.contains(|it: char| !it.is_ascii_graphic() || "#\"".contains(it));
        if let Some(name) = broker.cluster.as_ref().filter(is_doubtful).filter(|_| self.cluster.is_none()) {
            bail!(Usage(format!(
                "brokerClusterName reads as {name:?}; if that is meant, give it as --cluster"
            )));
        }
        let mut config = config.listen(listen).name_servers(self.name_servers(broker, advertised)?);
        if let Some(address) = advertise {
            config = config.advertise(address);
        }
        if let Some(name) = name {
            config = config.name(name);
        }
        if let Some(cluster) = self.cluster.as_ref().or(broker.cluster.as_ref()) {
            config = config.cluster(cluster);
        }
        Ok(config)
    }

    /// The parser splits the list at commas. RocketMQ's own lists have semicolons.
    fn name_servers<'a>(&'a self, broker: &'a Broker, advertised: SocketAddr) -> Result<Vec<&'a str>> {
        let lists = if self.namesrv.is_empty() { broker.name_servers.as_slice() } else { &self.namesrv };
        let addresses = lists
            .iter()
            .flat_map(|list| list.split(';'))
            .map(str::trim)
            .filter(|address| !address.is_empty());
        let addresses: Vec<&str> = addresses.collect();
        let is_local = |address: &&str| {
            address.starts_with("localhost:")
                || address.parse().is_ok_and(|it: SocketAddr| it.ip().is_loopback())
        };
        // A trial with a live broker's file must not put itself in that broker's routes.
        if self.namesrv.is_empty() && advertised.ip().is_loopback() && !addresses.iter().all(is_local) {
            tracing::warn!(
                "namesrvAddr is not applied, since other hosts cannot reach {advertised}; give --listen"
            );
            return Ok(Vec::new());
        }
        for address in &addresses {
            let has_port = address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
            ensure!(has_port, Usage(format!("the NameServer {address} needs a port, such as :9876")));
        }
        Ok(addresses)
    }
}
