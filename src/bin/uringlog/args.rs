//! The command line. Scripts depend on these names.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::compare::CompareArgs;
use crate::load::BenchArgs;
use crate::put::PutArgs;
use crate::settings::StoreArgs;

#[derive(Debug, Parser)]
#[command(
    version,
    about = "A durable message store on io_uring, and its load generator",
    after_help = "Sizes are like 1024, 64KiB or 1GiB; durations like 500ms or 5s.\n\
                  Exit status: 0 done, 1 failed, 2 wrong usage, 3 damage found in the store."
)]
pub struct Cli {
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
    /// Open a store for writing, which recovers it, say what was done, and close it
    Recover {
        /// The store
        dir: PathBuf,
        #[command(flatten)]
        store: StoreArgs,
    },
}
