//! All that a comparison found. This is the shape of its JSON.

use std::collections::BTreeMap;

use serde::Serialize;
use uringlog::Options;

use super::floor::Floor;
use super::objective::Objective;
use super::spread::{self, Spread};
use super::strategy::Strategy;
use crate::host::Host;
use crate::load::{CatchUp, Latencies, Percentiles, Report, Workload, as_text};
use crate::settings::StoreArgs;

/// The percentile curve has this many points from p90 to p99, as many from p99 to p99.9, and so on.
const POINTS_PER_NINE: u32 = 8;

#[derive(Debug, Serialize)]
pub struct Results {
    pub version: &'static str,
    pub date: String,
    pub host: Host,
    pub workload: Workload,
    pub seconds_per_round: f64,
    pub segment_size: u64,
    pub interrupted: bool,
    pub strategies: Vec<Row>,
    pub skipped: Vec<Skipped>,
    /// `None` if it could not be measured.
    pub floor: Option<Floor>,
    pub slo: Option<Recommendation>,
    /// `None` without a baseline.
    pub regressions: Option<Vec<String>>,
}

/// A strategy, or the floor, that cannot be measured here.
#[derive(Debug, Serialize)]
pub struct Skipped {
    pub name: &'static str,
    pub reason: String,
}

impl Skipped {
    /// Also says so on standard error.
    pub fn warn(name: &'static str, error: &anyhow::Error) -> Self {
        let reason = format!("{error:#}");
        tracing::warn!("skipped {name}: {reason}");
        Self { name, reason }
    }
}

/// The results of one strategy.
#[derive(Debug, Serialize)]
pub struct Row {
    pub strategy: &'static str,
    pub flags: String,
    pub rust: String,
    pub io: &'static str,
    pub durable: bool,
    pub power_cut_loses: String,
    /// The rank, from 1, among the strategies with the same `durable`. It goes by throughput, or at a fixed
    /// rate by p99.
    pub place: usize,
    pub tied_with: Vec<&'static str>,
    pub verified: bool,
    /// Whether any round did not hold `--rate`.
    pub rate_missed: bool,
    pub msgs_per_sec: Spread,
    /// The median throughput over the floor's. Only a durable strategy at full speed has one.
    pub share_of_floor: Option<f64>,
    /// `None` if no round acknowledged a message.
    pub cpu_us_per_message: Option<Spread>,
    pub backlog: Option<Backlog>,
    pub ack_p50_us: Spread,
    pub ack_p99_us: Spread,
    pub ack_p999_us: Spread,
    pub msgs_per_sync: Spread,
    pub write_amplification: Spread,
    /// Quantiles of all rounds together, each with its latency in microseconds.
    pub ack_curve: Vec<(f64, f64)>,
    /// A histogram of appends per sync. The key 8, for example, counts the syncs that covered 5 to 8 appends.
    pub group_sizes: BTreeMap<u64, u64>,
    pub rounds: Vec<Round>,
    pub sweep: Vec<SweepPoint>,
    /// The highest rate that met the objective.
    pub slo_rate: Option<u64>,
}

/// How one strategy's consumers did against `--backlog`.
#[derive(Debug, Serialize)]
pub struct Backlog {
    pub read_msgs_per_sec: Spread,
    pub rounds_caught_up: usize,
    /// Of the rounds that caught up.
    pub caught_up_seconds: Option<Spread>,
    pub unread: Spread,
}

impl Backlog {
    /// `None` if the runs had no backlog.
    fn new(reports: &[Report]) -> Option<Self> {
        let rounds: Vec<CatchUp> = reports.iter().filter_map(|report| report.backlog).collect();
        Some(Self {
            read_msgs_per_sec: Spread::of_any(rounds.iter().map(|round| round.read_msgs_per_sec))?,
            rounds_caught_up: rounds.iter().filter(|round| round.caught_up).count(),
            caught_up_seconds: Spread::of_any(rounds.iter().filter_map(|round| round.caught_up_seconds)),
            unread: Spread::of(rounds.iter().map(|round| round.unread as f64)),
        })
    }
}

#[derive(Debug, Serialize)]
pub struct Round {
    #[serde(flatten)]
    pub report: Report,
    /// The end of each interval that had an acknowledgement, in seconds, with its latencies.
    pub timeline: Vec<(f64, Percentiles)>,
    /// When the log rolled to a new segment, in seconds from the start.
    pub rolls: Vec<f64>,
}

/// One run of `--sweep`. `rate` is what was asked for, and `msgs_per_sec` what was reached.
#[derive(Debug, Serialize)]
pub struct SweepPoint {
    pub rate: u64,
    pub msgs_per_sec: f64,
    pub rate_missed: bool,
    pub ack_us: Percentiles,
}

