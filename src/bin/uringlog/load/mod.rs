//! The load generator: `bench`, and the single run that `compare` repeats.

mod check;
mod consumer;
mod host;
mod messages;
mod producer;
mod report;
mod run;
mod scratch;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, value_parser};
use serde::Serialize;
use uringlog::Options;

pub use host::Interrupt;
pub use report::Report;
pub use run::run;
pub use scratch::Place;

use crate::settings::StoreArgs;
use crate::{json, units};

#[derive(Debug, Args)]
pub struct BenchArgs {
    /// Keep the store here; it must be empty or missing [default: a scratch store in the current directory]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    workload: Workload,
    #[command(flatten)]
    store: StoreArgs,
}

#[derive(Clone, Debug, Args, Serialize)]
#[command(next_help_heading = "Workload")]
pub struct Workload {
    /// Threads that append
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=4096))]
    pub producers: u32,
    /// Appends that each producer may have unacknowledged; 1 makes it block on each
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..=1 << 20))]
    pub in_flight: u32,
    /// Bytes in each body
    #[arg(long, value_name = "BYTES", default_value = "1KiB", value_parser = units::size)]
    pub size: u64,
    /// Messages per second in all, on a fixed schedule [default: as fast as possible]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    pub rate: Option<u64>,
    /// How long to measure
    #[arg(long, value_name = "D", default_value = "5s", value_parser = units::positive_duration)]
    #[serde(skip)]
    pub duration: Duration,
    /// How long to run before measuring
    #[arg(long, value_name = "D", default_value = "1s", value_parser = units::duration)]
    #[serde(skip)]
    pub warmup: Duration,
    /// Topics to spread the messages over
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=100_000))]
    pub topics: u32,
    /// Queues in each topic
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u32).range(1..=100_000))]
    pub queues: u32,
    /// Threads that tail the queues, each its own share
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u32).range(..=4096))]
    pub consumers: u32,
}

impl Workload {
    pub fn describe(&self) -> String {
        let pace = self.rate.map_or("as fast as possible".to_owned(), |rate| format!("{rate} per second"));
        let (producers, in_flight, size) = (self.producers, self.in_flight, units::show_size(self.size));
        let queues = u64::from(self.topics) * u64::from(self.queues);
        let consumers = self.consumers;
        format!(
            "{size} bodies, {producers} × {in_flight} in flight, {queues} queues, {consumers} consumers, {pace}"
        )
    }
}

pub fn bench(args: &BenchArgs, base: Options) -> Result<()> {
    let interrupt = Interrupt::catch()?;
    let place = args.dir.as_deref().map_or_else(|| Place::scratch(".".as_ref()), Place::kept)?;
    let report = run("bench", &args.workload, &place, args.store.apply(base), &interrupt)?;
    let mut out = io::stdout().lock();
    if args.json {
        json::write_line(&mut out, &report)?;
    } else {
        writeln!(out, "{report}")?;
    }
    report.verdict()
}
