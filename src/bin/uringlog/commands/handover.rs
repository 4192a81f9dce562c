//! Moving a store from a RocketMQ broker and back: `hand-back`, and the part that `recover` and `serve` share.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use uringlog::server::{self, Config, Moved};
use uringlog::{Options, Store};

use crate::config::Broker;
use crate::settings::StoreArgs;
use crate::terminal::plain;
use crate::{invalid_is_usage, units};

#[derive(Debug, Args)]
pub struct HandBackArgs {
    /// The store
    pub dir: PathBuf,
    /// Whether the broker has RocketMQ 5's timer wheel [default: whether one has had it in this directory]
    #[arg(long, value_name = "BOOL")]
    timer_wheel: Option<bool>,
    /// Queues for a topic that the server has never listed
    #[arg(long, value_name = "N", value_parser = units::count_in(1..=1024_u32))]
    queues: Option<u32>,
    #[command(flatten)]
    store: StoreArgs,
}

/// The server's settings as far as a `broker.conf` gives them.
pub fn config_of(broker: &Broker) -> Config {
    let config = Config::default()
        .auto_create(!broker.creates_no_topics)
        .auto_create_groups(!broker.creates_no_groups);
    match &broker.delay_levels {
        Some(levels) => config.delay_levels(levels.iter().copied()).retry_delays(levels.iter().copied()),
        None => config,
    }
}

/// Whether a broker has had this directory, so that it may hold work that retention must not delete yet.
pub fn is_brokers(dir: &Path) -> bool {
    let is_new_to_us = dir.join("commitlog").is_dir() && !dir.join("uringlog.state.0").exists();
    let is_replica = dir.join("uringlog.replica.0").exists();
    (is_new_to_us || dir.join("config").is_dir()) && !is_replica
}

/// Options under which the store neither deletes nor delivers anything.
pub fn for_moving(options: Options) -> Options {
    options.without_retention().deliver_timed(false)
}

pub fn hand_back(args: &HandBackArgs, base: Options, broker: &Broker) -> Result<()> {
    let options = for_moving(args.store.apply(base)).create(false);
    let store = Store::open(&args.dir, options).map_err(invalid_is_usage)?;
    let config = args.queues.into_iter().fold(config_of(broker), Config::queues);
    let moved = server::hand_back(&store, &config, args.timer_wheel)?;
    store.close()?;
    print(&mut io::stdout().lock(), "handed back", &moved)?;
    ensure!(
        moved.left_behind.is_empty(),
        "a broker can start, but what is left behind waits until uringlog is back"
    );
    Ok(())
}

pub fn print(out: &mut impl Write, heading: &str, moved: &Moved) -> io::Result<()> {
    let Moved { positions, topics, groups, delayed, timers, retries, transactions, popped, .. } = moved;
    writeln!(out, "{heading:17} {positions} positions, {topics} topics, {groups} groups")?;
    writeln!(
        out,
        "{heading:17} {delayed} delayed messages, {timers} timers, {retries} retries, {transactions} undecided transactions"
    )?;
    if *popped > 0 {
        writeln!(out, "{heading:17} {popped} popped messages that are not acknowledged")?;
    }
    if moved.appended_again > 0 {
        writeln!(out, "{heading:17} {} messages of topics with gaps, appended again", moved.appended_again)?;
    }
    moved.left_behind.iter().try_for_each(|what| writeln!(out, "left behind       {}", plain(what)))
}
