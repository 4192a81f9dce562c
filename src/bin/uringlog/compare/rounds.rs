//! The rounds: short runs of the strategies beside the reference's, and then the floor.
//!
//! A host changes speed within seconds, so only runs that lie next to each other are compared. A strategy drops out once
//! its ratio is settled, which leaves the rest of the budget to the others.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::baseline::Baseline;
use super::entrant::Entrant;
use super::floor::{Floor, Probe};
use super::results::Skipped;
use super::runner::Runner;
use super::strategy::{SYNC_AFTER_WRITE, Strategy};
use crate::host::{Host, TMPFS};
use crate::load::Workload;
use crate::terminal;

/// After this many rounds, the floor says whether a sync after each write is worth trying.
const ROUNDS_TO_CHOOSE: u32 = 3;
/// Fewer runs would lie too close together in time to stand for the host.
const LEAST_RUNS: usize = 12;

/// When the rounds end.
#[derive(Clone, Copy, Debug)]
pub enum Plan {
    /// Each strategy runs this often.
    Rounds(u32),
    /// When all is settled or the time is up, but not before so many rounds.
    Budget { time: Duration, least_rounds: u32 },
}

#[derive(Debug)]
pub struct Rounds<'a> {
    runner: &'a Runner<'a>,
    workload: &'a Workload,
    baseline: Option<&'a Baseline>,
    plan: Plan,
    began: Instant,
    /// The first is the reference.
    entrants: Vec<Entrant>,
    probe: Option<Probe>,
    floor_error: Option<anyhow::Error>,
}

/// What the rounds have found.
#[derive(Debug)]
pub struct Found {
    pub entrants: Vec<Entrant>,
    pub floor: Option<Floor>,
    pub skipped_floor: Option<Skipped>,
    /// The average time of a run, with opening, warming up and reading back.
    pub time_per_run: Duration,
}

impl<'a> Rounds<'a> {
    pub fn new(
        runner: &'a Runner<'a>,
        workload: &'a Workload,
        strategies: &[Strategy],
        host: &Host,
        baseline: Option<&'a Baseline>,
        plan: Plan,
    ) -> Self {
        let entrants = strategies.iter().copied().map(Entrant::new).collect();
        let floor_error = (host.filesystem == TMPFS).then(|| anyhow!("tmpfs has no device"));
        Self { runner, workload, baseline, plan, began: Instant::now(), entrants, probe: None, floor_error }
    }

    /// If it `may_add` a strategy, that is one which the floor suggests.
    pub fn run(mut self, may_add: bool) -> Result<Found> {
        let mut round = 0;
        while self.run_round(round)? {
            self.measure_floor(round);
            round += 1;
            if may_add
                && round == ROUNDS_TO_CHOOSE
                && self.floor().is_some_and(|floor| floor.prefers_sync_after_write())
            {
                self.entrants.push(Entrant::new(SYNC_AFTER_WRITE));
            }
        }
        self.entrants.iter_mut().for_each(Entrant::close_store);
        Ok(Found {
            floor: self.floor(),
            skipped_floor: self.floor_error.as_ref().map(|error| Skipped::warn("floor", error)),
            time_per_run: self.time_per_run(),
            entrants: self.entrants,
        })
    }

    /// Returns whether the round was run to its end.
    fn run_round(&mut self, round: u32) -> Result<bool> {
        let mut open: Vec<usize> =
            (0..self.entrants.len()).filter(|&at| self.needs_runs(at, round)).collect();
        if open.is_empty() {
            return Ok(false);
        }
        open.retain(|&at| at > 0);
        // Each strategy runs before the reference as often as after it, and beside others in turn.
        let turn = (round as usize / 2) % open.len().max(1);
        open.rotate_left(turn);
        let group_size = if matches!(self.plan, Plan::Rounds(_)) { usize::MAX } else { 2 };
        let groups: Vec<&[usize]> =
            if open.is_empty() { vec![&[]] } else { open.chunks(group_size).collect() };
        for group in groups {
            let mut order = group.to_vec();
            order.insert(group.len() / 2, 0);
            if round % 2 == 1 {
                order.reverse();
            }
            if !self.has_time_for(order.len(), round) || !self.run_group(&order, round)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Runs these entrants, among them the reference, and pairs them with that. Returns false if the rounds must end.
    fn run_group(&mut self, order: &[usize], round: u32) -> Result<bool> {
        for &at in order {
            let strategy = self.entrants[at].strategy;
            let label = format!(
                "round {}, {:.0} s: {}",
                round + 1,
                self.began.elapsed().as_secs_f64(),
                strategy.name
            );
            let may_keep = matches!(self.plan, Plan::Budget { .. });
            if !self.entrants[at].run(self.runner, self.workload, round, &label, may_keep)? {
                return Ok(false);
            }
        }
        let theirs = self.entrants[0].reports.len() - 1;
        for &at in order {
            self.entrants[at].pair_with(theirs);
        }
        Ok(true)
    }

    fn needs_runs(&self, at: usize, round: u32) -> bool {
        if let Plan::Rounds(rounds) = self.plan {
            return round < rounds;
        }
        let entrant = &self.entrants[at];
        let score = entrant.score_against(&self.entrants[0], self.workload);
        entrant.reports.len() < LEAST_RUNS
            || (at > 0 && score.is_some_and(|score| !score.is_settled()))
            || self.baseline.is_some_and(|baseline| !baseline.is_settled(entrant, self.floor().as_ref()))
    }

    fn has_time_for(&self, runs: usize, round: u32) -> bool {
        let is_in_time = match self.plan {
            Plan::Budget { time, least_rounds } if round >= least_rounds => {
                self.began.elapsed() + self.time_per_run() * runs as u32 <= time
            }
            _ => true,
        };
        is_in_time && !self.runner.interrupt.happened()
    }

    fn time_per_run(&self) -> Duration {
        let runs: usize = self.entrants.iter().map(|entrant| entrant.reports.len()).sum();
        self.began.elapsed() / runs.max(1) as u32
    }

    fn measure_floor(&mut self, round: u32) {
        if self.probe.is_none() {
            self.probe = Probe::new(self.workload, self.entrants.iter().flat_map(|entrant| &entrant.reports));
        }
        if self.floor_error.is_none()
            && self.has_time_for(1, round)
            && let Some(probe) = &mut self.probe
        {
            let spinner = terminal::spinner("measuring the floor");
            self.floor_error = probe.measure(self.runner.dir, self.runner.interrupt).err();
            spinner.finish_and_clear();
        }
    }

    fn floor(&self) -> Option<Floor> {
        self.probe.as_ref().filter(|_| self.floor_error.is_none())?.floor()
    }
}
