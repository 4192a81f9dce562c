//! The `uringlog` command: a load generator and tools for stores, built on the library's public API alone.

mod args;
mod commands;
mod compare;
mod config;
mod fingerprint;
mod host;
mod json;
mod load;
mod location;
mod settings;
mod spread;
mod terminal;
mod text;
mod units;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use uringlog::ErrorKind;

use args::{Cli, Command};
use commands::{doctor, housekeep, maintain, put, read, stat, topic};

/// A mistake in how the command was called, which the argument parser could not see.
#[derive(Debug)]
pub struct Usage(pub String);

impl std::fmt::Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// For a library call whose input all came from the command line.
pub fn invalid_is_usage(error: uringlog::Error) -> anyhow::Error {
    if error.kind() == ErrorKind::InvalidInput { Usage(error.to_string()).into() } else { error.into() }
}

/// Whether the reader of standard output has gone.
pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let keeps_log = cli.command.keeps_log();
    if !keeps_log {
        terminal::show_warnings();
    }
    let Err(error) = run(cli) else { return ExitCode::SUCCESS };
    if is_broken_pipe(&error) {
        return ExitCode::SUCCESS;
    }
    if keeps_log {
        tracing::error!("{error:#}");
    } else {
        terminal::say(format_args!("error: {error:#}"));
    }
    ExitCode::from(match error.downcast_ref::<uringlog::Error>().map(uringlog::Error::kind) {
        Some(ErrorKind::Damaged) => 3,
        _ if error.is::<Usage>() => 2,
        _ => 1,
    })
}

fn run(cli: Cli) -> anyhow::Result<()> {
    #[cfg(feature = "server")]
    if let Command::Serve(args) = &cli.command {
        commands::serve::begin(args)?;
    }
    let config = cli.config.as_deref().map(settings::read_config).transpose()?.unwrap_or_default();
    if let Some(dir) = cli.command.store_dir() {
        location::check(dir, &config.paths)?;
    }
    let base = config.options;
    match cli.command {
        Command::Bench(args) => load::bench(&args, base),
        Command::Compare(args) => compare::run(&args, base),
        #[cfg(feature = "server")]
        Command::Serve(args) => commands::serve::run(*args, base, &config.broker),
        #[cfg(feature = "server")]
        Command::HandBack(args) => commands::handover::hand_back(&args, base, &config.broker),
        #[cfg(all(feature = "replication", feature = "server"))]
        Command::Cluster(args) => commands::cluster::run(&args, base),
        Command::Put(args) => put::run(args, base),
        Command::Dump { dir } => read::dump(&dir, base),
        Command::Get(args) => read::get(&args, base),
        Command::Find(args) => read::find(&args, base),
        Command::Seek(args) => housekeep::seek(&args, base),
        Command::Topic(args) => topic::run(&args, base),
        Command::Delete(args) => housekeep::delete(&args, base),
        Command::Stat { dir, prometheus: true, .. } => stat::prometheus(&dir, base),
        Command::Stat { dir, json, .. } => stat::run(&dir, json, base),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "uringlog", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        Command::Verify { dir, index } => maintain::verify(&dir, index.apply(base)),
        Command::Trim { dir, dry_run, store } => maintain::trim(&dir, dry_run, store.apply(base)),
        Command::Repair { dir, apply, store } => maintain::repair(&dir, apply, store.apply(base)),
        Command::Backup { dir, to } => maintain::backup(&dir, &to, base),
        Command::Doctor { dir } => doctor::run(&dir),
        Command::Recover { dir, store } => maintain::recover(&dir, store.apply(base), &config.broker),
    }
}
