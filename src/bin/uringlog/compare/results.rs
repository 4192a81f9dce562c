//! All that a comparison found. This is the shape of its JSON.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use serde::Serialize;
use uringlog::Options;

use super::entrant::Entrant;
use super::floor::Floor;
use super::objective::Objective;
use super::ratio::{DIFFERENT, Ratio, SAME, Verdict};
use crate::host::Host;
use crate::load::{CatchUp, Interval, Latencies, Percentiles, Report, Workload, as_text, explain_tail};
use crate::settings::StoreArgs;
use crate::spread::Spread;
use crate::units::show_count;

/// The percentile curve has this many points from p90 to p99, as many from p99 to p99.9, and so on.
const POINTS_PER_NINE: u32 = 8;

#[derive(Debug, Serialize)]
pub struct Results {
    pub version: &'static str,
    pub date: String,
    pub recommendation: Recommendation,
    /// The strategy that the others are compared with: the default, unless that has not run.
    pub reference: &'static str,
    /// Which strategies are undecided, and what would decide them.
    pub undecided: Option<String>,
    /// Reasons to doubt that syncs reach stable storage.
    pub warnings: Vec<String>,
    pub host: Host,
    pub workload: Workload,
    pub seconds_per_round: f64,
    /// That of the reference.
    pub segment_size: u64,
    pub interrupted: bool,
    pub strategies: Vec<Row>,
    pub skipped: Vec<Skipped>,
    /// `None` if it could not be measured.
    pub floor: Option<Floor>,
    pub slo: Option<SloResult>,
    /// `None` without a baseline.
    pub regressions: Option<Vec<String>>,
    /// The floor over the baseline's, if it was shown to have fallen.
    pub slower_host: Option<Ratio>,
}

#[derive(Debug, Serialize)]
pub struct Recommendation {
    pub strategy: &'static str,
    pub flags: String,
    pub rust: String,
    /// One sentence: what to use, what it gains, and what a power cut loses.
    pub reason: String,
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
    /// The paired ratio of its throughput to the reference's. `None` if no pair has ended.
    pub against_default: Option<Ratio>,
    pub p99_against_default: Option<Ratio>,
    /// The one of those that decides, turned so that more is better.
    #[serde(skip)]
    pub score: Option<Ratio>,
    /// `None` for the reference itself.
    pub verdict: Option<Verdict>,
    /// The likely cause of a long tail, if it has one.
    pub tail: Option<String>,
    pub segment_size: u64,
    /// Whether retention was freeing segments in most of its runs.
    pub steady_state: bool,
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
pub struct SloResult {
    #[serde(serialize_with = "as_text")]
    pub objective: Objective,
    pub recommended: Option<&'static str>,
    pub tied_with: Vec<&'static str>,
}

/// How an entrant stands against the reference.
#[derive(Clone, Copy, Debug)]
pub struct Standing {
    throughput: Option<Ratio>,
    p99: Option<Ratio>,
    score: Option<Ratio>,
    is_reference: bool,
}

impl Standing {
    pub fn new(entrant: &Entrant, reference: &Entrant, workload: &Workload) -> Self {
        Self {
            throughput: entrant.throughput_against(reference),
            p99: entrant.p99_against(reference),
            score: entrant.score_against(reference, workload),
            is_reference: entrant.strategy == reference.strategy,
        }
    }
}

impl Row {
    /// `None` if no round has run.
    pub fn new(
        entrant: Entrant,
        standing: Standing,
        store: &StoreArgs,
        options: &Options,
        floor: Option<&Floor>,
    ) -> Option<Self> {
        let Entrant { strategy, reports, .. } = entrant;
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
            against_default: standing.throughput,
            p99_against_default: standing.p99,
            score: standing.score,
            verdict: (!standing.is_reference)
                .then(|| standing.score.map_or(Verdict::Undecided, Ratio::verdict)),
            tail: explain_tail(&reports),
            segment_size: options.segment_size,
            steady_state: 2 * reports.iter().filter(|report| report.steady_state).count() > reports.len(),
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

    pub fn show_slo_rate(&self) -> String {
        self.slo_rate.map_or("none".to_owned(), |rate| show_count(rate as f64))
    }

    /// The round whose p99 lies in the middle.
    pub fn typical_round(&self) -> Option<&Round> {
        let distance = |round: &Round| (round.report.outcome.ack_us.p99 - self.ack_p99_us.median).abs();
        self.rounds.iter().min_by(|a, b| distance(a).total_cmp(&distance(b)))
    }
}

impl Results {
    /// Each interval of a strategy with its round, from 1, and its start in seconds from that of the first run of all.
    pub fn intervals<'a>(&self, row: &'a Row) -> Vec<(usize, f64, &'a Interval)> {
        let rounds = self.strategies.iter().flat_map(|row| &row.rounds);
        let first = rounds.map(|round| round.report.trace.began).min().unwrap_or(UNIX_EPOCH);
        let mut intervals = Vec::new();
        for (number, Round { report, .. }) in (1..).zip(&row.rounds) {
            let began = report.trace.began.duration_since(first).unwrap_or_default().as_secs_f64();
            let seconds = (0..).zip(&report.outcome.intervals);
            intervals.extend(seconds.map(|(second, interval)| (number, began + f64::from(second), interval)));
        }
        intervals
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
/// All that tie with the best share its place, and the rest are ranked in the same way.
pub fn rank(rows: &mut [Row]) {
    // A strategy that has no pair comes last.
    let score = |row: &Row| row.score.unwrap_or_default();
    for durable in [true, false] {
        let mut left: Vec<&mut Row> = rows.iter_mut().filter(|row| row.durable == durable).collect();
        let mut place = 1;
        while let Some(best) = left.iter().map(|row| score(row)).max_by(|a, b| a.median.total_cmp(&b.median))
        {
            let tied: Vec<&mut Row> = left.extract_if(.., |row| ties(score(row), best)).collect();
            let names: Vec<&str> = tied.iter().map(|row| row.strategy).collect();
            for row in tied {
                row.place = place;
                row.tied_with = names.iter().copied().filter(|&name| name != row.strategy).collect();
            }
            place += names.len();
        }
    }
}

/// Two tie unless their intervals show a difference.
fn ties(score: Ratio, best: Ratio) -> bool {
    score.high * DIFFERENT >= best.low || score.low * SAME >= best.high
}
