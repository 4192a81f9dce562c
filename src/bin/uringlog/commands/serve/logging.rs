//! The server's log on standard error: one line for each event, with its time and its level.

use std::fmt::Debug;
use std::io;

use clap::{Args, ValueEnum};
use tracing::Level;
use tracing::field::Field;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::prelude::*;

use crate::terminal::plain;

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Format {
    Text,
    /// One object on each line, with timestamp, level and message
    Json,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Detail {
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(Clone, Copy, Debug, Args)]
#[command(next_help_heading = "Log")]
pub struct LogArgs {
    /// The form of the log's lines
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: Format,
    /// The least important lines that it has
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: Detail,
}

impl LogArgs {
    pub fn start(self) {
        let level = match self.log_level {
            Detail::Error => Level::ERROR,
            Detail::Warn => Level::WARN,
            Detail::Info => Level::INFO,
            Detail::Debug => Level::DEBUG,
        };
        // There is nowhere to report that standard error is closed.
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(io::stderr)
            .with_target(false)
            .with_ansi(false)
            .log_internal_errors(false);
        let escaped = |out: &mut Writer<'_>, _: &Field, value: &dyn Debug| {
            out.write_str(&plain(format_args!("{value:?}")))
        };
        let lines = match self.log_format {
            Format::Text => lines.fmt_fields(debug_fn(escaped)).boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        // openraft warns of each request that fails. The library says what is behind that, once.
        tracing_subscriber::registry().with(lines).with(Targets::new().with_target("uringlog", level)).init();
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    }
}
