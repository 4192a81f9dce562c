//! `delete` and `seek`: the commands that change a topic or a consumer group.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgGroup, Args};
use uringlog::{Options, Start, Store};

use super::read;
use crate::settings::StoreArgs;
use crate::{invalid_is_usage, units};

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("what").required(true).args(["topic", "group"])))]
pub struct DeleteArgs {
    /// The store
    pub dir: PathBuf,
    /// Delete this topic's messages, and all positions in it
    #[arg(long)]
    topic: Option<String>,
    /// Also remove its bodies, keys and properties from every file of the store, with its retries and dead letters
    #[arg(long, conflicts_with = "group")]
    erase: bool,
    /// Delete this consumer group's positions
    #[arg(long)]
    group: Option<String>,
    #[command(flatten)]
    store: StoreArgs,
}

#[derive(Debug, Args)]
pub struct SeekArgs {
    /// The store
    pub dir: PathBuf,
    /// The consumer group
    #[arg(long)]
    group: String,
    /// The topic, in all of whose queues the group is moved
    #[arg(long)]
    topic: String,
    /// earliest, latest, or a time
    #[arg(long, value_name = "WHERE", value_parser = start)]
    to: Start,
}

pub fn delete(args: &DeleteArgs, base: Options) -> Result<()> {
    let store = Store::open(&args.dir, args.store.apply(base).create(false)).map_err(invalid_is_usage)?;
    let deleted = match (&args.topic, &args.group) {
        (Some(topic), _) if args.erase => store.erase_topic(topic).map(|()| format!("erased topic {topic}")),
        (Some(topic), _) => store.delete_topic(topic).map(|()| format!("deleted topic {topic}")),
        // The argument parser demands one of the two.
        (None, group) => {
            let group = group.as_deref().unwrap_or_default();
            store.delete_group(group).map(|()| format!("deleted group {group}"))
        }
    };
    let deleted = deleted.map_err(invalid_is_usage)?;
    store.close()?;
    Ok(writeln!(io::stdout(), "{deleted}")?)
}

/// It opens the store read-only, so that it works beside a writer that is no server.
pub fn seek(args: &SeekArgs, options: Options) -> Result<()> {
    let store = read::open(&args.dir, options)?;
    #[cfg(feature = "server")]
    anyhow::ensure!(
        !uringlog::server::is_served(&store)?,
        "a server is running on {}, and its clients would undo the move; use mqadmin resetOffsetByTime, or stop the server",
        args.dir.display()
    );
    let mut out = io::stdout().lock();
    for moved in store.move_group(&args.group, &args.topic, args.to).map_err(invalid_is_usage)? {
        writeln!(out, "queue {}: position {}, lag {}", moved.queue, moved.position, moved.lag)?;
    }
    Ok(())
}

fn start(text: &str) -> Result<Start, String> {
    match text {
        "earliest" => Ok(Start::Earliest),
        "latest" => Ok(Start::Latest),
        time => units::time(time)
            .map(Start::Time)
            .map_err(|expected| format!("{expected}, or earliest or latest")),
    }
}
