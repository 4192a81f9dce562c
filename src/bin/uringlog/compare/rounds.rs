//! The interleaved rounds: each strategy once, and then the floor.

use anyhow::{Result, anyhow};
use uringlog::ErrorKind;

use super::CompareArgs;
use super::floor::{Floor, Probe};
use super::results::Skipped;
use super::strategy::Strategy;
use crate::host::{Host, TMPFS};
use crate::load::{Interrupt, Report};
use crate::{Usage, terminal};

#[derive(Debug)]
pub struct Rounds {
    /// For each strategy, the runs that ended.
    pub reports: Vec<Vec<Report>>,
    pub skipped: Vec<Skipped>,
    pub floor: Option<Floor>,
}

/// `run_once` runs a strategy, and shows the label beside its progress.
pub fn run(
    args: &CompareArgs,
    strategies: &[Strategy],
    host: &Host,
    interrupt: &Interrupt,
    run_once: impl Fn(Strategy, String) -> Result<Report>,
) -> Result<Rounds> {
    let mut reports: Vec<Vec<Report>> = strategies.iter().map(|_| Vec::new()).collect();
    let mut skipped: Vec<Skipped> = Vec::new();
    let mut probe = None;
    let mut floor_error = (host.filesystem == TMPFS).then(|| anyhow!("tmpfs has no device"));
    for round in 0..args.rounds as usize {
        for step in 0..strategies.len() {
            // Each round begins with another strategy, so that none always runs first.
            let index = (round + step) % strategies.len();
            let strategy = strategies[index];
            if interrupt.happened() || skipped.iter().any(|it| it.name == strategy.name) {
                continue;
            }
            match run_once(strategy, format!("round {} of {}: {}", round + 1, args.rounds, strategy.name)) {
                Ok(report) if report.outcome.interrupted => {}
                Ok(report) => reports[index].push(report),
                Err(error) if strategy.is_direct() && is_refused_open(&error) => {
                    if skipped.len() + 1 == strategies.len() {
                        return Err(error.context(format!("{} cannot run here", strategy.name)));
                    }
                    skipped.push(Skipped::warn(strategy.name, &error));
                }
                Err(error) => return Err(error),
            }
        }
        if probe.is_none() {
            probe = Probe::new(&args.load.workload, reports.iter().flatten());
        }
        if let Some(probe) = &mut probe
            && floor_error.is_none()
            && !interrupt.happened()
        {
            let spinner = terminal::spinner("measuring the floor");
            floor_error = probe.measure(&args.dir, interrupt).err();
            spinner.finish_and_clear();
        }
    }
    let floor = match floor_error {
        Some(error) => {
            skipped.push(Skipped::warn("floor", &error));
            None
        }
        None => probe.and_then(|probe| probe.floor()),
    };
    Ok(Rounds { reports, skipped, floor })
}

/// Whether the store would not open on this filesystem, or with these options. The direct write path needs
/// `O_DIRECT`, and segments of whole blocks.
fn is_refused_open(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<uringlog::Error>().map(uringlog::Error::kind);
    kind == Some(ErrorKind::Unsupported) || error.is::<Usage>()
}
