//! `cluster`: operating a cluster. This file also has the flags that make `serve` one of its nodes.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use uringlog::replication::{Config, Member, Operator, Role, Status, Tls};
use uringlog::{Options, Replica};

use crate::terminal::{plain, table};
use crate::units::{self, show_size};
use crate::{invalid_is_usage, json};

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Replication")]
pub struct NodeArgs {
    /// Be this node of a cluster
    #[arg(long, value_name = "N", requires = "peers")]
    pub node_id: Option<u64>,
    /// Each node's address for replication, this one's too
    #[arg(long, value_name = "N=HOST:PORT,…", value_delimiter = ',', value_parser = member, requires = "node_id")]
    peers: Vec<(u64, String)>,
    /// Where to listen for other nodes [default: this node's address in --peers]
    #[arg(long, value_name = "IP:PORT", requires = "node_id")]
    peer_listen: Option<SocketAddr>,
    /// A new leader is elected after about twice this much silence [default: 500ms]
    #[arg(long, value_name = "D", value_parser = units::positive_duration, requires = "node_id")]
    election_timeout: Option<Duration>,
    /// Show every node as a broker in routes. Producers then outlive a leader's death at once, but lose their order
    #[arg(long, requires = "node_id", overrides_with = "leader_route")]
    pub spread_sends: bool,
    /// Name only the leader in routes [default]
    #[arg(long, requires = "node_id")]
    leader_route: bool,
    #[command(flatten)]
    tls: PeerTlsArgs,
}

impl NodeArgs {
    /// `None` for a lone server.
    pub fn to_config(&self, insecure: bool) -> Result<Option<Config>> {
        let tls = self.tls.to_settings();
        let Some(id) = self.node_id else {
            if tls.is_some() {
                bail!(crate::Usage("--peer-cert needs --node-id".into()));
            }
            return Ok(None);
        };
        let config = Config::new(id, self.peers.clone()).insecure(insecure);
        let config = self.peer_listen.into_iter().fold(config, Config::listen);
        let config = self.election_timeout.into_iter().fold(config, Config::election_timeout);
        Ok(Some(tls.into_iter().fold(config, Config::tls)))
    }
}

#[derive(Clone, Debug, Args)]
struct PeerTlsArgs {
    /// The certificate to show to nodes, as PEM
    #[arg(long, global = true, value_name = "FILE", requires_all = ["peer_key", "peer_ca"])]
    peer_cert: Option<PathBuf>,
    /// Its private key, as PEM without a password
    #[arg(long, global = true, value_name = "FILE", requires = "peer_cert")]
    peer_key: Option<PathBuf>,
    /// The authority that signs the certificates of the cluster's nodes and operators
    #[arg(long, global = true, value_name = "FILE", requires = "peer_cert")]
    peer_ca: Option<PathBuf>,
}

impl PeerTlsArgs {
    fn to_settings(&self) -> Option<Tls> {
        Some(Tls::new(self.peer_cert.as_ref()?, self.peer_key.as_ref()?, self.peer_ca.as_ref()?))
    }
}

#[derive(Debug, Args)]
pub struct ClusterArgs {
    #[command(subcommand)]
    action: Action,
    /// The address for replication of any node. Of several, the first that answers is used
    #[arg(
        long,
        global = true,
        value_name = "HOST:PORT,…",
        value_delimiter = ',',
        visible_alias = "peers",
        default_value = "127.0.0.1:10920"
    )]
    peer: Vec<String>,
    #[command(flatten)]
    tls: PeerTlsArgs,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Show who leads, how far behind each node is, and what is wrong with it. It fails if no node leads
    Status {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Let a node with an empty directory join. It votes once it has caught up
    Add {
        /// Its id and its address for replication
        #[arg(value_name = "N=HOST:PORT", value_parser = member)]
        node: (u64, String),
    },
    /// Take a node out of the cluster, whether or not it is running
    Remove {
        /// Its id
        node: u64,
    },
    /// Hand the lead to another node, such as before a restart
    Transfer {
        /// Its id [default: the one that is furthest on]
        to: Option<u64>,
    },
    /// Make a stopped node's directory a lone store, when its cluster is gone for good
    Detach {
        /// The node's directory
        dir: PathBuf,
    },
}

fn member(text: &str) -> Result<(u64, String), String> {
    let parsed =
        text.split_once('=').and_then(|(id, address)| Some((id.trim().parse().ok()?, address.trim())));
    parsed
        .map(|(id, address)| (id, address.to_owned()))
        .ok_or_else(|| "a node is like 1=10.0.0.1:10920".into())
}

