//! What load to generate.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::ArgPredicate;
use serde::{Serialize, Serializer};

use super::arrivals::Arrivals;
use super::sizes::Sizes;
use crate::{Usage, units};

#[derive(Clone, Debug, Args, Serialize)]
#[command(next_help_heading = "Workload")]
pub struct Workload {
    /// Threads that append
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = units::count_in(1_u32..=4096))]
    pub producers: u32,
    /// Messages that each producer may have unacknowledged; 1 makes it block on each
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = units::count_in(1_u32..=1 << 20))]
    pub in_flight: u32,
    /// Messages in each append; every other count stays in messages
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = units::count_in(1_u32..=1 << 20))]
    pub batch: u32,
    /// Bytes in each body: one size, a range such as 128..4KiB, or a weighted mix such as 128:9,64KiB:1
    #[arg(
        long,
        value_name = "BYTES",
        default_value = "1KiB",
        default_value_if("bodies", ArgPredicate::IsPresent, None)
    )]
    pub size: Option<Sizes>,
    /// Take the bodies from this file, one from each line that is not blank
    #[arg(long, value_name = "FILE", conflicts_with = "size")]
    pub bodies: Option<PathBuf>,
    /// Messages per second in all, on a schedule, such as 500 or 10k [default: as fast as possible]
    #[arg(long, value_name = "N", value_parser = units::count_in(1_u64..=1_000_000_000))]
    pub rate: Option<u64>,
    /// How that rate is spread over time: steady, poisson, or burst:N for N messages at once
    #[arg(long, value_name = "HOW", default_value = "steady")]
    #[serde(serialize_with = "as_text")]
    pub arrivals: Arrivals,
    /// How long to measure
    #[arg(long, value_name = "D", default_value = "5s", value_parser = run_duration)]
    #[serde(skip)]
    pub duration: Duration,
    /// How long to run before measuring
    #[arg(long, value_name = "D", default_value = "1s", value_parser = units::duration)]
    #[serde(skip)]
    pub warmup: Duration,
    /// Topics to spread the messages over
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = units::count_in(1_u32..=100_000))]
    pub topics: u32,
    /// Queues in each topic
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = units::count_in(1_u32..=100_000))]
    pub queues: u32,
    /// Threads that tail the queues, each its own share
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = units::count_in(0_u32..=4096))]
    pub consumers: u32,
    /// Append this many messages before measuring, so that the consumers start behind
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = units::count)]
    pub backlog: u64,
}

impl Workload {
    pub fn describe(&self) -> String {
        let pace = self
            .rate
            .map_or("as fast as possible".to_owned(), |rate| format!("{rate} per second, {}", self.arrivals));
        let bodies = match (&self.bodies, &self.size) {
            (Some(file), _) => format!("bodies from {}", file.display()),
            (None, size) => format!("bodies of {} bytes", size.clone().unwrap_or_default()),
        };
        let Self { producers, in_flight, consumers, .. } = self;
        let queues = u64::from(self.topics) * u64::from(self.queues);
        let mut text = format!("{bodies}, {producers} × {in_flight} in flight");
        if self.batch > 1 {
            text += &format!(" in batches of {}", self.batch);
        }
        text += &format!(", {queues} queues, {consumers} consumers");
        if self.backlog > 0 {
            text += &format!(" that start {} messages behind", self.backlog);
        }
        format!("{text}, {pace}")
    }

    /// How many appends each producer may have unacknowledged.
    pub fn appends_in_flight(&self) -> u32 {
        self.in_flight / self.batch
    }

    /// How many messages all producers together may have unacknowledged.
    pub fn window(&self) -> u64 {
        u64::from(self.producers) * u64::from(self.appends_in_flight() * self.batch)
    }

    /// Fails if `--batch` or `--backlog` does not go with the other flags.
    pub fn check(&self) -> Result<(), Usage> {
        let Self { batch, in_flight, .. } = self;
        if batch > in_flight {
            return Err(Usage(format!(
                "--batch is {batch}, but --in-flight allows only {in_flight} unacknowledged messages"
            )));
        }
        if self.backlog > 0 && self.consumers == 0 {
            return Err(Usage("--backlog needs --consumers, to read it".into()));
        }
        Ok(())
    }

    pub fn check_arrivals(&self) -> Result<(), Usage> {
        match (self.rate, self.arrivals) {
            (None, Arrivals::Poisson | Arrivals::Burst(_)) => Err(Usage("--arrivals needs --rate".into())),
            (Some(rate), Arrivals::Burst(size))
                if f64::from(size) > rate as f64 * self.duration.as_secs_f64() =>
            {
                Err(Usage(format!("a burst of {size} is more than --rate gives in the whole --duration")))
            }
            (Some(rate), _)
                if self.batch > 1 && f64::from(self.batch) > rate as f64 * self.duration.as_secs_f64() =>
            {
                Err(Usage(format!(
                    "a batch of {} is more than --rate gives in the whole --duration",
                    self.batch
                )))
            }
            _ => Ok(()),
        }
    }
}

fn run_duration(text: &str) -> Result<Duration, String> {
    let duration = units::duration(text)?;
    if duration.as_millis() < 10 { Err("expected at least 10ms".to_owned()) } else { Ok(duration) }
}

pub fn as_text<S: Serializer>(value: &impl std::fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}
