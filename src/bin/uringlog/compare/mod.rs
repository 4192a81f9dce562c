//! `compare`: the same workload on each flush strategy, in short paired runs, and what to use.
//!
//! `rounds` says what runs when, and `runner` opens a store for each `entrant`, one that `steady` has sized. `ratio` has the statistics,
//! and `advice` draws the conclusion. `summary` and `page` show the `results`.

mod advice;
mod baseline;
mod charts;
mod entrant;
mod files;
mod floor;
mod objective;
mod page;
mod ratio;
mod results;
mod rounds;
mod runner;
mod search;
mod steady;
mod strategy;
mod summary;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, value_parser};
use uringlog::Options;

use crate::host::{self, Host};
use crate::load::{Interrupt, LoadArgs, Messages, Report, StoreDir, Workload};
use crate::spread::Spread;
use crate::{json, terminal, units};
use baseline::Baseline;
use entrant::Entrant;
use objective::Objective;
use results::{Results, Row, Skipped, SloResult, Standing};
use rounds::{Found, Plan, Rounds};
use runner::Runner;
use strategy::Strategy;

const BUDGET: Duration = Duration::from_secs(90);
/// Without `--budget`, this many rounds are run however long they take. `--slo` tries a rate this often.
const LEAST_ROUNDS: u32 = 3;
/// The shorter two runs are, the more alike is the host during them.
const SHORT_RUN: Duration = Duration::from_millis(200);
/// A percentile at a fixed rate, or a backlog, needs longer.
const LONG_RUN: Duration = Duration::from_secs(1);

#[derive(Debug, Args)]
#[command(
    mut_arg("duration", |arg| arg.help("How long each run measures [default: 200ms, or 1s at a rate or with a backlog]")),
    mut_arg("warmup", |arg| arg.help("How long to run before measuring [default: until retention frees segments]")),
    mut_arg("segment_size", |arg| arg.help("Bytes in each log file [default: 1MiB to 32MiB, to suit the load]"))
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
    /// Stop after this time, even if some strategies are undecided [default: 90s]
    #[arg(long, value_name = "D", value_parser = units::positive_duration, conflicts_with = "rounds")]
    budget: Option<Duration>,
    /// Run each strategy this often, in place of running each until it is decided
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100))]
    rounds: Option<u32>,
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

impl CompareArgs {
    fn plan(&self) -> Plan {
        match (self.rounds, self.budget) {
            (Some(rounds), _) => Plan::Rounds(rounds),
            (None, Some(time)) => Plan::Budget { time, least_rounds: 1 },
            (None, None) => Plan::Budget { time: BUDGET, least_rounds: LEAST_ROUNDS },
        }
    }

    fn chooses_rates(&self) -> bool {
        self.sweep || self.slo.is_some()
    }
}

pub fn run(args: &CompareArgs, base: Options) -> Result<()> {
    let flags = &args.load.store;
    let (mut workload, replay) = args.load.prepare(&base, !args.chooses_rates())?;
    workload.duration.get_or_insert(if workload.rate.is_some() || workload.backlog > 0 {
        LONG_RUN
    } else {
        SHORT_RUN
    });
    if !args.chooses_rates() {
        workload.check_arrivals()?;
    }
    let has_retention = flags.apply(base.clone()).has_retention() || steady::adds_retention(&workload);
    let picked = strategy::pick(&args.strategies, flags, has_retention)?;
    let read_baseline = |path: &PathBuf| Baseline::read(path, &workload, &picked, args.tolerance);
    let baseline = args.baseline.as_ref().map(read_baseline).transpose()?;
    let host = Host::at(&args.dir)?;
    let largest = flags.apply(StoreDir::scratch(&args.dir)?.fit_segment_size(base.clone(), u64::MAX));
    let messages = Messages::new(&workload, replay, &largest)?;
    if let Some(out) = &args.out {
        ensure!(!out.is_file(), "{} is not a directory", out.display());
        fs::create_dir_all(out)
            .and_then(|()| tempfile::tempfile_in(out))
            .with_context(|| format!("cannot write to {}", out.display()))?;
    }
    let interrupt = Interrupt::catch()?;
    let runner = Runner { dir: &args.dir, flags, base, messages, interrupt: &interrupt };
    let (results, failure) = measure(args, &runner, workload, picked, host, baseline.as_ref())?;
    report(args, results, failure)
}

