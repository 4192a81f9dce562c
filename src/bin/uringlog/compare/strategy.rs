//! The strategies that can be compared.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use uringlog::{Flush, IoBackend, Options, WritePath};

use crate::Usage;
use crate::settings::StoreArgs;
use crate::units::show_duration;

/// What a strategy leaves unset comes from the flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strategy {
    pub name: &'static str,
    pub flush: Flush,
    io: Option<IoBackend>,
    write_path: Option<WritePath>,
    recycle: Option<bool>,
    sync_after_write: bool,
}

pub const DEFAULT: Strategy = of("group-commit", Flush::GroupCommit);
/// Unless it is named, it runs only where the floor suggests it.
pub const SYNC_AFTER_WRITE: Strategy =
    Strategy { sync_after_write: true, ..on_path("group-commit/direct/sync", WritePath::Direct) };

/// If two strategies tie, the one that comes first here is recommended. The durable ones come before the others.
pub const ALL: [Strategy; 12] = [
    DEFAULT,
    Strategy { io: Some(IoBackend::Syscall), ..of("group-commit/syscall", Flush::GroupCommit) },
    Strategy { io: Some(IoBackend::Msync), ..of("group-commit/msync", Flush::GroupCommit) },
    on_path("group-commit/staged", WritePath::Staged),
    on_path("group-commit/direct", WritePath::Direct),
    SYNC_AFTER_WRITE,
    Strategy { recycle: Some(false), ..of("group-commit/no-recycle", Flush::GroupCommit) },
    Strategy { recycle: Some(true), ..on_path("group-commit/mmap/recycle", WritePath::Mmap) },
    Strategy { recycle: Some(true), ..on_path("group-commit/direct/recycle", WritePath::Direct) },
    of("per-append", Flush::PerAppend),
    of("interval", Flush::Interval),
    of("none", Flush::None),
];

const fn of(name: &'static str, flush: Flush) -> Strategy {
    Strategy { name, flush, io: None, write_path: None, recycle: None, sync_after_write: false }
}

const fn on_path(name: &'static str, path: WritePath) -> Strategy {
    Strategy { write_path: Some(path), ..of(name, Flush::GroupCommit) }
}

/// A strategy's place in [`ALL`].
pub fn position(name: &str) -> Option<usize> {
    ALL.iter().position(|strategy| strategy.name == name)
}

pub fn parser() -> impl TypedValueParser<Value = String> {
    PossibleValuesParser::new(ALL.map(|strategy| strategy.name))
}

/// The strategies with these names, or without names, all that suit the flags.
pub fn pick(names: &[String], flags: &StoreArgs, has_retention: bool) -> Result<Vec<Strategy>, Usage> {
    let mut picked = ALL.to_vec();
    if names.is_empty() {
        // A strategy that chooses what the flags choose anyway would only repeat another.
        let differs = |recycle: bool| has_retention && recycle == flags.no_recycle;
        picked.retain(|strategy| strategy.recycle.is_none_or(differs) && !strategy.sync_after_write);
        picked.retain(|strategy| flags.flush.is_none_or(|flush| flush == strategy.flush));
    } else {
        picked.retain(|strategy| names.iter().any(|name| name == strategy.name));
    }
    match picked.iter().find(|strategy| strategy.recycle.is_some()) {
        Some(Strategy { name, .. }) if !has_retention => Err(Usage(format!(
            "{name} is about the segments that retention frees, so with --consumers it needs --retention-size or --retention-age"
        ))),
        _ => Ok(picked),
    }
}

impl Strategy {
    /// Whether this strategy itself asks for `O_DIRECT`, which not every filesystem has.
    pub fn is_direct(self) -> bool {
        self.write_path == Some(WritePath::Direct)
    }

    /// The user's flags, with this strategy's choices in place of theirs.
    pub fn override_flags(self, flags: &StoreArgs) -> StoreArgs {
        let io = self.io.or(flags.io);
        let write_path = self.write_path.or(flags.write_path);
        let no_recycle = self.recycle.map_or(flags.no_recycle, |recycle| !recycle);
        let sync_after_write = self.sync_after_write || flags.sync_after_write;
        StoreArgs { flush: Some(self.flush), io, write_path, no_recycle, sync_after_write, ..flags.clone() }
    }

    /// The flags, and the Rust expression, that choose this strategy.
    pub fn snippets(self, flags: &StoreArgs) -> (String, String) {
        let StoreArgs {
            io,
            write_path,
            sync_after_write,
            warm,
            no_recycle,
            cache_size,
            flush_interval,
            min_sync_interval,
            ..
        } = self.override_flags(flags);
        let mut flags = format!("--flush {}", self.flush);
        let mut rust = format!("Options::default().flush(Flush::{:?})", self.flush);
        if let Some(io) = io {
            flags += &format!(" --io {io}");
            rust += &format!(".io(IoBackend::{io:?})");
        }
        if let Some(path) = write_path {
            flags += &format!(" --write-path {path}");
            rust += &format!(".write_path(WritePath::{path:?})");
        }
        if sync_after_write && write_path == Some(WritePath::Direct) {
            flags += " --sync-after-write";
            rust += ".sync_after_write(true)";
        }
        if let Some(warm) = warm {
            flags += &format!(" --warm {warm}");
            rust += &format!(".warm(Warm::{warm:?})");
        }
        if no_recycle {
            flags += " --no-recycle";
            rust += ".recycle(false)";
        }
        if let Some(bytes) = cache_size {
            flags += &format!(" --cache-size {bytes}");
            rust += &format!(".cache_size({bytes})");
        }
        if let Some(interval) = flush_interval
            && self.flush == Flush::Interval
        {
            let (word, expression) = duration_snippets(interval);
            flags += &format!(" --flush-interval {word}");
            rust += &format!(".flush_interval({expression})");
        }
        if let Some(interval) = min_sync_interval
            && self.flush == Flush::GroupCommit
        {
            let (word, expression) = duration_snippets(interval);
            flags += &format!(" --min-sync-interval {word}");
            rust += &format!(".min_sync_interval({expression})");
        }
        (flags, rust)
    }

    /// What a power cut can lose under this strategy, in a store with these options.
    pub fn power_cut_loses(self, options: &Options) -> String {
        match self.flush {
            Flush::Interval => {
                format!("the last {} (more at a trickle)", show_duration(options.flush_interval))
            }
            Flush::None => "all since the last flush, up to 256 MiB".to_owned(),
            _ => "nothing acknowledged".to_owned(),
        }
    }
}

/// A duration as a flag takes it, and as a Rust expression.
fn duration_snippets(duration: Duration) -> (String, String) {
    let micros = duration.as_micros();
    let (count, unit, constructor) = if micros.is_multiple_of(1000) {
        (micros / 1000, "ms", "from_millis")
    } else {
        (micros, "us", "from_micros")
    };
    (format!("{count}{unit}"), format!("Duration::{constructor}({count})"))
}
