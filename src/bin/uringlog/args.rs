//! The command line. Scripts depend on these names.

use std::path::{Path, PathBuf};

use clap::{Parser, Subcommand};
use clap_complete::Shell;

use crate::commands::housekeep::{DeleteArgs, SeekArgs};
use crate::commands::put::PutArgs;
use crate::commands::read::{FindArgs, GetArgs};
use crate::commands::topic::TopicArgs;
use crate::compare::CompareArgs;
use crate::load::BenchArgs;
use crate::settings::{IndexArgs, StoreArgs};

macro_rules! examples {
    ($($line:literal),+) => { concat!("Examples:" $(, "\n  uringlog ", $line)+) };
}

#[derive(Debug, Parser)]
#[command(
    version,
    about = "A durable message store on io_uring, and its load generator",
    after_help = "Start with `uringlog doctor` and `uringlog compare`. Each command's --help has examples.\n\n\
                  Sizes are like 1024, 64KiB or 1GiB; durations like 500ms or 5s; counts of a workload like 500, 10k or 2M.\n\
                  Times are Unix milliseconds, like 2026-01-31T12:00:00Z, or a duration ago.\n\
                  Exit status: 0 done, 1 failed, 2 wrong usage, 3 damage found in the store."
)]
pub struct Cli {
    /// A RocketMQ broker.conf to take settings from; flags win over it
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Generate load, and report throughput and latency
    #[command(after_help = examples!("bench --producers 16 --in-flight 1", "bench --connect 127.0.0.1:10911", "bench --rate 20k --arrivals poisson --size 128..4KiB --consumers 1 --json", "bench --rate 20k --batch 16 --consumers 2 --backlog 1M"))]
    Bench(BenchArgs),
    /// Run the same load on each flush strategy
    #[command(after_help = examples!("compare --dir /mnt/data --out report", "compare --strategies group-commit,interval --slo p99=2ms", "compare --baseline report/compare.json"))]
    Compare(CompareArgs),
    /// Let RocketMQ's producers and consumers use a store over the network
    #[cfg(feature = "server")]
    #[command(after_help = examples!(
        "serve data --retention-age 72h --metrics 127.0.0.1:9464",
        "serve data --listen 10.0.0.5:10911 --namesrv 10.0.0.2:9876 --accounts plain_acl.yml --tls-cert cert.pem --tls-key key.pem",
        "serve data --listen 10.0.0.1:10911 --node-id 1 --peers 1=10.0.0.1:10920,2=10.0.0.2:10920,3=10.0.0.3:10920 --insecure"
    ))]
    Serve(Box<crate::commands::serve::ServeArgs>),
    /// Look at a replicated group, add or remove a node, or hand over the lead
    #[cfg(all(feature = "replication", feature = "server"))]
    #[command(after_help = examples!(
        "cluster status --peer 10.0.0.1:10920",
        "cluster add 4=10.0.0.4:10920 --peer 10.0.0.1:10920",
        "cluster transfer 2 --peer 10.0.0.1:10920"
    ))]
    Cluster(crate::commands::cluster::ClusterArgs),
    /// Prepare a store for a RocketMQ broker, with its positions, topics, groups and waiting messages
    #[cfg(feature = "server")]
    #[command(after_help = examples!("hand-back /var/rocketmq/store --config broker.conf"))]
    HandBack(crate::commands::handover::HandBackArgs),
    /// Append messages from a file or standard input, and print a receipt for each
    #[command(after_help = examples!("put data orders.txt --topic orders", "dump old | uringlog put new --format jsonl"))]
    Put(PutArgs),
    /// Print every record in the log, and then the timed messages that wait, as JSON lines
    #[command(after_help = examples!("dump data"))]
    Dump {
        /// The store
        dir: PathBuf,
    },
    /// Print the messages of one queue
    #[command(after_help = examples!("get data --topic orders --queue 0 --since 10m --tag 'paid || shipped'", "get data --topic orders --queue 0 --group billing --follow"))]
    Get(GetArgs),
    /// Print the messages that have a key, or the one that has an id
    #[command(after_help = examples!("find data --topic orders --key order-17", "find data --id 7F00000100002A9F0000000000000061"))]
    Find(FindArgs),
    /// Move a consumer group to a time, or to either end of a topic
    #[command(after_help = examples!("seek data --group billing --topic orders --to 2h", "seek data --group billing --topic orders --to latest"))]
    Seek(SeekArgs),
    /// Show the topics' settings, or change how long one's messages stay and how they are stored
    #[command(after_help = examples!("topic data", "topic data clicks --retention-age 1h --compress lz4", "topic data prices --compact"))]
    Topic(TopicArgs),
    /// Delete or erase a topic's messages, or delete a consumer group's positions
    #[command(after_help = examples!("delete data --topic orders", "delete data --topic customer-17 --erase", "delete data --group billing"))]
    Delete(DeleteArgs),
    /// Show offsets, files, queues and consumer lag
    #[command(after_help = examples!("stat data"))]
    Stat {
        /// The store
        dir: PathBuf,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
        /// Print Prometheus's text format
        #[arg(long, conflicts_with = "json")]
        prometheus: bool,
    },
    /// Check every checksum, queue entry and index entry
    #[command(after_help = examples!("verify data"))]
    Verify {
        /// The store
        dir: PathBuf,
        #[command(flatten)]
        index: IndexArgs,
    },
    /// Show what repairing a damaged store would discard, or with --apply, repair it
    #[command(after_help = examples!("repair data", "repair data --apply"))]
    Repair {
        /// The store
        dir: PathBuf,
        /// Make the changes
        #[arg(long)]
        apply: bool,
        #[command(flatten)]
        store: StoreArgs,
    },
    /// Make a consistent copy of a store, which may be in use
    #[command(after_help = examples!("backup data /mnt/backup/monday"))]
    Backup {
        /// The store
        dir: PathBuf,
        /// An empty or a new directory
        to: PathBuf,
    },
    /// Say whether this host suits the store, and what to change if not
    #[command(after_help = examples!("doctor /mnt/data"))]
    Doctor {
        /// A directory on the disk to examine
        #[arg(default_value = ".")]
        dir: PathBuf,
    },
    /// Apply retention, from its flags or from --config, and the topics' own settings
    #[command(after_help = examples!("trim data --retention-age 72h --dry-run"))]
    Trim {
        /// The store
        dir: PathBuf,
        /// Only say what would be deleted
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        store: StoreArgs,
    },
    /// Print a script that makes a shell complete these commands
    #[command(after_help = examples!("completions bash > ~/.local/share/bash-completion/completions/uringlog"))]
    Completions {
        /// The shell
        shell: Shell,
    },
    /// Open a store for writing, which recovers it, take over what a broker has left, say what was done, and close it
    #[command(after_help = examples!("recover /var/rocketmq/store --config broker.conf"))]
    Recover {
        /// The store
        dir: PathBuf,
        #[command(flatten)]
        store: StoreArgs,
    },
}