/// Also returns the first failed run. That stops further runs, and is an error once the results have been reported.
fn measure(
    args: &CompareArgs,
    runner: &Runner<'_>,
    workload: Workload,
    picked: Vec<Strategy>,
    host: Host,
    baseline: Option<&Baseline>,
) -> Result<(Results, Result<()>)> {
    let (picked, mut skipped) = skip_refused(runner, &workload, picked)?;
    let scratch = StoreDir::scratch(&args.dir)?;
    let options = |strategy: Strategy| runner.options(strategy, &workload, &scratch);
    let segment_size = options(picked[0]).segment_size;
    if let Some(baseline) = baseline {
        baseline.warn_if_settings_differ(&workload, segment_size);
    }
    let warnings = doubts(&host, &args.dir);
    let may_add =
        args.strategies.is_empty() && args.rounds.is_none() && picked.iter().any(|it| it.is_direct());
    let Found { entrants, floor, skipped_floor, time_per_run } =
        Rounds::new(runner, &workload, &picked, &host, baseline, args.plan()).run(may_add)?;
    skipped.extend(skipped_floor);
    let mut failure = check_runs(&entrants);
    if entrants[0].reports.is_empty() {
        failure?;
        bail!("interrupted before any run of {} had ended", picked[0].name);
    }

    let slower_host = baseline.and_then(|baseline| baseline.slower_host(floor.as_ref()));
    let regressions = baseline.map(|baseline| baseline.regressions(&entrants, floor.as_ref()));
    let standings: Vec<Standing> =
        entrants.iter().map(|it| Standing::new(it, &entrants[0], &workload)).collect();
    let mut rows = Vec::new();
    for (entrant, standing) in entrants.into_iter().zip(standings) {
        let options = options(entrant.strategy);
        rows.extend(Row::new(entrant, standing, runner.flags, &options, floor.as_ref()));
    }
    rows.sort_by_key(|row| strategy::position(row.strategy));
    results::rank(&mut rows);
    let slo = run_at_rates(args, runner, &mut rows, &workload, &mut failure)?;

    let interrupted = runner.interrupt.happened();
    let results = Results {
        version: env!("CARGO_PKG_VERSION"),
        date: format!("{:.0}", jiff::Timestamp::now()),
        recommendation: advice::recommend(&rows, workload.rate.is_some(), slo.as_ref()),
        reference: rows[0].strategy,
        undecided: advice::undecided(&rows, time_per_run),
        warnings,
        host,
        seconds_per_round: workload.duration().as_secs_f64(),
        workload,
        segment_size,
        interrupted,
        regressions: regressions.filter(|_| !interrupted && failure.is_ok()),
        slower_host,
        strategies: rows,
        skipped,
        floor,
        slo,
    };
    Ok((results, failure))
}

/// Leaves out the strategies that cannot run here. Fails if that is all of them.
fn skip_refused(
    runner: &Runner<'_>,
    workload: &Workload,
    all: Vec<Strategy>,
) -> Result<(Vec<Strategy>, Vec<Skipped>)> {
    let (mut picked, mut skipped) = (Vec::new(), Vec::new());
    let count = all.len();
    for strategy in all {
        match runner.refusal(strategy, workload)? {
            None => picked.push(strategy),
            Some(error) if skipped.len() + 1 == count => {
                return Err(error.context(format!("{} cannot run here", strategy.name)));
            }
            Some(error) => skipped.push(Skipped::warn(strategy.name, &error)),
        }
    }
    Ok((picked, skipped))
}

/// Reasons to doubt that syncs in this directory reach stable storage.
fn doubts(host: &Host, dir: &Path) -> Vec<String> {
    // If no file can be synced here, the runs will say so.
    let micros = host::time_syncs(dir, SHORT_RUN).ok().map(|micros| Spread::of(micros.into_iter()).median);
    micros.and_then(host::doubt_sync_time).into_iter().chain(host.device.doubt_mount()).collect()
}

/// Does what `--sweep` and `--slo` ask for, unless a run has failed.
fn run_at_rates(
    args: &CompareArgs,
    runner: &Runner<'_>,
    rows: &mut [Row],
    workload: &Workload,
    failure: &mut Result<()>,
) -> Result<Option<SloResult>> {
    let duration = args.load.workload.duration.or(Some(LONG_RUN));
    let mut at_rate = |name: &str, rate: u64| -> Result<Option<Report>> {
        let goes_on = failure.is_ok() && !runner.interrupt.happened();
        let Some(at) = strategy::position(name).filter(|_| goes_on) else { return Ok(None) };
        let workload = Workload { rate: Some(rate), duration, ..workload.clone() };
        let report = runner
            .open(strategy::ALL[at], &workload, 0)?
            .measure_once(&format!("{name} at {rate}/s"), runner.interrupt)?;
        *failure = report.outcome.verdict().context(strategy::ALL[at].name);
        Ok((failure.is_ok() && !report.outcome.interrupted).then_some(report))
    };
    if args.sweep {
        search::sweep(rows, &mut at_rate)?;
    }
    let Some(objective) = args.slo else { return Ok(None) };
    search::search(rows, objective, args.rounds.unwrap_or(LEAST_ROUNDS), &mut at_rate)
}

fn report(args: &CompareArgs, results: Results, failure: Result<()>) -> Result<()> {
    // An error in printing is returned last, so that with a closed pipe the files are still written and a
    // failure is still reported.
    let printed = if args.load.json {
        json::write_line(&mut io::stdout().lock(), &results)
    } else {
        io::stdout().write_all(summary::for_terminal(&results).as_bytes())
    };
    // A comparison that was cut short must not count as passed, or overwrite the baseline in `--out`.
    if args.baseline.is_some() && results.regressions.is_none() {
        failure?;
        bail!("interrupted, so the baseline was not checked and no file was written");
    }
    if let Some(out) = &args.out {
        files::write(out, &results)?;
        terminal::say(format_args!("the report is {}", out.join(files::PAGE).display()));
    }
    failure?;
    let regressions = results.regressions.unwrap_or_default();
    ensure!(regressions.is_empty(), "worse than the baseline: {}", regressions.join("; "));
    Ok(printed?)
}

/// Fails with the first run that had an error or did not read its messages back.
fn check_runs(entrants: &[Entrant]) -> Result<()> {
    for entrant in entrants {
        for report in &entrant.reports {
            report.outcome.verdict().context(entrant.strategy.name)?;
        }
    }
    Ok(())
}
