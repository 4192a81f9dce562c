//! What a run measured.

use std::time::{Duration, SystemTime};
use std::{fmt, slice};

use anyhow::{Result, bail};
use serde::Serialize;

use super::backlog::CatchUp;
use super::producer::Tally;
use super::{Interrupt, Interval, Latencies, Percentiles, Workload, tail};
use crate::spread::Spread;
use crate::terminal::{plain, table};
use crate::units::{show_count, show_micros, show_size};

/// A run has missed its rate if it ends behind its schedule by more than this fraction of its duration.
const MAX_BEHIND: f64 = 0.03;
/// The last acknowledgement may always come this long after the end, because one slow sync is no missed rate.
const OVERRUN_ALLOWED: Duration = Duration::from_millis(100);

/// What a run measured in more detail than its report prints.
#[derive(Debug)]
pub struct Trace {
    pub began: SystemTime,
    pub ack: Latencies,
    pub interval: Duration,
    pub intervals: Vec<Latencies>,
    /// When the log was seen to be in a new segment, in seconds from the start.
    pub rolls: Vec<f64>,
    /// For each range of group sizes, its upper end and how many syncs fell into it.
    pub group_sizes: Vec<(u64, u64)>,
}

/// The part of a report that is the same for a local store and for `--connect`.
#[derive(Debug, Serialize)]
pub struct Outcome {
    pub workload: Workload,
    /// The measured time. For a local store, it includes the final flush.
    pub seconds: f64,
    pub messages: u64,
    pub errors: u64,
    pub msgs_per_sec: f64,
    pub bytes_per_sec: f64,
    /// With a rate, how far sending had fallen behind the schedule at the end.
    pub behind_us: f64,
    /// Whether there was a rate, and it was not held.
    pub rate_missed: bool,
    pub ack_us: Percentiles,
    pub end_to_end_us: Option<Percentiles>,
    pub intervals: Vec<Interval>,
    pub verified: bool,
    pub interrupted: bool,
    /// The first error, or why the read-back failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    failure: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub io: &'static str,
    pub flush: &'static str,
    pub write_path: &'static str,
    pub warm: &'static str,
    #[serde(flatten)]
    pub outcome: Outcome,
    pub syncs: u64,
    /// The syncs that blocked producers made on their own threads.
    pub direct_syncs: u64,
    pub stalls: u64,
    pub append_us: Percentiles,
    /// The processor time of the whole process, load generator included. `None` if nothing was acknowledged.
    pub cpu_us_per_message: Option<f64>,
    pub backlog: Option<CatchUp>,
    pub disk_bytes_written: u64,
    pub log_bytes: u64,
    /// Whether retention was already freeing segments when the measured time began.
    pub steady_state: bool,
    #[serde(skip)]
    pub waits_for_syncs: bool,
    #[serde(skip)]
    pub trace: Trace,
}

impl Outcome {
    /// It is not verified until [`note_read_back`](Self::note_read_back) says so.
    pub fn new(workload: &Workload, tally: Tally, intervals: Vec<Interval>, interrupt: &Interrupt) -> Self {
        let seconds = intervals.iter().map(|interval| interval.seconds).sum();
        // A run that was cut short is judged by the time that it had.
        let length = workload.duration().min(Duration::from_secs_f64(seconds));
        Self {
            workload: workload.clone(),
            seconds,
            messages: tally.ack.count(),
            errors: tally.errors,
            msgs_per_sec: tally.ack.count() as f64 / seconds,
            bytes_per_sec: tally.bytes as f64 / seconds,
            behind_us: tally.behind.as_secs_f64() * 1e6,
            rate_missed: workload.rate.is_some() && missed_rate(&tally, length),
            ack_us: tally.ack.percentiles(),
            end_to_end_us: (workload.consumers > 0).then(|| tally.end_to_end.percentiles()),
            intervals,
            verified: false,
            interrupted: interrupt.happened(),
            failure: tally.first_error.map(|error| format!("{error:#}")),
        }
    }

    pub fn note_read_back(&mut self, checked: &Result<()>) {
        self.verified = checked.is_ok();
        if let Err(error) = checked {
            self.note_failure(format_args!("the read-back failed: {error:#}"));
        }
    }

    pub fn note_failure(&mut self, failure: impl fmt::Display) {
        self.failure.get_or_insert_with(|| failure.to_string());
    }

    /// Fails if the run had an error, or its messages were not read back as they were sent.
    pub fn verdict(&self) -> Result<()> {
        match &self.failure {
            Some(failure) => bail!("{failure}"),
            None => Ok(()),
        }
    }

