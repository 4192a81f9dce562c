//! `compare`: the same workload on each flush strategy, in interleaved rounds.

mod baseline;
mod charts;
mod files;
mod floor;
mod objective;
mod page;
mod results;
mod rounds;
mod search;
mod spread;
mod strategy;
mod summary;

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use uringlog::Options;

use crate::host::Host;
use crate::load::{self, Interrupt, LoadArgs, Messages, Report, StoreDir, Workload};
use crate::{json, terminal};
use baseline::Baseline;
use objective::Objective;
use results::{Results, Row};
use rounds::Rounds;
use strategy::Strategy;

/// Small enough that the log rolls to a new segment during a short run.
const SEGMENT_SIZE: u64 = 128 << 20;

#[derive(Debug, Args)]
#[command(
    mut_arg("duration", |arg| arg.default_value("2s")),
    mut_arg("warmup", |arg| arg.default_value("500ms")),
    mut_arg("segment_size", |arg| arg.help("Bytes in each log file [default: 128MiB]"))
)]
pub struct CompareArgs {
    /// Also write an HTML report, its JSON and HdrHistogram logs to this directory
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Where the scratch stores go: a directory on the disk to measure
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    /// The strategies to run, with commas between them; those about recycling need retention [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = strategy::parser(), conflicts_with = "flush")]
    strategies: Vec<String>,
    /// How often to run each
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// Also measure latency at rising rates
    #[arg(long, conflicts_with = "rate")]
    sweep: bool,
    /// Find the highest rate at which each keeps a bound such as p99=2ms, and recommend one
    #[arg(long, value_name = "BOUND", conflicts_with = "rate")]
    slo: Option<Objective>,
    /// The JSON of an earlier comparison; fail if throughput or p99 has become worse
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// How much worse than the baseline still passes
    #[arg(long, value_name = "PERCENT", default_value_t = 10, value_parser = |text: &str| text.trim_end_matches('%').parse::<u32>(), requires = "baseline")]
    tolerance: u32,
    #[command(flatten)]
    load: LoadArgs,
}

pub fn run(args: &CompareArgs, base: Options) -> Result<()> {
    let LoadArgs { workload, store, .. } = &args.load;
    workload.check()?;
    if !args.sweep && args.slo.is_none() {
        workload.check_arrivals()?;
    }
    let picked = strategy::pick(&args.strategies, store, store.apply(base.clone()).has_retention())?;
    let baseline = args.baseline.as_ref().map(|path| Baseline::read(path, workload, &picked)).transpose()?;
    let host = Host::at(&args.dir)?;
    let base = StoreDir::scratch(&args.dir)?.fit_segment_size(base, SEGMENT_SIZE);
    let options = store.apply(base.clone());
    let segment_size = options.segment_size;
    if let Some(baseline) = &baseline {
        baseline.warn_if_settings_differ(workload, segment_size);
    }
    let messages = Messages::new(workload, &options)?;
    if let Some(out) = &args.out {
        ensure!(!out.is_file(), "{} is not a directory", out.display());
        fs::create_dir_all(out)
            .and_then(|()| tempfile::tempfile_in(out))
            .with_context(|| format!("cannot write to {}", out.display()))?;
    }
    let interrupt = Interrupt::catch()?;
    let run_once = |strategy: Strategy, workload: &Workload, label: String| {
        let options = strategy.override_flags(store).apply(base.clone());
        load::run(&label, workload, &messages, &StoreDir::scratch(&args.dir)?, options, &interrupt)
    };

    let Rounds { reports, skipped, floor } =
        rounds::run(args, &picked, &host, &interrupt, |strategy, label| run_once(strategy, workload, label))?;
    let mut rows: Vec<Row> = picked
        .iter()
        .zip(reports)
        .filter_map(|(&strategy, reports)| Row::new(strategy, store, &options, floor.as_ref(), reports))
        .collect();
    ensure!(!rows.is_empty(), "interrupted before any run had ended");
    results::rank(&mut rows, workload.rate.is_none());

    // The first failed run. It stops further runs, and is returned once the results have been reported.
    let mut failure = check_rounds(&rows);
    let mut at_rate = |name: &str, rate: u64| -> Result<Option<Report>> {
        if failure.is_err() || interrupt.happened() {
            return Ok(None);
        }
        let Some(&strategy) = picked.iter().find(|strategy| strategy.name == name) else { return Ok(None) };
        let workload = Workload { rate: Some(rate), ..workload.clone() };
        let report = run_once(strategy, &workload, format!("{name} at {rate}/s"))?;
        failure = report.outcome.verdict().context(strategy.name);
        if failure.is_err() || report.outcome.interrupted {
            return Ok(None);
        }
        Ok(Some(report))
    };
    if args.sweep {
        search::sweep(&mut rows, &mut at_rate)?;
    }
    let slo = match args.slo {
        Some(objective) => search::search(&mut rows, objective, args.rounds, &mut at_rate)?,
        None => None,
    };
    let regressions = match baseline {
        Some(baseline) if !interrupt.happened() => Some(baseline.regressions(&rows, args.tolerance)),
        _ => None,
    };

    let results = Results {
        version: env!("CARGO_PKG_VERSION"),
        date: format!("{:.0}", jiff::Timestamp::now()),
        host,
        workload: workload.clone(),
        seconds_per_round: workload.duration.as_secs_f64(),
        segment_size,
        interrupted: interrupt.happened(),
        regressions,
        strategies: rows,
        skipped,
        floor,
        slo,
    };
    // An error in printing is returned last, so that with a closed pipe the files are still written and a
    // failure is still reported.
    let printed = if args.load.json {
        json::write_line(&mut io::stdout().lock(), &results)
    } else {
        io::stdout().write_all(summary::for_terminal(&results).as_bytes())
    };
    // An interrupted comparison must not count as passed, or overwrite the baseline in `--out`.
    ensure!(
        args.baseline.is_none() || results.regressions.is_some(),
        "interrupted, so the baseline was not checked and no file was written"
    );
    if let Some(out) = &args.out {
        files::write(out, &results)?;
        terminal::say(format_args!("the report is {}", out.join(files::PAGE).display()));
    }
    failure?;
    let regressions = results.regressions.unwrap_or_default();
    ensure!(regressions.is_empty(), "worse than the baseline: {}", regressions.join("; "));
    Ok(printed?)
}

/// Fails with the first round that had an error or did not read its messages back.
fn check_rounds(rows: &[Row]) -> Result<()> {
    for row in rows {
        for round in &row.rounds {
            round.report.outcome.verdict().context(row.strategy)?;
        }
    }
    Ok(())
}
