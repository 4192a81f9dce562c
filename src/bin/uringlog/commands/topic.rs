//! `topic`: shows the topics' settings, or changes one's.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{ArgGroup, Args};
use serde::Serialize;
use uringlog::{Compression, Options, Store, TopicSettings};

use super::read;
use crate::settings::{IndexArgs, one_of};
use crate::terminal::table;
use crate::{invalid_is_usage, json, units};

#[derive(Debug, Args)]
#[command(group(
    ArgGroup::new("change").multiple(true).requires("name")
        .args(["retention_age", "no_retention_age", "compact", "no_compact", "tombstone_age", "compress"])
))]
pub struct TopicArgs {
    /// The store
    pub dir: PathBuf,
    /// The topic [default: show all]
    name: Option<String>,
    /// Its messages expire at this age, whether that is shorter or longer than the store's
    #[arg(long, value_name = "DURATION", value_parser = units::positive_duration)]
    retention_age: Option<Duration>,
    /// It has no age of its own
    #[arg(long, conflicts_with = "retention_age")]
    no_retention_age: bool,
    /// Only the latest message of each key need be kept
    #[arg(long)]
    compact: bool,
    /// It is not compacted any more
    #[arg(long, conflicts_with_all = ["compact", "tombstone_age"])]
    no_compact: bool,
    /// In a compacted topic, an empty body deletes its key at this age [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = units::positive_duration)]
    tombstone_age: Option<Duration>,
    /// Bodies that arrive unpacked are packed
    #[arg(long, value_name = "CODEC", value_parser = one_of(Compression::ALL, Compression::name))]
    compress: Option<Compression>,
    /// Print one JSON object for each topic
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    index: IndexArgs,
}

#[derive(Serialize)]
struct Shown<'a> {
    topic: &'a str,
    retention_age_ms: Option<u128>,
    compact: bool,
    tombstone_age_ms: Option<u128>,
    compress: &'static str,
}

pub fn run(args: &TopicArgs, base: Options) -> Result<()> {
    let options = args.index.apply(base);
    let topics = match &args.name {
        None => read::open(&args.dir, options)?.topics()?,
        Some(name) if !args.changes() => {
            vec![(
                name.clone(),
                read::open(&args.dir, options)?.topic_settings(name).map_err(invalid_is_usage)?,
            )]
        }
        Some(name) => {
            // A mistake can be undone until the store is next written to or trimmed.
            let options = options.without_retention().deliver_timed(false).create(false);
            let store = Store::open(&args.dir, options).map_err(invalid_is_usage)?;
            let settings = args.apply(store.topic_settings(name).map_err(invalid_is_usage)?);
            store.set_topic(name, settings).map_err(invalid_is_usage)?;
            store.close()?;
            vec![(name.clone(), settings)]
        }
    };
    let out = &mut io::stdout().lock();
    if args.json {
        return Ok(topics
            .iter()
            .try_for_each(|(name, settings)| json::write_line(out, &shown(name, settings)))?);
    }
    let rows = topics.iter().map(|(name, settings)| row(name, settings));
    Ok(writeln!(out, "{}", table(&["topic", "retention age", "compacted", "compression"], rows, |_| false))?)
}

impl TopicArgs {
    fn changes(&self) -> bool {
        let has_value =
            self.retention_age.is_some() || self.tombstone_age.is_some() || self.compress.is_some();
        has_value || self.no_retention_age || self.compact || self.no_compact
    }

    fn apply(&self, old: TopicSettings) -> TopicSettings {
        let old = if self.no_compact {
            old.compact(false).tombstone_age(TopicSettings::default().tombstone_age)
        } else {
            old
        };
        old.retention_age(self.retention_age.or(old.retention_age).filter(|_| !self.no_retention_age))
            .compact(old.compact || self.compact)
            .tombstone_age(self.tombstone_age.unwrap_or(old.tombstone_age))
            .compress(self.compress.unwrap_or(old.compress))
    }
}

fn shown<'a>(topic: &'a str, settings: &TopicSettings) -> Shown<'a> {
    Shown {
        topic,
        retention_age_ms: settings.retention_age.map(|age| age.as_millis()),
        compact: settings.compact,
        tombstone_age_ms: settings.compact.then_some(settings.tombstone_age.as_millis()),
        compress: settings.compress.name(),
    }
}

fn row(name: &str, settings: &TopicSettings) -> Vec<String> {
    let age = match settings.retention_age {
        Some(age) => humantime::format_duration(age).to_string(),
        None if settings.compact => "none".to_owned(),
        None => "the store's".to_owned(),
    };
    let compacted = if settings.compact {
        format!("yes, tombstones stay {}", humantime::format_duration(settings.tombstone_age))
    } else {
        "no".to_owned()
    };
    vec![name.to_owned(), age, compacted, settings.compress.to_string()]
}
