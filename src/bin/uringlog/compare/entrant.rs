//! One strategy in a comparison: its store, its runs, and their ratios to the reference's.

use anyhow::Result;

use super::ratio::Ratio;
use super::runner::Runner;
use super::strategy::{self, Strategy};
use crate::load::{Report, Target, Workload};

/// Filling a store takes longer than a run. But one store may lie better on the disk than another, so none serves for long.
const RUNS_PER_STORE: usize = 24;

#[derive(Debug)]
pub struct Entrant {
    pub strategy: Strategy,
    pub reports: Vec<Report>,
    /// For each pair, the numbers of this strategy's run and of the reference's.
    pairs: Vec<(usize, usize)>,
    /// The store that the next run goes on with, and how many runs have come before it.
    target: Option<(Target, usize)>,
}

impl Entrant {
    pub fn new(strategy: Strategy) -> Self {
        Self { strategy, reports: Vec::new(), pairs: Vec::new(), target: None }
    }

    /// Adds a run. Returns false if it has failed or was interrupted. If it `may_keep` the store, the next run need not fill another.
    pub fn run(
        &mut self,
        runner: &Runner<'_>,
        workload: &Workload,
        round: u32,
        label: &str,
        may_keep: bool,
    ) -> Result<bool> {
        let (target, _) = match &mut self.target {
            Some(kept) => kept,
            None => self.target.insert((runner.open(self.strategy, workload, round)?, self.reports.len())),
        };
        let report = target.measure(label, runner.interrupt)?;
        if report.outcome.interrupted {
            return Ok(false);
        }
        self.reports.push(report);
        // The stores of all strategies must fit at once. At a rate, paired runs must replay the same stretch.
        let is_small = (1..=target.dir.budget / (2 * strategy::ALL.len() as u64)).contains(&target.settle_at);
        if !(may_keep && is_small && workload.rate.is_none()) || target.runs == RUNS_PER_STORE {
            self.close_store();
        }
        Ok(self.reports.iter().all(|report| report.outcome.verdict().is_ok()))
    }

    /// Verifies the runs that have not been yet.
    pub fn close_store(&mut self) {
        if let Some((target, first)) = self.target.take() {
            target.close(&mut self.reports[first..]);
        }
    }

    /// Pairs the last run with the reference's run that has this number.
    pub fn pair_with(&mut self, theirs: usize) {
        self.pairs.push((self.reports.len() - 1, theirs));
    }

    pub fn throughput_against(&self, reference: &Self) -> Option<Ratio> {
        self.against(reference, |report| report.outcome.msgs_per_sec)
    }

    pub fn p99_against(&self, reference: &Self) -> Option<Ratio> {
        self.against(reference, |report| report.outcome.ack_us.p99)
    }

    /// The ratio that decides, of which more is better: that of the throughput, or at a fixed rate that of the p99.
    pub fn score_against(&self, reference: &Self, workload: &Workload) -> Option<Ratio> {
        match workload.rate {
            Some(_) => self.p99_against(reference).map(Ratio::inverse),
            None => self.throughput_against(reference),
        }
    }

    fn against(&self, reference: &Self, figure: fn(&Report) -> f64) -> Option<Ratio> {
        if self.strategy == reference.strategy {
            return Some(Ratio::ONE);
        }
        let figures = |&(ours, theirs): &(usize, usize)| {
            (figure(&self.reports[ours]), figure(&reference.reports[theirs]))
        };
        Ratio::of_pairs(self.pairs.iter().map(figures))
    }
}
