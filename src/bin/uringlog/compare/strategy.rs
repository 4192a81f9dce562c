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

/// Among equals, the earlier is the one to recommend.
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
    pub fn over(self, flags: &StoreArgs) -> StoreArgs {
        let (io, write_path) = (self.io.or(flags.io), self.write_path.or(flags.write_path));
        StoreArgs { flush: Some(self.flush), io, write_path, ..flags.clone() }
    }

    /// The flags, and the Rust expression, that choose this strategy.
    pub fn to_paste(self, flags: &StoreArgs) -> (String, String) {
        let StoreArgs { io, write_path, warm, .. } = self.over(flags);
        let mut flags = format!("--flush {}", self.flush);
        let mut rust = format!("Options::default().flush(Flush::{:?})", self.flush);
        for (flag, call) in [
            io.map(|io| (format!(" --io {io}"), format!(".io(IoBackend::{io:?})"))),
            write_path
                .map(|path| (format!(" --write-path {path}"), format!(".write_path(WritePath::{path:?})"))),
            warm.map(|warm| (format!(" --warm {warm}"), format!(".warm(Warm::{warm:?})"))),
        ]
        .into_iter()
        .flatten()
        {
            flags += &flag;
            rust += &call;
        }
        (flags, rust)
    }

    /// With the default timers.
    pub fn power_cut_loses(self) -> &'static str {
        match self.flush {
            Flush::Interval => "the last 500 ms (10 s at a trickle)",
            Flush::None => "all since the last flush, up to 256 MiB",
            _ => "nothing acknowledged",
        }
    }
}
