//! What load to generate.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use clap::builder::ArgPredicate;
use serde::{Serialize, Serializer};

use super::arrivals::Arrivals;
use super::replay::Replay;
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
        default_value_if("bodies", ArgPredicate::IsPresent, None),
        default_value_if("replay", ArgPredicate::IsPresent, None)
    )]
    pub size: Option<Sizes>,
    /// Take the bodies from this file, one from each line that is not blank
    #[arg(long, value_name = "FILE", conflicts_with = "size")]
    #[serde(serialize_with = "as_path")]
    pub bodies: Option<PathBuf>,
    /// Take the bodies, topics, queues and arrival times from this store, which is only read; --rate scales the times
    #[arg(long, value_name = "DIR", conflicts_with_all = ["size", "bodies", "batch", "arrivals", "topics", "queues"])]
    #[serde(serialize_with = "as_path")]
    pub replay: Option<PathBuf>,
    /// Messages per second in all, on a schedule, such as 500 or 10k [default: as fast as possible]
    #[arg(long, value_name = "N", value_parser = units::count_in(1_u64..=1_000_000_000))]
    pub rate: Option<u64>,
    /// How that rate is spread over time: steady, poisson, or burst:N for N messages at once
    #[arg(long, value_name = "HOW", default_value = "steady")]
    #[serde(serialize_with = "as_text")]
    pub arrivals: Arrivals,
    /// How long to measure [default: 5s]
    #[arg(long, value_name = "D", value_parser = run_duration)]
    #[serde(skip)]
    pub duration: Option<Duration>,
    /// How long to run before measuring [default: 1s]
    #[arg(long, value_name = "D", value_parser = units::duration)]
    #[serde(skip)]
    pub warmup: Option<Duration>,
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
    pub fn duration(&self) -> Duration {
        self.duration.unwrap_or(Duration::from_secs(5))
    }

    pub fn warmup(&self) -> Duration {
        self.warmup.unwrap_or(Duration::from_secs(1))
    }

    /// Takes over the counts of a replay's topics and queues.
    pub fn adopt(&mut self, replay: &Replay) {
        self.topics = replay.queues.chunk_by(|a, b| a.0 == b.0).count() as u32;
        self.queues = replay.queues.iter().map(|(_, queue)| queue + 1).max().unwrap_or(1);
    }

    pub fn describe(&self) -> String {
        let arrivals =
            if self.replay.is_some() { "as they came".to_owned() } else { self.arrivals.to_string() };
        let pace = self
            .rate
            .map_or("as fast as possible".to_owned(), |rate| format!("{rate} per second, {arrivals}"));
        let bodies = match (&self.replay, &self.bodies) {
            (Some(dir), _) => format!("the messages of {}", dir.display()),
            (None, Some(file)) => format!("bodies from {}", file.display()),
            (None, None) => format!("bodies of {} bytes", self.size.clone().unwrap_or_default()),
        };
        let Self { producers, in_flight, consumers, .. } = self;
        let queues = match self.replay {
            Some(_) => format!("{} topics", self.topics),
            None => format!("{} queues", u64::from(self.topics) * u64::from(self.queues)),
        };
        let mut text = format!("{bodies}, {producers} × {in_flight} in flight");
        if self.batch > 1 {
            text += &format!(" in batches of {}", self.batch);
        }
        text += &format!(", {queues}, {consumers} consumers");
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
                if f64::from(size) > rate as f64 * self.duration().as_secs_f64() =>
            {
                Err(Usage(format!("a burst of {size} is more than --rate gives in the whole --duration")))
            }
            (Some(rate), _)
                if self.batch > 1 && f64::from(self.batch) > rate as f64 * self.duration().as_secs_f64() =>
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

/// A path need not be UTF-8, which JSON must be.
#[allow(clippy::ref_option, reason = "serde passes a reference to the field")]
fn as_path<S: Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(serializer)
}
