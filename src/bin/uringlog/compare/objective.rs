//! The latency objective that `--slo` takes, such as `p99=2ms`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::load::Report;
use crate::units;

/// A bound on one percentile of the time to an acknowledgement.
#[derive(Clone, Copy, Debug)]
pub struct Objective {
    percent: f64,
    bound: Duration,
}

impl Objective {
    pub fn is_met_by(self, report: &Report) -> bool {
        let outcome = &report.outcome;
        let kept_bound = report.trace.ack.micros_at(self.percent / 100.0) <= self.bound.as_secs_f64() * 1e6;
        outcome.messages > 0 && !outcome.rate_missed && kept_bound
    }
}

impl FromStr for Objective {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const USAGE: &str = "expected a percentile and a bound, such as p99=2ms or p99.9=500us";
        let (name, bound) = text.split_once('=').ok_or(USAGE)?;
        let percent = match name.trim() {
            "max" => 100.0,
            // These two are spelled as in the JSON reports.
            "p999" => 99.9,
            "p9999" => 99.99,
            name => name.strip_prefix('p').and_then(|percent| percent.parse().ok()).ok_or(USAGE)?,
        };
        let bound = units::positive_duration(bound.trim())?;
        if percent > 0.0 && percent <= 100.0 { Ok(Self { percent, bound }) } else { Err(USAGE.into()) }
    }
}

impl fmt::Display for Objective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "p{}={:?}", self.percent, self.bound)
    }
}