    /// Writes the report as text. `details` are extra lines to include, and `append` an extra row of latencies.
    pub fn write(
        &self,
        f: &mut fmt::Formatter<'_>,
        details: &str,
        append: Option<Percentiles>,
    ) -> fmt::Result {
        let count = show_count(self.messages as f64);
        let cut_short = if self.interrupted { " (interrupted)" } else { "" };
        let rate = show_count(self.msgs_per_sec);
        let bytes = show_size(self.bytes_per_sec as u64);
        writeln!(f, "workload    {}", plain(self.workload.describe()))?;
        writeln!(f, "messages    {count} in {:.2} s{cut_short}, {} errors", self.seconds, self.errors)?;
        writeln!(f, "throughput  {rate} per second, {bytes}/s")?;
        if let Some(asked) = self.workload.rate
            && self.rate_missed
        {
            writeln!(f, "RATE MISSED {}", describe_missed_rate(self.msgs_per_sec, asked))?;
        }
        writeln!(f, "{details}verified    {}\n", if self.verified { "yes" } else { "NO" })?;
        let rows = [("append", append), ("ack", Some(self.ack_us)), ("end to end", self.end_to_end_us)];
        let rows = rows.into_iter().filter_map(|(name, latency)| {
            let Percentiles { p50, p90, p99, p999, p9999, max } = latency?;
            // A maximum of zero means that nothing was measured.
            let show = |micros: f64| if max > 0.0 { show_micros(micros) } else { "-".to_owned() };
            Some([name.to_owned()].into_iter().chain([p50, p90, p99, p999, p9999, max].map(show)).collect())
        });
        f.write_str(&table(&["latency", "p50", "p90", "p99", "p99.9", "p99.99", "max"], rows, |column| {
            column > 0
        }))
    }
}

/// Whether sending fell behind its schedule, the acknowledgements fell behind sending, or sends were refused.
fn missed_rate(tally: &Tally, length: Duration) -> bool {
    let allowed = length.mul_f64(MAX_BEHIND);
    let attempts = tally.ack.count() + tally.errors;
    tally.behind > allowed
        || tally.overrun > allowed.max(OVERRUN_ALLOWED)
        || tally.errors as f64 > attempts as f64 * MAX_BEHIND
}

pub fn describe_missed_rate(reached: f64, asked: u64) -> String {
    let percent = reached / asked as f64 * 100.0;
    format!(
        "reached {} of the {} per second that --rate asks for ({percent:.1}%)",
        show_count(reached),
        show_count(asked as f64)
    )
}

/// The likely cause of a long tail in the runs of one strategy. A rate that was missed needs no other.
pub fn explain_tail(reports: &[Report]) -> Option<String> {
    let outcomes = || reports.iter().map(|report| &report.outcome);
    if outcomes().any(|outcome| outcome.rate_missed) {
        return None;
    }
    let p50 = Spread::of(outcomes().map(|outcome| outcome.ack_us.p50)).median;
    let p99 = Spread::of(outcomes().map(|outcome| outcome.ack_us.p99)).median;
    let intervals: Vec<Interval> = outcomes().flat_map(|outcome| outcome.intervals.iter().copied()).collect();
    tail::explain(p50, p99, &intervals, reports.first()?.waits_for_syncs)
}

impl Report {
    pub fn amplification(&self) -> f64 {
        self.disk_bytes_written as f64 / self.log_bytes.max(1) as f64
    }

    pub fn messages_per_sync(&self) -> f64 {
        self.outcome.messages as f64 / self.syncs.max(1) as f64
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { flush, io, write_path, warm, .. } = self;
        writeln!(f, "store       flush = {flush}, io = {io}, write path = {write_path}, warm = {warm}")?;
        let [syncs, direct] = [self.syncs, self.direct_syncs].map(|count| show_count(count as f64));
        let disk = show_size(self.disk_bytes_written);
        let log = show_size(self.log_bytes);
        let mut details = format!(
            "syncs       {syncs} ({direct} by the producer), each for {:.1} messages\n\
             device      {disk} written for {log} of log ({:.2}×)\n",
            self.messages_per_sync(),
            self.amplification()
        );
        if let Some(micros) = self.cpu_us_per_message {
            let cores = micros * self.outcome.msgs_per_sec / 1e6;
            details += &format!("processor   {} for each message, {cores:.2} cores\n", show_micros(micros));
        }
        if let Some(backlog) = self.backlog {
            details += &format!("backlog     {backlog}\n");
        }
        if let Some(cause) = explain_tail(slice::from_ref(self)) {
            details += &format!("tail        {cause}\n");
        }
        self.outcome.write(f, &details, Some(self.append_us))
    }
}

#[test]
fn a_rate_is_missed_by_late_sends_late_acknowledgements_or_refusals() {
    let missed = |behind: u64, overrun: u64, errors: u64| {
        let behind = Duration::from_millis(behind);
        let mut tally = Tally { behind, overrun: Duration::from_millis(overrun), errors, ..Tally::default() };
        tally.ack.record_many(Duration::from_millis(1), 1000);
        missed_rate(&tally, Duration::from_secs(1))
    };
    assert!(!missed(29, 99, 10));
    assert!(missed(31, 0, 0));
    assert!(missed(0, 101, 0));
    assert!(missed(0, 0, 100));
}
