//! `--baseline`: finding regressions against the JSON of an earlier comparison.
//!
//! Its runs cannot be paired with today's, and a host's speed drifts by a fifth within minutes. The floor shows that, since
//! it is measured in each round and no setting of the store moves it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::entrant::Entrant;
use super::floor::Floor;
use super::ratio::{Ratio, Verdict};
use super::strategy::{self, Strategy};
use crate::load::{Report, Workload};
use crate::spread::Spread;
use crate::units::{show_count, show_micros, show_size};
use crate::{Usage, text};

const MAX_LEN: u64 = 64 << 20;

#[derive(Debug, Deserialize)]
pub struct Baseline {
    workload: Map<String, Value>,
    seconds_per_round: f64,
    /// Like every number here, it may have been written with a decimal point.
    segment_size: f64,
    interrupted: bool,
    strategies: Vec<BaselineRow>,
    floor: Option<BaselineFloor>,
    /// How much worse still passes, as a fraction.
    #[serde(skip)]
    tolerance: f64,
}

#[derive(Debug, Deserialize)]
struct BaselineFloor {
    msgs_per_sec: Spread,
    #[serde(default)]
    rounds: Vec<f64>,
}

#[derive(Debug, Deserialize)]
struct BaselineRow {
    strategy: String,
    msgs_per_sec: Spread,
    ack_p99_us: Spread,
    #[serde(default)]
    rounds: Vec<Value>,
}

impl BaselineRow {
    fn throughputs(&self) -> Vec<f64> {
        samples(
            self.msgs_per_sec,
            self.rounds.iter().filter_map(|round| round["msgs_per_sec"].as_f64()).collect(),
        )
    }

    fn p99s(&self) -> Vec<f64> {
        samples(
            self.ack_p99_us,
            self.rounds.iter().filter_map(|round| round["ack_us"]["p99"].as_f64()).collect(),
        )
    }
}

/// The rounds' figures. If they are missing, or someone has changed their spread, that stands in for them.
fn samples(spread: Spread, rounds: Vec<f64>) -> Vec<f64> {
    let is_theirs = Spread::of_any(rounds.iter().copied())
        .is_some_and(|it| (it.median / spread.median - 1.0).abs() < 1e-3);
    if is_theirs { rounds } else { vec![spread.min, spread.median, spread.max] }
}

impl Baseline {
    /// Fails unless the file is of the same workload, and has one of the strategies.
    pub fn read(
        path: &Path,
        workload: &Workload,
        strategies: &[Strategy],
        tolerance_percent: u32,
    ) -> Result<Self> {
        let now = serde_json::to_value(workload)?;
        let mut baseline = Self::parse(path, &now)
            .with_context(|| format!("cannot use {} as the JSON of an earlier `compare`", path.display()))?;
        baseline.tolerance = f64::from(tolerance_percent) / 100.0;
        if baseline.interrupted {
            tracing::warn!("the baseline is of a comparison that was interrupted");
        }
        // A file without these fields is of single messages and no backlog.
        baseline.workload.entry("batch").or_insert(1.into());
        baseline.workload.entry("backlog").or_insert(0.into());
        for (name, now) in now.as_object().into_iter().flatten() {
            // Some tools leave out a field that is null.
            let then = baseline.workload.get(name).unwrap_or(&Value::Null);
            if then != now && (!then.is_number() || then.as_f64() != now.as_f64()) {
                let flag = name.replace('_', "-");
                bail!(Usage(format!(
                    "the baseline is of another workload: --{flag} was {then}, and is {now}"
                )));
            }
        }
        let missing: Vec<&str> = strategies
            .iter()
            .map(|strategy| strategy.name)
            .filter(|name| baseline.find(name).is_none())
            .collect();
        if missing.len() == strategies.len() {
            bail!(Usage("the baseline has none of these strategies".into()));
        } else if !missing.is_empty() {
            tracing::warn!("the baseline has no figures for {}", missing.join(", "));
        }
        Ok(baseline)
    }

    /// Refuses an unknown name where passing over it would leave something unchecked.
    fn parse(path: &Path, workload: &Value) -> Result<Self> {
        let mut json = String::new();
        text::decode(File::open(path)?).take(MAX_LEN).read_to_string(&mut json)?;
        let baseline: Self = serde_json::from_str(&json)?;
        let fields = baseline.workload.keys().filter(|name| workload.get(name).is_none());
        let strategies = baseline.strategies.iter().map(|row| &row.strategy);
        let strategies = strategies.filter(|name| strategy::position(name).is_none());
        if let Some(name) = fields.chain(strategies).next() {
            let quoted = format!("\"{name}\"");
            let line = json.lines().position(|line| line.contains(&quoted)).map_or(1, |at| at + 1);
            bail!("line {line}: {quoted:.64} is neither a field of a workload nor a strategy");
        }
        Ok(baseline)
    }

    pub fn warn_if_settings_differ(&self, workload: &Workload, segment_size: u64) {
        if (self.seconds_per_round, self.segment_size)
            != (workload.duration().as_secs_f64(), segment_size as f64)
        {
            let seconds = self.seconds_per_round;
            let size = show_size(self.segment_size as u64);
            tracing::warn!("the baseline had other settings: runs of {seconds} s, and segments of {size}");
        }
    }