pub fn run(args: &ClusterArgs, options: Options) -> Result<()> {
    let out = &mut io::stdout().lock();
    let changed = |outcome: uringlog::Result<()>| outcome.map_err(invalid_is_usage);
    match &args.action {
        Action::Status { json } => {
            let (_, status) = reach(args)?;
            if *json {
                json::write_line(out, &to_json(&status))?
            } else {
                write_status(out, &status)?
            }
            if let Some(problem) = status.problem {
                bail!("node {} says: {}", status.node, plain(&problem));
            }
        }
        Action::Add { node: (id, address) } => {
            changed(reach(args)?.0.add(*id, address))?;
            writeln!(
                out,
                "node {id} may join, and votes once it has caught up; add it to every node's --peers"
            )?;
        }
        Action::Remove { node } => {
            changed(reach(args)?.0.remove(*node))?;
            writeln!(out, "node {node} is out of the cluster; stop it if it is running")?;
        }
        Action::Transfer { to } => {
            changed(reach(args)?.0.transfer(*to))?;
            writeln!(out, "the lead has been handed over")?;
        }
        Action::Detach { dir } => {
            Replica::detach(dir, options)?;
            writeln!(out, "{} is a lone store now", dir.display())?;
        }
    }
    Ok(())
}

/// The first node that gives the leader's own status, or else any that answers.
fn reach(args: &ClusterArgs) -> Result<(Operator, Status)> {
    let tls = args.tls.to_settings();
    let mut best = Err(anyhow::anyhow!("--peer names no node"));
    for peer in &args.peer {
        // So the value of `serve --peers` can be given as it is.
        let address = peer.split_once('=').map_or(peer.as_str(), |(_, address)| address);
        let operator = Operator::new(address.trim(), tls.as_ref()).map_err(invalid_is_usage)?;
        match operator.status() {
            Ok(status) if status.leader == Some(status.node) => return Ok((operator, status)),
            Ok(_) if best.as_ref().is_ok_and(|(_, best): &(_, Status)| best.leader.is_some()) => {}
            Ok(status) => best = Ok((operator, status)),
            Err(error) if best.is_err() => best = Err(error.into()),
            Err(_) => {}
        }
    }
    best
}

fn role_of(status: &Status, member: &Member) -> &'static str {
    match member.is_voter {
        _ if member.has_diverged => "diverged",
        _ if status.leader == Some(member.id) => "leader",
        _ if member.id == status.node && status.role == Role::Leader => "leader",
        true => "follower",
        false => "learner",
    }
}

fn to_json(status: &Status) -> Value {
    let node = |member: &Member| {
        json!({
            "id": member.id,
            "address": member.address,
            "role": role_of(status, member),
            "lag_bytes": member.lag_bytes,
            "silent_ms": member.silent_for.map(|silence| silence.as_millis() as u64),
            "pending_erasures": member.pending_erasures,
            "problems": member.problems,
        })
    };
    json!({
        "group": status.group.map(|group| format!("{group:016x}")),
        "node": status.node,
        "role": status.role.to_string(),
        "term": status.term,
        "leader": status.leader,
        "problem": status.problem,
        "acknowledged": status.acknowledged,
        "nodes": Vec::from_iter(status.members.iter().map(node)),
    })
}

fn write_status(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let Status { node, role, term, acknowledged, .. } = status;
    let Some(group) = status.group else { return writeln!(out, "node {node} is in no cluster yet") };
    writeln!(
        out,
        "group {group:016x}, as node {node} sees it: {role} in term {term}, acknowledged up to {acknowledged}"
    )?;
    let unknown = || "-".to_owned();
    let rows = status.members.iter().map(|member| {
        vec![
            member.id.to_string(),
            plain(&member.address).to_string(),
            role_of(status, member).to_owned(),
            member.lag_bytes.map_or_else(unknown, show_size),
            member.silent_for.map_or_else(unknown, |silence| format!("{:.1} s ago", silence.as_secs_f64())),
        ]
    });
    writeln!(
        out,
        "\n{}",
        table(&["node", "address", "role", "lag", "last answer"], rows, |column| column > 2)
    )?;
    for member in &status.members {
        if member.pending_erasures > 0 {
            writeln!(out, "node {}: it has yet to erase {} topics", member.id, member.pending_erasures)?;
        }
        member
            .problems
            .iter()
            .try_for_each(|problem| writeln!(out, "node {}: {}", member.id, plain(problem)))?;
    }
    Ok(())
}
