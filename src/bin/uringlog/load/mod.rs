//! The load generator: `bench`, and the runs that `compare` repeats.

mod arrivals;
mod backlog;
mod burst;
mod consumer;
mod latencies;
mod messages;
mod producer;
mod read_back;
#[cfg(feature = "server")]
mod remote;
mod replay;
mod report;
mod run;
mod schedule;
mod series;
mod sizes;
mod store_dir;
mod system;
mod tail;
mod target;
mod workload;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use serde::Serialize;
use uringlog::Options;

pub use backlog::CatchUp;
pub use latencies::{Latencies, Percentiles};
pub use messages::Messages;
pub use report::{Outcome, Report, describe_missed_rate, explain_tail};
pub use series::Interval;
pub use store_dir::StoreDir;
pub use system::Interrupt;
pub use target::Target;
pub use workload::{Workload, as_text};

use crate::settings::StoreArgs;
use crate::{host, json};
use replay::Replay;

#[derive(Debug, Args)]
pub struct BenchArgs {
    /// Keep the store here; it must be empty or missing [default: a scratch store in the current directory]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Send the load to `uringlog serve` or a RocketMQ broker, in topics named bench-0, bench-1 and so on
    #[cfg(feature = "server")]
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["dir", "flush", "io", "write_path", "warm", "segment_size", "queue_file_size", "index_slots", "index_entries",
        "retention_age", "retention_bytes", "delete_when_full", "min_free_bytes", "mlock", "recycle", "no_recycle", "cache_size", "flush_interval",
        "min_sync_interval", "sync_after_write", "retention_consumed", "segment_age"])]
    connect: Option<String>,
    #[command(flatten)]
    load: LoadArgs,
}

/// What `bench` and `compare` both take.
#[derive(Debug, Args)]
pub struct LoadArgs {
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub workload: Workload,
    #[command(flatten)]
    pub store: StoreArgs,
}

impl LoadArgs {
    /// The workload, and what `--replay` names. If that `keeps_pace`, its rate stands in for a missing `--rate`.
    pub fn prepare(&self, base: &Options, keeps_pace: bool) -> Result<(Workload, Option<Replay>)> {
        let mut workload = self.workload.clone();
        workload.check()?;
        let Some(dir) = &self.workload.replay else { return Ok((workload, None)) };
        let mut replay =
            Replay::read(dir, base.clone()).with_context(|| format!("cannot replay {}", dir.display()))?;
        workload.adopt(&replay);
        replay.keeps_pace = keeps_pace && workload.rate.is_none();
        workload.rate = workload.rate.or(keeps_pace.then(|| replay.rate()));
        Ok((workload, Some(replay)))
    }
}

pub fn bench(args: &BenchArgs, base: Options) -> Result<()> {
    let LoadArgs { json, store, .. } = &args.load;
    let (workload, replay) = args.load.prepare(&base, true)?;
    let workload = &workload;
    workload.check_arrivals()?;
    let interrupt = Interrupt::catch()?;
    #[cfg(feature = "server")]
    if let Some(server) = &args.connect {
        check_remote(workload)?;
        // The real topics may be on that server, and their consumers must not get the load.
        let replay = replay.map(|replay| replay.renamed(messages::topic_name));
        let messages = Messages::new(workload, replay, &store.apply(base))?;
        let report = remote::run(server, workload, messages, &interrupt)?;
        return print(&report, *json, &report.outcome);
    }
    let messages = Messages::new(workload, replay, &store.apply(base.clone()))?;
    let store_dir = match &args.dir {
        Some(dir) => StoreDir::kept(dir)?,
        None => StoreDir::scratch(".".as_ref())?,
    };
    let options = store.apply(store_dir.fit_segment_size(base, u64::MAX));
    let report =
        Target::open(workload.clone(), messages, store_dir, options)?.measure_once("bench", &interrupt)?;
    let sync_means = report.outcome.intervals.iter().filter_map(|interval| interval.sync_mean_us);
    if let Some(warning) = sync_means.reduce(f64::max).and_then(host::doubt_sync_time) {
        tracing::warn!("{warning}");
    }
    print(&report, *json, &report.outcome)
}

/// Fails if the workload needs a store in this process.
#[cfg(feature = "server")]
fn check_remote(workload: &Workload) -> Result<(), crate::Usage> {
    if workload.batch > 1 {
        return Err(crate::Usage(
            "--batch needs a local store: --connect sends one message in each request".into(),
        ));
    }
    if workload.backlog > 0 {
        return Err(crate::Usage(
            "--backlog needs a local store, so it cannot be used with --connect".into(),
        ));
    }
    Ok(())
}

fn print(report: &(impl Display + Serialize), as_json: bool, outcome: &Outcome) -> Result<()> {
    let mut out = io::stdout().lock();
    let printed = if as_json { json::write_line(&mut out, report) } else { writeln!(out, "{report}") };
    outcome.verdict()?;
    Ok(printed?)
}
