//! The store options that commands share.

use std::str::FromStr;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use uringlog::{Flush, IoBackend, Options, Warm, WritePath};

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
    /// How pages ahead of the tail are prepared [default: auto]
    #[arg(long, value_parser = one_of(Warm::ALL, Warm::name))]
    pub warm: Option<Warm>,
    /// Bytes in each log file of a new store [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub segment_size: Option<u64>,
    /// The largest body [default: 4MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub max_message_size: Option<u64>,
    /// Keep the segment being written in memory
    #[arg(long)]
    pub mlock: bool,
}

impl StoreArgs {
    /// `options` with every flag that was given set on top.
    pub fn apply(&self, mut options: Options) -> Options {
        macro_rules! set {
            ($($name:ident),+) => {$(
                if let Some(value) = self.$name {
                    options = options.$name(value);
                }
            )+};
        }
        set!(flush, io, write_path, warm, segment_size, max_message_size);
        if self.mlock { options.mlock(true) } else { options }
    }
}

fn one_of<T>(all: &[T], name: fn(T) -> &'static str) -> impl TypedValueParser<Value = T>
where
    T: Copy + Send + Sync + FromStr<Err = uringlog::Error> + 'static,
{
    PossibleValuesParser::new(all.iter().copied().map(name)).try_map(|text: String| text.parse())
}
