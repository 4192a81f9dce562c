//! What `--out` writes.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::IntervalLogWriterBuilder;

use super::results::{Results, Row};
use super::{page, strategy};

pub const PAGE: &str = "compare.html";

pub fn write(dir: &Path, results: &Results) -> Result<()> {
    let write = |name: &str, bytes: &[u8]| {
        let path = dir.join(name);
        fs::write(&path, bytes).with_context(|| format!("cannot write {}", path.display()))
    };
    write("compare.json", &serde_json::to_vec_pretty(results)?)?;
    write("intervals.csv", intervals_csv(results).as_bytes())?;
    for strategy in strategy::ALL {
        let name = format!("{}.hlog", strategy.name.replace('/', "-"));
        match results.strategies.iter().find(|row| row.strategy == strategy.name) {
            Some(row) => write(&name, &interval_log(row)?)?,
            // Remove any log that an earlier report left, or it would look like a part of this report.
            None => drop(fs::remove_file(dir.join(name))),
        }
    }
    write(PAGE, page::render(results)?.as_bytes())
}

/// No field needs quoting, and one that has no value is empty.
fn intervals_csv(results: &Results) -> String {
    let mut csv = "strategy,round,start_seconds,seconds,msgs_per_sec,ack_p99_us,sync_p99_us,sync_mean_us,stalls,steal_ms,throttled_ms\n".to_owned();
    for row in &results.strategies {
        for (round, start, it) in results.intervals(row) {
            let figures = [
                Some(start),
                Some(it.seconds),
                Some(it.msgs_per_sec),
                it.ack_p99_us,
                it.sync_p99_us,
                it.sync_mean_us,
            ];
            let counts = [it.stalls.map(|stalls| stalls as f64), Some(it.steal_ms), Some(it.throttled_ms)];
            let show = |value: Option<f64>| {
                value.map_or(String::new(), |value| ((value * 1e3).round() / 1e3).to_string())
            };
            csv += &format!(
                "{},{round},{},{}\n",
                row.strategy,
                figures.map(show).join(","),
                counts.map(show).join(",")
            );
        }
    }
    csv
}

/// All of a strategy's rounds, each at the time when it ran.
fn interval_log(row: &Row) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut serializer = V2DeflateSerializer::new();
    let traces = || row.rounds.iter().map(|round| &round.report.trace);
    let began = traces().map(|trace| trace.began).min().context("no round has run")?;
    let mut log = IntervalLogWriterBuilder::new()
        .add_comment(&format!("uringlog, {}: nanoseconds to the acknowledgement", row.strategy))
        .with_start_time(began)
        .with_base_time(began)
        .with_max_value_divisor(1e6)
        .begin_log_with(&mut bytes, &mut serializer)?;
    for trace in traces() {
        for (number, latencies) in (0..).zip(&trace.intervals) {
            let start = trace.began.duration_since(began)? + trace.interval * number;
            log.write_histogram(&latencies.0, start, trace.interval, None)
                .map_err(|cause| anyhow!("{cause}"))?;
        }
    }
    Ok(bytes)
}
