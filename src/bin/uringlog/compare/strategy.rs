//! The strategies that can be compared.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use uringlog::{Flush, IoBackend, WritePath};

use crate::settings::StoreArgs;

/// What a strategy leaves unset comes from the flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strategy {
    pub name: &'static str,
    pub flush: Flush,
    io: Option<IoBackend>,
    write_path: Option<WritePath>,
}

/// If two strategies tie, the one that comes first here is recommended.
pub const ALL: [Strategy; 7] = {
    const fn of(name: &'static str, flush: Flush) -> Strategy {
        Strategy { name, flush, io: None, write_path: None }
    }
    [
        of("group-commit", Flush::GroupCommit),
        Strategy { io: Some(IoBackend::Syscall), ..of("group-commit/syscall", Flush::GroupCommit) },
        Strategy { io: Some(IoBackend::Msync), ..of("group-commit/msync", Flush::GroupCommit) },
        Strategy { write_path: Some(WritePath::Staged), ..of("group-commit/staged", Flush::GroupCommit) },
        of("per-append", Flush::PerAppend),
        of("interval", Flush::Interval),
        of("none", Flush::None),
    ]
};

pub fn parser() -> impl TypedValueParser<Value = String> {
    PossibleValuesParser::new(ALL.map(|strategy| strategy.name))
}

impl Strategy {
    /// The user's flags, with this strategy's choices in place of theirs.
    pub fn override_flags(self, flags: &StoreArgs) -> StoreArgs {
        let io = self.io.or(flags.io);
        let write_path = self.write_path.or(flags.write_path);
        StoreArgs { flush: Some(self.flush), io, write_path, ..flags.clone() }
    }

    /// The flags, and the Rust expression, that choose this strategy.
    pub fn snippets(self, flags: &StoreArgs) -> (String, String) {
        let StoreArgs { io, write_path, warm, .. } = self.override_flags(flags);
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
        if let Some(warm) = warm {
            flags += &format!(" --warm {warm}");
            rust += &format!(".warm(Warm::{warm:?})");
        }
        (flags, rust)
    }

    /// What a power cut can lose under this strategy, with the default flush intervals.
    pub fn power_cut_loses(self) -> &'static str {
        match self.flush {
            Flush::Interval => "the last 500 ms (10 s at a trickle)",
            Flush::None => "all since the last flush, up to 256 MiB",
            _ => "nothing acknowledged",
        }
    }
}
