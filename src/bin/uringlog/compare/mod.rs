//! `compare`: the same workload on each flush strategy, in interleaved rounds.

mod baseline;
mod charts;
mod files;
mod objective;
mod page;
mod results;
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
use crate::load::{self, Interrupt, LoadArgs, Messages, Place, Report, Workload};
use crate::{json, terminal};
use baseline::Baseline;
use objective::Objective;
use results::{Results, Row};
use strategy::Strategy;

/// Small enough for a short run to roll.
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
    /// The strategies to run, with commas between them [default: all]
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
    if !args.sweep && args.slo.is_none() {
        workload.check_arrivals()?;
    }
    let is_picked = |it: &Strategy| {
        store.flush.is_none_or(|flush| flush == it.flush)
            && (args.strategies.is_empty() || args.strategies.iter().any(|name| name == it.name))
    };
    let picked: Vec<Strategy> = strategy::ALL.into_iter().filter(is_picked).collect();
    let baseline = args.baseline.as_ref().map(|path| Baseline::read(path, workload, &picked)).transpose()?;
    let (host, base) = (Host::at(&args.dir)?, Place::scratch(&args.dir)?.fit(base, SEGMENT_SIZE));
    let options = store.apply(base.clone());
    let segment_size = options.get_segment_size();
    baseline.as_ref().inspect(|baseline| baseline.warn_if_unlike(workload, segment_size));
    let messages = Messages::new(workload, load::max_body(&options))?;
    if let Some(out) = &args.out {
        ensure!(!out.is_file(), "{} is not a directory", out.display());
        fs::create_dir_all(out)
            .and_then(|()| tempfile::tempfile_in(out))
            .with_context(|| format!("cannot write to {}", out.display()))?;
    }
    let interrupt = Interrupt::catch()?;
    let run_once = |strategy: Strategy, workload: &Workload, label: String| {
        let options = strategy.over(store).apply(base.clone());
        load::run(&label, workload, &messages, &Place::scratch(&args.dir)?, options, &interrupt)
    };

    let mut reports: Vec<Vec<Report>> = picked.iter().map(|_| Vec::new()).collect();
    // Each round begins with another strategy, so that none always runs first.
    let turns = (0..args.rounds as usize)
        .flat_map(|round| (round..round + picked.len()).map(move |turn| (round, turn)));
    for (round, turn) in turns.take_while(|_| !interrupt.happened()) {
        let at = turn % picked.len();
        let report = run_once(
            picked[at],
            workload,
            format!("round {} of {}: {}", round + 1, args.rounds, picked[at].name),
        )?;
        if !report.outcome.interrupted {
            reports[at].push(report);
        }
    }
    let mut rows: Vec<Row> =
        picked.iter().zip(reports).filter_map(|(&it, reports)| Row::new(it, store, reports)).collect();
    ensure!(!rows.is_empty(), "interrupted before any run had ended");
    results::rank(&mut rows, workload.rate.is_none());

    let mut failure = rows.iter().try_for_each(|row| {
        row.rounds.iter().try_for_each(|round| round.report.outcome.verdict().context(row.strategy))
    });
    let mut at_rate = |name: &str, rate: u64| -> Result<Option<Report>> {
        let Some(&strategy) =
            picked.iter().find(|it| it.name == name && failure.is_ok() && !interrupt.happened())
        else {
            return Ok(None);
        };
        let report = run_once(
            strategy,
            &Workload { rate: Some(rate), ..workload.clone() },
            format!("{name} at {rate}/s"),
        )?;
        failure = report.outcome.verdict().context(strategy.name);
        Ok(Some(report).filter(|report| !report.outcome.interrupted && failure.is_ok()))
    };
    if args.sweep {
        search::sweep(&mut rows, &mut at_rate)?;
    }
    let slo = args
        .slo
        .map(|objective| search::search(&mut rows, objective, args.rounds, &mut at_rate))
        .transpose()?
        .flatten();

    let results = Results {
        version: env!("CARGO_PKG_VERSION"),
        date: format!("{:.0}", jiff::Timestamp::now()),
        host,
        workload: workload.clone(),
        seconds_per_round: workload.duration.as_secs_f64(),
        segment_size,
        interrupted: interrupt.happened(),
        regressions: baseline
            .filter(|_| !interrupt.happened())
            .map(|baseline| baseline.regressions(&rows, args.tolerance)),
        strategies: rows,
        slo,
    };
    // A closed pipe must neither cost the files nor hide a failure.
    let printed = if args.load.json {
        json::write_line(&mut io::stdout().lock(), &results)
    } else {
        io::stdout().write_all(summary::for_terminal(&results).as_bytes())
    };
    // Half a comparison must not pass the check, or take the baseline's place.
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