impl Command {
    /// Whether it has a log, where the others print only warnings and errors.
    pub fn keeps_log(&self) -> bool {
        match self {
            #[cfg(feature = "server")]
            Self::Serve(_) => true,
            _ => false,
        }
    }

    /// The store that the command works on. `bench` and `compare` make stores of their own.
    pub fn store_dir(&self) -> Option<&Path> {
        match self {
            #[cfg(feature = "server")]
            Self::Serve(args) => Some(&args.dir),
            #[cfg(feature = "server")]
            Self::HandBack(args) => Some(&args.dir),
            #[cfg(all(feature = "replication", feature = "server"))]
            Self::Cluster(_) => None,
            Self::Put(PutArgs { dir, .. })
            | Self::Get(GetArgs { dir, .. })
            | Self::Find(FindArgs { dir, .. })
            | Self::Seek(SeekArgs { dir, .. })
            | Self::Delete(DeleteArgs { dir, .. })
            | Self::Topic(TopicArgs { dir, .. })
            | Self::Dump { dir }
            | Self::Stat { dir, .. }
            | Self::Verify { dir, .. }
            | Self::Repair { dir, .. }
            | Self::Backup { dir, .. }
            | Self::Trim { dir, .. }
            | Self::Recover { dir, .. } => Some(dir),
            Self::Bench(_) | Self::Compare(_) | Self::Doctor { .. } | Self::Completions { .. } => None,
        }
    }
}