/// The result of `--slo`.
#[derive(Debug, Serialize)]
pub struct Recommendation {
    #[serde(serialize_with = "as_text")]
    pub objective: Objective,
    pub recommended: Option<&'static str>,
    pub tied_with: Vec<&'static str>,
}

impl Row {
    /// `None` if no round has run.
    pub fn new(
        strategy: Strategy,
        store: &StoreArgs,
        options: &Options,
        floor: Option<&Floor>,
        reports: Vec<Report>,
    ) -> Option<Self> {
        let first_io = reports.first()?.io;
        let io = if reports.iter().all(|report| report.io == first_io) { first_io } else { "mixed" };
        let spread = |figure: fn(&Report) -> f64| Spread::of(reports.iter().map(figure));
        let mut ack = Latencies::default();
        let mut group_sizes = BTreeMap::new();
        for Report { trace, .. } in &reports {
            ack.add(&trace.ack);
            for &(size, syncs) in &trace.group_sizes {
                *group_sizes.entry(size).or_default() += syncs;
            }
        }
        // The curve stops at the highest quantile that the samples can show: p99.9 for 1,000 of them.
        let points = 0..=((ack.count().max(1) as f64).log10() * f64::from(POINTS_PER_NINE)) as u32;
        let quantiles = points.map(|point| 1.0 - 0.1_f64.powf(f64::from(point) / f64::from(POINTS_PER_NINE)));
        let (flags, rust) = strategy.snippets(store);
        let msgs_per_sec = spread(|report| report.outcome.msgs_per_sec);
        let at_full_speed = reports.iter().all(|report| report.outcome.workload.rate.is_none());
        let floor = floor.filter(|_| at_full_speed && strategy.flush.is_durable());
        Some(Self {
            strategy: strategy.name,
            flags,
            rust,
            io,
            durable: strategy.flush.is_durable(),
            power_cut_loses: strategy.power_cut_loses(options),
            place: 1,
            tied_with: Vec::new(),
            verified: reports.iter().all(|report| report.outcome.verified),
            rate_missed: reports.iter().any(|report| report.outcome.rate_missed),
            msgs_per_sec,
            share_of_floor: floor.map(|floor| msgs_per_sec.median / floor.msgs_per_sec.median),
            cpu_us_per_message: Spread::of_any(reports.iter().filter_map(|report| report.cpu_us_per_message)),
            backlog: Backlog::new(&reports),
            ack_p50_us: spread(|report| report.outcome.ack_us.p50),
            ack_p99_us: spread(|report| report.outcome.ack_us.p99),
            ack_p999_us: spread(|report| report.outcome.ack_us.p999),
            msgs_per_sync: spread(Report::messages_per_sync),
            write_amplification: spread(Report::amplification),
            ack_curve: quantiles.map(|quantile| (quantile, ack.micros_at(quantile))).collect(),
            group_sizes,
            rounds: reports.into_iter().map(Round::new).collect(),
            sweep: Vec::new(),
            slo_rate: None,
        })
    }

    /// The round whose p99 lies in the middle.
    pub fn typical_round(&self) -> Option<&Round> {
        let distance = |round: &Round| (round.report.outcome.ack_us.p99 - self.ack_p99_us.median).abs();
        self.rounds.iter().min_by(|a, b| distance(a).total_cmp(&distance(b)))
    }
}

impl Round {
    fn new(report: Report) -> Self {
        let trace = &report.trace;
        let timeline = (1..).zip(&trace.intervals).filter(|(_, latencies)| latencies.count() > 0);
        let timeline = timeline
            .map(|(number, latencies)| ((trace.interval * number).as_secs_f64(), latencies.percentiles()));
        Self { timeline: timeline.collect(), rolls: trace.rolls.clone(), report }
    }
}

/// Gives each row its place. A strategy that can lose messages does not compete with one that cannot.
pub fn rank(rows: &mut [Row], by_throughput: bool) {
    for durable in [true, false] {
        let mut ranked: Vec<&mut Row> = rows.iter_mut().filter(|row| row.durable == durable).collect();
        let spreads: Vec<Spread> =
            ranked.iter().map(|row| if by_throughput { row.msgs_per_sec } else { row.ack_p99_us }).collect();
        let placed: Vec<(usize, &str)> = spread::places(&spreads, by_throughput)
            .into_iter()
            .zip(ranked.iter().map(|row| row.strategy))
            .collect();
        for (row, &(place, name)) in ranked.iter_mut().zip(&placed) {
            row.place = place;
            row.tied_with = placed
                .iter()
                .filter(|other| other.0 == place && other.1 != name)
                .map(|other| other.1)
                .collect();
        }
    }
}
