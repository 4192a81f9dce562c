//! Holding a comparison against an earlier one.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::results::Row;
use super::spread::Spread;
use super::strategy::Strategy;
use crate::load::Workload;
use crate::units::{show_count, show_micros, show_size};
use crate::{Usage, text};

#[derive(Debug, Deserialize)]
pub struct Baseline {
    workload: Map<String, Value>,
    seconds_per_round: f64,
    segment_size: u64,
    interrupted: bool,
    strategies: Vec<Earlier>,
}

#[derive(Debug, Deserialize)]
struct Earlier {
    strategy: String,
    msgs_per_sec: Spread,
    ack_p99_us: Spread,
}

impl Baseline {
    /// Fails unless the file is of the same workload, and has one of the strategies.
    pub fn read(path: &Path, workload: &Workload, strategies: &[Strategy]) -> Result<Self> {
        let parse = |file: File| Ok(serde_json::from_reader(BufReader::new(text::decode(file)))?);
        let baseline: Self = (File::open(path).map_err(anyhow::Error::from).and_then(parse))
            .with_context(|| format!("cannot use {} as the JSON of an earlier `compare`", path.display()))?;
        if baseline.interrupted {
            tracing::warn!("the baseline is of a comparison that was interrupted");
        }
        let now = serde_json::to_value(workload)?;
        if let Some((name, then)) = baseline.workload.iter().find(|&(name, then)| now[name] != *then) {
            let flag = name.replace('_', "-");
            bail!(Usage(format!(
                "the baseline is of another workload: --{flag} was {then}, and is {}",
                now[name]
            )));
        }
        let lacking: Vec<&str> =
            strategies.iter().map(|it| it.name).filter(|name| baseline.find(name).is_none()).collect();
        if lacking.len() == strategies.len() {
            bail!(Usage("the baseline has none of these strategies".into()));
        } else if !lacking.is_empty() {
            tracing::warn!("the baseline has no figures for {}", lacking.join(", "));
        }
        Ok(baseline)
    }

    pub fn warn_if_unlike(&self, workload: &Workload, segment_size: u64) {
        if (self.seconds_per_round, self.segment_size) != (workload.duration.as_secs_f64(), segment_size) {
            let (seconds, size) = (self.seconds_per_round, show_size(self.segment_size));
            tracing::warn!("the baseline had other settings: runs of {seconds} s, and segments of {size}");
        }
    }

    /// What has become worse by more than the noise, and by more than `tolerance` percent.
    pub fn regressions(&self, rows: &[Row], tolerance: u32) -> Vec<String> {
        let (mut found, share) = (Vec::new(), f64::from(tolerance) / 100.0);
        for (row, earlier) in rows.iter().filter_map(|row| Some((row, self.find(row.strategy)?))) {
            let (then, now) = (earlier.msgs_per_sec, row.msgs_per_sec);
            if !now.ties(then) && now.median < then.median * (1.0 - share) {
                let [then, now] = [then.median, now.median].map(show_count);
                found.push(format!("{}: throughput fell from {then} to {now} per second", row.strategy));
            }
            let (then, now) = (earlier.ack_p99_us, row.ack_p99_us);
            if !now.ties(then) && now.median > then.median * (1.0 + share) {
                let [then, now] = [then.median, now.median].map(show_micros);
                found.push(format!("{}: p99 rose from {then} to {now}", row.strategy));
            }
        }
        found
    }

    fn find(&self, name: &str) -> Option<&Earlier> {
        self.strategies.iter().find(|earlier| earlier.strategy == name)
    }
}
