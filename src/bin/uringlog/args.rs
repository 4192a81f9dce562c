//! The command line. Scripts depend on these names.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::compare::CompareArgs;
use crate::load::BenchArgs;
use crate::put::PutArgs;
use crate::read::{FindArgs, GetArgs};
use crate::settings::{IndexArgs, StoreArgs};

#[derive(Debug, Parser)]
#[command(
    version,
    about = "A durable message store on io_uring, and its load generator",
    after_help = "Sizes are like 1024, 64KiB or 1GiB; durations like 500ms or 5s.\n\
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
    Bench(BenchArgs),
    /// Run the same load on each flush strategy
    Compare(CompareArgs),
    /// Append messages from a file or standard input, and print a receipt for each
    Put(PutArgs),
    /// Print every record in the log, as JSON lines
    Dump {
        /// The store
        dir: PathBuf,
    },
    /// Print the messages of one queue
    Get(GetArgs),
    /// Print the messages that have a key, or the one that has an id
    Find(FindArgs),
    /// Show offsets, files, queues and consumer lag
    Stat {
        /// The store
        dir: PathBuf,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Check every checksum, queue entry and index entry
    Verify {
        /// The store
        dir: PathBuf,
        #[command(flatten)]
        index: IndexArgs,
    },
    /// Show what repairing a damaged store would discard, or with --apply, repair it
    Repair {
        /// The store
        dir: PathBuf,
        /// Make the changes
        #[arg(long)]
        apply: bool,
        #[command(flatten)]
        store: StoreArgs,
    },
    /// Apply retention, from its flags or from --config
    Trim {
        /// The store
        dir: PathBuf,
        /// Only say what would be deleted
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        store: StoreArgs,
    },
    /// Open a store for writing, which recovers it, say what was done, and close it
    Recover {
        /// The store
        dir: PathBuf,
        #[command(flatten)]
        store: StoreArgs,
    },
}
