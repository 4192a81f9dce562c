//! `--baseline`: finding regressions against the JSON of an earlier comparison.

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
    strategies: Vec<BaselineRow>,
}

#[derive(Debug, Deserialize)]
struct BaselineRow {
    strategy: String,
    msgs_per_sec: Spread,
    ack_p99_us: Spread,
}

impl Baseline {
    /// Fails unless the file is of the same workload, and has one of the strategies.
    pub fn read(path: &Path, workload: &Workload, strategies: &[Strategy]) -> Result<Self> {
        let parse = || -> Result<Self> {
            let file = File::open(path)?;
            Ok(serde_json::from_reader(BufReader::new(text::decode(file)))?)
        };
        let mut baseline = parse()
            .with_context(|| format!("cannot use {} as the JSON of an earlier `compare`", path.display()))?;
        if baseline.interrupted {
            tracing::warn!("the baseline is of a comparison that was interrupted");
        }
        // A file without these fields is of single messages and no backlog.
        baseline.workload.entry("batch").or_insert(1.into());
        baseline.workload.entry("backlog").or_insert(0.into());
        let now = serde_json::to_value(workload)?;
        if let Some((name, then)) = baseline.workload.iter().find(|&(name, then)| now[name] != *then) {
            let flag = name.replace('_', "-");
            bail!(Usage(format!(
                "the baseline is of another workload: --{flag} was {then}, and is {}",
                now[name]
            )));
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

    pub fn warn_if_settings_differ(&self, workload: &Workload, segment_size: u64) {
        if (self.seconds_per_round, self.segment_size) != (workload.duration.as_secs_f64(), segment_size) {
            let seconds = self.seconds_per_round;
            let size = show_size(self.segment_size);
            tracing::warn!("the baseline had other settings: runs of {seconds} s, and segments of {size}");
        }
    }

    /// What has become worse by more than the noise, and by more than `tolerance` percent.
    pub fn regressions(&self, rows: &[Row], tolerance: u32) -> Vec<String> {
        let mut found = Vec::new();
        let fraction = f64::from(tolerance) / 100.0;
        for row in rows {
            let Some(earlier) = self.find(row.strategy) else { continue };
            let then = earlier.msgs_per_sec;
            let now = row.msgs_per_sec;
            if !now.ties(then) && now.median < then.median * (1.0 - fraction) {
                let [then, now] = [then.median, now.median].map(show_count);
                found.push(format!("{}: throughput fell from {then} to {now} per second", row.strategy));
            }
            let then = earlier.ack_p99_us;
            let now = row.ack_p99_us;
            if !now.ties(then) && now.median > then.median * (1.0 + fraction) {
                let [then, now] = [then.median, now.median].map(show_micros);
                found.push(format!("{}: p99 rose from {then} to {now}", row.strategy));
            }
        }
        found
    }

    fn find(&self, name: &str) -> Option<&BaselineRow> {
        self.strategies.iter().find(|earlier| earlier.strategy == name)
    }
}
