//! The store options that commands share.

use std::fs::File;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use uringlog::{Flush, IoBackend, Options, Warm, WritePath};

use crate::config::{self, Config};
use crate::units;

#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Store options")]
pub struct StoreArgs {
    /// When appends are acknowledged [default: group-commit]
    #[arg(long, value_parser = one_of(Flush::ALL, Flush::name))]
    pub flush: Option<Flush>,
    /// How the kernel is asked to allocate, warm and sync [default: auto]
    #[arg(long, value_parser = one_of(IoBackend::ALL, IoBackend::name))]
    pub io: Option<IoBackend>,
    /// How bytes get into the log's files [default: mmap]
    #[arg(long, value_parser = one_of(WritePath::ALL, WritePath::name))]
    pub write_path: Option<WritePath>,
    /// On the direct write path, follow each write with a sync, in place of writing with O_DSYNC
    #[arg(long)]
    pub sync_after_write: bool,
    /// How pages ahead of the tail are prepared [default: auto]
    #[arg(long, value_parser = one_of(Warm::ALL, Warm::name))]
    pub warm: Option<Warm>,
    /// Bytes in each log file of a new store [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub segment_size: Option<u64>,
    /// Bytes in each queue file of a new store [default: 6000000]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub queue_file_size: Option<u64>,
    #[command(flatten)]
    pub index: IndexArgs,
    /// Delete segments whose records are all older than this [default: never]
    #[arg(long, value_name = "D", value_parser = units::duration)]
    pub retention_age: Option<Duration>,
    /// Delete the oldest segments while the log is longer than this [default: never]
    #[arg(long = "retention-size", value_name = "SIZE", value_parser = units::size)]
    pub retention_bytes: Option<u64>,
    /// Delete the oldest segments once every group that reads them has passed them
    #[arg(long)]
    pub retention_consumed: bool,
    /// Roll a segment whose first message is this old, so that a quiet store expires too [default: never]
    #[arg(long, value_name = "D", value_parser = units::positive_duration)]
    pub segment_age: Option<Duration>,
    /// On a full disk, delete the oldest segments rather than refuse appends
    #[arg(long)]
    pub delete_when_full: bool,
    /// Free space to leave on the disk [default: 64MiB, or a twentieth of a small filesystem]
    #[arg(long = "min-free", value_name = "SIZE", value_parser = units::size)]
    pub min_free_bytes: Option<u64>,
    /// The largest body [default: 4MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub max_message_size: Option<u64>,
    /// Delete the segments that retention frees, and reuse none
    #[arg(long, overrides_with = "recycle")]
    pub no_recycle: bool,
    /// Reuse those segments, which is the default
    #[arg(long, overrides_with = "no_recycle")]
    pub recycle: bool,
    /// The most page cache to keep for the log behind the tail [default: the kernel decides]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub cache_size: Option<u64>,
    /// The least time between the syncs of --flush group-commit, such as 1ms [default: 0s]
    #[arg(long, value_name = "D", value_parser = units::sync_interval)]
    pub min_sync_interval: Option<Duration>,
    /// The timer of --flush interval [default: 500ms]
    #[arg(long, value_name = "D", value_parser = units::positive_duration)]
    pub flush_interval: Option<Duration>,
    /// Keep the segment being written in memory
    #[arg(long)]
    pub mlock: bool,
}

#[derive(Clone, Debug, Default, Args)]
pub struct IndexArgs {
    /// Hash slots in each index file: maxHashSlotNum [default: 5000000]
    #[arg(long, value_name = "N")]
    index_slots: Option<u32>,
    /// Entries in each index file: maxIndexNum [default: 20000000]
    #[arg(long, value_name = "N")]
    index_entries: Option<u32>,
}

/// Sets each option whose flag was given.
macro_rules! set {
    ($options:ident from $args:ident: $($name:ident),+) => {$(
        if let Some(value) = $args.$name {
            $options = $options.$name(value);
        }
    )+};
}

impl StoreArgs {
    /// `options` with every flag that was given set on top.
    pub fn apply(&self, mut options: Options) -> Options {
        set!(options from self: flush, io, write_path, warm, segment_size, queue_file_size, max_message_size);
        set!(options from self: retention_age, retention_bytes, min_free_bytes, cache_size, flush_interval);
        set!(options from self: segment_age, min_sync_interval);
        if self.retention_consumed {
            options = options.retention_consumed(true);
        }
        if self.sync_after_write {
            options = options.sync_after_write(true);
        }
        if self.no_recycle {
            options = options.recycle(false);
        }
        if self.delete_when_full {
            options = options.delete_when_full(true);
        }
        if self.mlock {
            options = options.mlock(true);
        }
        self.index.apply(options)
    }
}

impl IndexArgs {
    pub fn apply(&self, mut options: Options) -> Options {
        set!(options from self: index_slots, index_entries);
        options
    }
}

/// Reads a `broker.conf`, and prints the warnings about it.
pub fn read_config(path: &Path) -> Result<Config> {
    let parsed = File::open(path).map_err(anyhow::Error::from).and_then(config::parse);
    let config = parsed.with_context(|| format!("cannot use {}", path.display()))?;
    for warning in &config.warnings {
        tracing::warn!("{}: {warning}", path.display());
    }
    if !config.ignored.is_empty() {
        tracing::warn!("these settings in {} have no effect: {}", path.display(), config.ignored.join(", "));
    }
    Ok(config)
}

pub fn one_of<T>(all: &[T], name: fn(T) -> &'static str) -> impl TypedValueParser<Value = T>
where
    T: Copy + Send + Sync + FromStr<Err = uringlog::Error> + 'static,
{
    PossibleValuesParser::new(all.iter().copied().map(name)).try_map(|text: String| text.parse())
}
