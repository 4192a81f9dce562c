//! `--baseline`: finding regressions against the JSON of an earlier comparison.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::results::Row;
use super::spread::Spread;
use super::strategy::{self, Strategy};
use crate::load::Workload;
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
        let now = serde_json::to_value(workload)?;
        let mut baseline = Self::parse(path, &now)
            .with_context(|| format!("cannot use {} as the JSON of an earlier `compare`", path.display()))?;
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
        let strategies = strategies.filter(|name| strategy::ALL.iter().all(|known| known.name != *name));
        if let Some(name) = fields.chain(strategies).next() {
            let quoted = format!("\"{name}\"");
            let line = json.lines().position(|line| line.contains(&quoted)).map_or(1, |at| at + 1);
            bail!("line {line}: {quoted:.64} is neither a field of a workload nor a strategy");
        }
        Ok(baseline)
    }

    pub fn warn_if_settings_differ(&self, workload: &Workload, segment_size: u64) {
        if (self.seconds_per_round, self.segment_size)
            != (workload.duration.as_secs_f64(), segment_size as f64)
        {
            let seconds = self.seconds_per_round;
            let size = show_size(self.segment_size as u64);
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
