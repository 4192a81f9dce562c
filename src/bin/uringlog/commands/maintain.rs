//! `verify`, `recover`, `repair`, `trim` and `backup`: the commands that look after a store.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use uringlog::{Options, Store, Transaction};

#[cfg(feature = "server")]
use super::handover;
use super::{read, stat};
use crate::config::Broker;
use crate::terminal::plain;
use crate::units::show_size;
use crate::{Usage, invalid_is_usage, terminal};

pub fn verify(dir: &Path, options: Options) -> Result<()> {
    let bar = terminal::progress("verify", 1000);
    let mut found = Store::verify(dir, options, |done, total| bar.set_position(done * 1000 / total.max(1)))?;
    bar.finish_and_clear();
    let records = found.records;
    let entries = found.queue_entries;
    let keys = found.index_entries;
    let verdict = if found.problems.is_empty() { "no damage" } else { "DAMAGED" };
    let printed = writeln!(
        io::stdout(),
        "{verdict}: {records} records, {entries} queue entries and {keys} index entries are sound"
    );
    // The last problem is returned, so that `main` prints it and takes the exit status from it.
    let last = found.problems.pop();
    for problem in &found.problems {
        terminal::say(format_args!("error: {problem}"));
    }
    if let Some(problem) = last {
        return Err(problem.into());
    }
    Ok(printed?)
}

#[cfg_attr(not(feature = "server"), allow(unused_variables))]
pub fn recover(dir: &Path, options: Options, broker: &Broker) -> Result<()> {
    let spinner = terminal::spinner("recover");
    #[cfg(feature = "server")]
    let options = if handover::is_brokers(dir) { handover::for_moving(options) } else { options };
    let store = Store::open(dir, options.create(false)).map_err(invalid_is_usage)?;
    #[cfg(feature = "server")]
    let moved = uringlog::server::take_over(&store, &handover::config_of(broker))?;
    store.close()?;
    spinner.finish_and_clear();
    let Some(recovery) = store.recovery() else { return Ok(()) };
    let mut out = io::stdout().lock();
    writeln!(
        out,
        "last writer       {}",
        if recovery.clean { "closed the store" } else { "did not close the store" }
    )?;
    writeln!(out, "log               offsets {} to {}", store.stats().min_offset, recovery.end)?;
    writeln!(out, "checked           {}", show_size(recovery.checked_bytes))?;
    writeln!(out, "erased past end   {}", show_size(recovery.erased_bytes))?;
    if let Some(quarantine) = &recovery.quarantine {
        writeln!(out, "quarantine        {}", plain(quarantine.display()))?;
    }
    writeln!(out, "removed segments  {}", recovery.removed_segments)?;
    let how = if recovery.rebuilt { "rebuilt from" } else { "caught up with" };
    writeln!(out, "queues and index  {how} {} of log", show_size(recovery.dispatched_bytes))?;
    #[cfg(feature = "server")]
    if let Some(moved) = moved {
        handover::print(&mut out, "taken over", &moved)?;
    }
    Ok(())
}

pub fn trim(dir: &Path, dry_run: bool, options: Options) -> Result<()> {
    let no_retention = || {
        let flags = "--retention-age, --retention-size, --retention-consumed or --delete-when-full";
        Usage(format!("give {flags}, since no topic has retention of its own"))
    };
    let before = match read::open(dir, options.clone()) {
        Err(_) if !options.has_retention() && !dir.exists() => return Err(no_retention().into()),
        opened => opened?,
    };
    ensure!(options.has_retention() || before.has_topic_retention()?, no_retention());
    let spinner = terminal::spinner("trim");
    let used_before = stat::disk_bytes(dir, "commitlog")?;
    let start = before.stats().min_offset;
    let segment_size = before.stats().segment_size;
    let trimmed = if dry_run {
        before.plan_trim()?
    } else {
        drop(before);
        let store = Store::open(dir, options.clone().create(false)).map_err(invalid_is_usage)?;
        let trimmed = store.trim()?;
        store.close()?;
        trimmed
    };
    spinner.finish_and_clear();
    // The store also trims by itself as it opens, so the count is taken from the offsets.
    let bytes = trimmed.min_offset.0 - start.0;
    let min_offset = trimmed.min_offset;
    let (verb, starts) = if dry_run { ("would delete", "would start") } else { ("deleted", "starts") };
    let mut out = io::stdout().lock();
    writeln!(
        out,
        "{verb} {} segments ({}); the log {starts} at offset {min_offset}",
        bytes / segment_size,
        show_size(bytes)
    )?;
    let used = stat::disk_bytes(dir, "commitlog")?;
    if !dry_run && used + bytes < used_before {
        writeln!(
            out,
            "thinned others; the log takes {} on disk, and took {}",
            show_size(used),
            show_size(used_before)
        )?;
    }
    for (topic, count) in trimmed.taken.iter().filter(|_| dry_run) {
        writeln!(
            out,
            "the bound on the size would take {count} messages of topic {topic} before their time"
        )?;
    }
    if let Some(offset) = trimmed.held_by {
        let record = read::open(dir, options)?.read(offset)?;
        if record.transaction() == Transaction::Prepared {
            writeln!(
                out,
                "the segments from the undecided transaction at offset {offset} on are thinned, and not deleted"
            )?;
        } else {
            writeln!(
                out,
                "more is kept for a broker's waiting message at offset {offset}, until `recover` takes it over"
            )?;
        }
    }
    Ok(())
}

pub fn repair(dir: &Path, apply: bool, options: Options) -> Result<()> {
    let spinner = terminal::spinner("repair");
    let mut repair = if apply { Store::repair(dir, options) } else { Store::plan_repair(dir, options) }?;
    spinner.finish_and_clear();
    let mut out = io::stdout().lock();
    for problem in &repair.problems {
        writeln!(out, "{}", plain(problem))?;
    }
    let Some(problem) = repair.problems.pop() else {
        return Ok(writeln!(out, "no damage; nothing to repair")?);
    };
    for lost in &repair.lost_log {
        writeln!(out, "lost: log offsets from {} up to {}", lost.start, lost.end)?;
    }
    for (topic, queue, lost) in &repair.lost_messages {
        writeln!(
            out,
            "lost: topic {}, queue {queue}, offsets {} to {}",
            plain(topic),
            lost.start,
            lost.end.0 - 1
        )?;
    }
    let Some(quarantine) = repair.quarantine else {
        writeln!(out, "every intact record would be kept, and the queues and the index rebuilt")?;
        return Err(
            anyhow::Error::from(problem).context("nothing was changed; run again with --apply to repair")
        );
    };
    Ok(writeln!(
        out,
        "repaired: the queues and the index are rebuilt, and what was removed is in {}",
        plain(quarantine.display())
    )?)
}

pub fn backup(dir: &Path, to: &Path, options: Options) -> Result<()> {
    let store = read::open(dir, options)?;
    let bar = terminal::progress("backup", 1000);
    let end = store
        .backup(to, |done, total| bar.set_position(done * 1000 / total.max(1)))
        .map_err(invalid_is_usage)?;
    bar.finish_and_clear();
    Ok(writeln!(io::stdout(), "copied the store up to log offset {end} into {}", plain(to.display()))?)
}