    /// Today's floor over the baseline's, if it was shown to have fallen.
    pub fn slower_host(&self, floor: Option<&Floor>) -> Option<Ratio> {
        self.floors(floor, usize::MAX, usize::MAX).filter(|ratio| ratio.verdict() == Verdict::Worse)
    }

    /// Today's floor over the baseline's, from at most so many of the first rounds of each.
    fn floors(&self, floor: Option<&Floor>, rounds_now: usize, rounds_then: usize) -> Option<Ratio> {
        let earlier = self.floor.as_ref()?;
        let mut then = samples(earlier.msgs_per_sec, earlier.rounds.clone());
        let mut now = floor?.rounds.clone();
        then.truncate(rounds_then);
        now.truncate(rounds_now);
        Ratio::of_samples(&now, &then)
    }

    /// How fast the host was while a strategy ran, against how fast it was when that ran for the baseline.
    fn host_speed(&self, entrant: &Entrant, floor: Option<&Floor>) -> f64 {
        let rounds_then = self.find(entrant.strategy.name).map_or(0, |earlier| earlier.throughputs().len());
        self.floors(floor, entrant.reports.len(), rounds_then).map_or(1.0, |ratio| ratio.median)
    }

    /// Whether more runs would not change what is said of a strategy's throughput.
    pub fn is_settled(&self, entrant: &Entrant, floor: Option<&Floor>) -> bool {
        let bound = lowest_passing(self.tolerance, self.host_speed(entrant, floor));
        self.ratios(entrant).0.is_none_or(|ratio| !(ratio.low..ratio.high).contains(&bound))
    }

    /// What has become worse by more than the noise, the tolerance and the host's own drift.
    pub fn regressions(&self, entrants: &[Entrant], floor: Option<&Floor>) -> Vec<String> {
        let mut found = Vec::new();
        for entrant in entrants {
            let name = entrant.strategy.name;
            let Some(earlier) = self.find(name) else { continue };
            let (throughput, p99) = self.ratios(entrant);
            let host = self.host_speed(entrant, floor);
            if let Some(ratio) = throughput.filter(|&ratio| has_fallen(ratio, self.tolerance, host)) {
                let [then, now] =
                    [1.0, ratio.median].map(|factor| show_count(earlier.msgs_per_sec.median * factor));
                found.push(format!("{name}: throughput fell from {then} to {now} per second"));
            }
            // A p99 varies far more, so its whole interval must lie beyond the tolerance.
            if let Some(ratio) = p99.filter(|ratio| ratio.low * host.min(1.0) > 1.0 + self.tolerance) {
                let [then, now] =
                    [1.0, ratio.median].map(|factor| show_micros(earlier.ack_p99_us.median * factor));
                found.push(format!("{name}: p99 rose from {then} to {now}"));
            }
        }
        found
    }

    /// Today's throughput and p99 over the baseline's.
    fn ratios(&self, entrant: &Entrant) -> (Option<Ratio>, Option<Ratio>) {
        let Some(earlier) = self.find(entrant.strategy.name) else { return (None, None) };
        let now = |figure: fn(&Report) -> f64| -> Vec<f64> { entrant.reports.iter().map(figure).collect() };
        // A run that has acknowledged nothing must count too.
        let throughputs = now(|report| report.outcome.msgs_per_sec.max(1e-9));
        let p99s = now(|report| report.outcome.ack_us.p99);
        (Ratio::of_samples(&throughputs, &earlier.throughputs()), Ratio::of_samples(&p99s, &earlier.p99s()))
    }

    fn find(&self, name: &str) -> Option<&BaselineRow> {
        self.strategies.iter().find(|earlier| earlier.strategy == name)
    }
}

/// `host` is the floor's ratio. A faster disk does not speed up every load, so half of the tolerance always holds.
fn lowest_passing(tolerance: f64, host: f64) -> f64 {
    ((1.0 - tolerance) * host).min(1.0 - tolerance / 2.0)
}

/// The estimate must lie beyond the tolerance, and the whole interval beyond half of it.
fn has_fallen(ratio: Ratio, tolerance: f64, host: f64) -> bool {
    ratio.median < lowest_passing(tolerance, host) && ratio.high < ((1.0 - tolerance / 2.0) * host).min(1.0)
}

#[test]
fn a_fall_of_a_fifth_is_found_and_noise_or_the_drift_of_the_host_is_not() {
    use super::ratio::tests::run;

    let alarms = |truth: f64, host: f64| {
        let raises_alarm = |seed: &u64| {
            let random = &mut fastrand::Rng::with_seed(*seed);
            let then: Vec<f64> = (0..12).map(|_| run(random, 1.0, 0.07)).collect();
            let now: Vec<f64> = (0..20).map(|_| run(random, truth, 0.07)).collect();
            has_fallen(Ratio::of_samples(&now, &then).unwrap(), 0.1, host)
        };
        (0..200).filter(raises_alarm).count()
    };
    for (truth, host) in [(1.0, 1.0), (0.7, 0.7), (0.9, 0.9), (1.0, 1.5)] {
        assert!(alarms(truth, host) <= 6, "{} false alarms at {truth} and {host}", alarms(truth, host));
    }
    for host in [0.7, 1.0, 1.1] {
        assert!(alarms(0.8 * host, host) >= 180, "{} found at {host}", alarms(0.8 * host, host));
    }
}
