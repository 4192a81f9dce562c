//! The load generator: `bench`, and the single run that `compare` repeats.

mod arrivals;
mod check;
mod consumer;
mod latencies;
mod messages;
mod producer;
mod report;
mod run;
mod scratch;
mod sizes;
mod system;
mod workload;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use uringlog::Options;

pub use latencies::{Latencies, Percentiles};
pub use messages::Messages;
pub use report::Report;
pub use run::{max_body, run};
pub use scratch::Place;
pub use system::Interrupt;
pub use workload::{Workload, as_text};

use crate::json;
use crate::settings::StoreArgs;

#[derive(Debug, Args)]
pub struct BenchArgs {
    /// Keep the store here; it must be empty or missing [default: a scratch store in the current directory]
    #[arg(long)]
    dir: Option<PathBuf>,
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

pub fn bench(BenchArgs { dir, load }: &BenchArgs, base: Options) -> Result<()> {
    load.workload.check_arrivals()?;
    let messages = Messages::new(&load.workload, max_body(&load.store.apply(base.clone())))?;
    let interrupt = Interrupt::catch()?;
    let place = dir.as_deref().map_or_else(|| Place::scratch(".".as_ref()), Place::kept)?;
    let options = load.store.apply(place.fit(base, u64::MAX));
    let report = run("bench", &load.workload, &messages, &place, options, &interrupt)?;
    let mut out = io::stdout().lock();
    if load.json {
        json::write_line(&mut out, &report)?;
    } else {
        writeln!(out, "{report}")?;
    }
    report.verdict()
}
