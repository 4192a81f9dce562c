//! `compare`: the same workload on each flush strategy.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use serde::Serialize;
use uringlog::{Flush, IoBackend, Options, WritePath};

use crate::load::{self, Interrupt, Place, Report, Workload};
use crate::settings::StoreArgs;
use crate::terminal::table;
use crate::units::{show_count, show_micros};

#[derive(Debug, Args)]
pub struct CompareArgs {
    /// Also write the results to this directory
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Where the scratch stores go: a directory on the disk to measure
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    workload: Workload,
    #[command(flatten)]
    store: StoreArgs,
}

/// A row. What it leaves unset comes from the flags.
struct Strategy {
    name: &'static str,
    flush: Flush,
    io: Option<IoBackend>,
    write_path: Option<WritePath>,
}

const STRATEGIES: [Strategy; 7] = {
    const fn of(name: &'static str, flush: Flush) -> Strategy {
        Strategy { name, flush, io: None, write_path: None }
    }
    [
        of("group-commit", Flush::GroupCommit),
        Strategy { io: Some(IoBackend::Syscall), ..of("group-commit/syscall", Flush::GroupCommit) },
        Strategy { io: Some(IoBackend::Msync), ..of("group-commit/msync", Flush::GroupCommit) },
        Strategy { write_path: Some(WritePath::Staged), ..of("group-commit/staged", Flush::GroupCommit) },
        of("per-append", Flush::PerAppend),
        of("interval", Flush::Interval),
        of("none", Flush::None),
    ]
};

#[derive(Serialize)]
struct Row {
    strategy: &'static str,
    power_cut_loses: &'static str,
    #[serde(flatten)]
    report: Report,
}

pub fn run(args: &CompareArgs, base: Options) -> Result<()> {
    let interrupt = Interrupt::catch()?;
    if let Some(out) = &args.out {
        fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    }
    let mut rows = Vec::new();
    for strategy in
        STRATEGIES.iter().filter(|strategy| args.store.flush.is_none_or(|flush| flush == strategy.flush))
    {
        let (io, write_path) = (strategy.io.or(args.store.io), strategy.write_path.or(args.store.write_path));
        let options = StoreArgs { flush: Some(strategy.flush), io, write_path, ..args.store.clone() }
            .apply(base.clone());
        let report =
            load::run(strategy.name, &args.workload, &Place::scratch(&args.dir)?, options, &interrupt)?;
        rows.push(Row { strategy: strategy.name, power_cut_loses: power_cut_loses(strategy.flush), report });
        if interrupt.happened() {
            break;
        }
    }

    let json = serde_json::to_string_pretty(&rows)? + "\n";
    if let Some(path) = args.out.as_ref().map(|out| out.join("compare.json")) {
        fs::write(&path, &json).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let text = if args.json { json } else { format!("{}\n\n{}\n", args.workload.describe(), render(&rows)) };
    io::stdout().write_all(text.as_bytes())?;
    rows.iter().try_for_each(|row| row.report.verdict().context(row.strategy))
}

fn power_cut_loses(flush: Flush) -> &'static str {
    match flush {
        Flush::Interval => "the last 500 ms (10 s at a trickle)",
        Flush::None => "all since the last flush, up to 256 MiB",
        _ => "nothing acknowledged",
    }
}

fn render(rows: &[Row]) -> String {
    let header = [
        "strategy",
        "io",
        "msgs/s",
        "ack p50",
        "p99",
        "p99.9",
        "msgs/sync",
        "disk/log",
        "verified",
        "a power cut loses",
    ];
    let cells = |Row { strategy, power_cut_loses, report }: &Row| {
        vec![
            strategy.to_string(),
            report.io.to_owned(),
            show_count(report.msgs_per_sec),
            show_micros(report.ack_us.p50),
            show_micros(report.ack_us.p99),
            show_micros(report.ack_us.p999),
            show_count(report.messages_per_sync()),
            format!("{:.2}×", report.amplification()),
            if report.verified { "yes" } else { "NO" }.to_owned(),
            power_cut_loses.to_string(),
        ]
    };
    table(&header, rows.iter().map(cells), |column| (2..8).contains(&column))
}
