//! What a run measured.

use std::fmt;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use serde::Serialize;

use super::{Latencies, Percentiles, Workload};
use crate::terminal::{plain, table};
use crate::units::{show_count, show_micros, show_size};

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

#[derive(Debug, Serialize)]
pub struct Report {
    pub io: &'static str,
    pub flush: &'static str,
    pub write_path: &'static str,
    pub warm: &'static str,
    pub workload: Workload,
    /// The measured time, with the final flush.
    pub seconds: f64,
    pub messages: u64,
    pub errors: u64,
    pub syncs: u64,
    /// The syncs that a lone producer made on its own thread.
    pub direct_syncs: u64,
    pub stalls: u64,
    pub msgs_per_sec: f64,
    pub bytes_per_sec: f64,
    /// With a rate, how far sending had fallen behind the schedule at the end.
    pub behind_us: f64,
    pub append_us: Percentiles,
    pub ack_us: Percentiles,
    pub end_to_end_us: Option<Percentiles>,
    pub disk_bytes_written: u64,
    pub log_bytes: u64,
    pub verified: bool,
    pub interrupted: bool,
    /// The first error, or why the read-back failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    #[serde(skip)]
    pub trace: Trace,
}

impl Report {
    pub fn amplification(&self) -> f64 {
        self.disk_bytes_written as f64 / self.log_bytes.max(1) as f64
    }

    pub fn messages_per_sync(&self) -> f64 {
        self.messages as f64 / self.syncs.max(1) as f64
    }

    pub fn verdict(&self) -> Result<()> {
        match &self.failure {
            Some(failure) => bail!("{failure}"),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |count: u64| show_count(count as f64);
        let cut_short = if self.interrupted { " (interrupted)" } else { "" };
        writeln!(
            f,
            "store       flush = {}, io = {}, write path = {}, warm = {}",
            self.flush, self.io, self.write_path, self.warm
        )?;
        writeln!(f, "workload    {}", plain(self.workload.describe()))?;
        writeln!(
            f,
            "messages    {} in {:.2} s{cut_short}, {} errors",
            count(self.messages),
            self.seconds,
            self.errors
        )?;
        writeln!(
            f,
            "throughput  {} per second, {}/s",
            show_count(self.msgs_per_sec),
            show_size(self.bytes_per_sec as u64)
        )?;
        writeln!(
            f,
            "syncs       {} ({} by the producer), each for {:.1} messages",
            count(self.syncs),
            count(self.direct_syncs),
            self.messages_per_sync()
        )?;
        let (disk, log) = (show_size(self.disk_bytes_written), show_size(self.log_bytes));
        writeln!(f, "device      {disk} written for {log} of log ({:.2}×)", self.amplification())?;
        writeln!(f, "verified    {}\n", if self.verified { "yes" } else { "NO" })?;
        f.write_str(&latency_table(Some(self.append_us), self.ack_us, self.end_to_end_us))
    }
}

pub fn latency_table(
    append: Option<Percentiles>,
    ack: Percentiles,
    end_to_end: Option<Percentiles>,
) -> String {
    let rows = [("append", append), ("ack", Some(ack)), ("end to end", end_to_end)];
    let rows = rows.into_iter().filter_map(|(name, latency)| {
        let Percentiles { p50, p90, p99, p999, p9999, max } = latency?;
        // Without a sample there is no figure.
        let show = |micros: f64| if max > 0.0 { show_micros(micros) } else { "-".to_owned() };
        Some([name.to_owned()].into_iter().chain([p50, p90, p99, p999, p9999, max].map(show)).collect())
    });
    table(&["latency", "p50", "p90", "p99", "p99.9", "p99.99", "max"], rows, |column| column > 0)
}
