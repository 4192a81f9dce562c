//! Opening a store. A writer takes the locks, then looks without touching, and only then changes anything.

use std::sync::Arc;

use super::background::Hold;
use super::install::check_not_installing;
use super::locate;
use super::writer::{Recovered, Writer};
use crate::io::{Disk, Io, Lock};
use crate::log::{self, Epochs, Log, Manifest, Offsets, RecoveryScan};
use crate::mapped::{Layout, release_ballast_for_overwrites};
use crate::state::{Checkpoint, Checkpointer, State, index, queue};
use crate::store::read::{ReadOnlyTail, Source};
use crate::{Error, ErrorKind, Options, Result};

/// Recovers the store that `io` holds and `lock` is for, and starts its threads. It must not be a replica.
pub fn for_writing(io: Io, lock: Lock, options: Options) -> Result<Writer> {
    check_is_lone(io.disk())?;
    recover(io, lock, options, None)
}

/// Fails for a replica's directory. The end of its log may be taken back, and it has promised others to keep it.
pub fn check_is_lone(disk: &Disk) -> Result<()> {
    if !Manifest::marks_replica(disk) {
        return Ok(());
    }
    let text = format!(
        "{} is one replica of a log, and cannot be changed by itself; start it with --node-id, empty it if it is \
         damaged, or make it a lone store with `uringlog cluster detach` if its cluster is gone",
        disk.root().display()
    );
    Err(Error::new(ErrorKind::Unsupported, text))
}

/// As [`for_writing`], also for a replica.
pub fn recover(mut io: Io, mut lock: Lock, mut options: Options, hold: Option<Arc<Hold>>) -> Result<Writer> {
    let disk = io.disk().clone();
    let (checkpoint, mut checkpoint_files) = Checkpoint::read(&disk)?;
    let mut manifest = Manifest::read(&disk)?;
    let scan = RecoveryScan::run_to_end(&disk, &manifest, options.segment_size)?;
    locate::check_tail_is_free(&disk, &scan)?;
    check_is_whole(&disk, &scan)?;
    if manifest.state().is_none() && scan.listed.is_empty() {
        check_is_new(&mut io)?;
    }
    options.segment_size = scan.segments.size();
    let last_segment = scan.listed.last().map(|&start| scan.segments.path(start));
    let sample = last_segment.unwrap_or_else(|| lock.path().to_owned());
    let layout = Layout::new(&disk, scan.segments.dir(), &sample, &options)?;
    let mut offsets = Offsets::new(scan.end, layout.has_buffers());
    if scan.is_replica {
        let refusal =
            Error::not_leader(None, "the store is a replica that does not lead, so it takes no appends");
        offsets = offsets.with_epochs(Epochs::new(scan.acknowledged, refusal));
    }
    let log = Log::new(&scan.segments, offsets, options.flush.is_durable());
    let loaded = State::load(log, disk.clone(), &scan, checkpoint, &options)?;
    loaded.unknown_shape.map_or(Ok(()), Err)?;
    let state = Arc::new(loaded.state);

    // The store is usable, and from here on it is changed.
    release_ballast_for_overwrites(&disk)?;
    lock.label();
    checkpoint_files.iter_mut().try_for_each(|files| files.sync_loaded(&mut io))?;
    let clock = options.clock.clone();
    let mut checkpointer = Checkpointer::new(Arc::clone(&state), checkpoint_files, clock, loaded.rebuilding);
    let rebuilds = loaded.rebuilding && !scan.listed.is_empty();
    if loaded.rebuilding || !scan.clean {
        match checkpointer.replace_snapshot(&mut io) {
            // A snapshot that is ahead of the log must not stay, since it would hide the next state records.
            Err(error) if error.kind() == ErrorKind::NoSpace && !loaded.truncated_tables => {}
            saved => saved?,
        }
    }
    if rebuilds {
        if let Some(damage) = loaded.damage {
            tracing::warn!("{damage}; rebuilding the queues and the index from the log");
        }
        // This comes before recovery, which removes the signs that a rebuild is needed.
        checkpointer.save_next_offsets(&mut io, 0)?;
    }
    let (mut recovery, cut) = log::recover(&mut io, &mut manifest, &scan, &options.clock)?;
    recovery.rebuilt = rebuilds;
    recovery.dispatched_bytes = scan.acknowledged - state.dispatched().get();
    checkpointer.replay(&mut io)?;
    locate::claim_all(&mut io, &mut lock)?;
    if rebuilds {
        state.tables().check_records(&state.log().segments);
    }
    if rebuilds || !recovery.clean {
        state.pull_back_positions()?;
        checkpointer.expect_other_changes();
    }
    Writer::start(
        Recovered { io, lock, manifest, checkpointer, state, recovery, cut, layout },
        &options,
        hold,
    )
}

/// Builds the state of a log that has just been installed, apart from that of the open store.
#[cfg(feature = "replication")]
pub fn rebuild(io: &mut Io, options: &Options) -> Result<(Manifest, Checkpointer)> {
    let disk = io.disk().clone();
    let (checkpoint, checkpoint_files) = Checkpoint::read(&disk)?;
    let manifest = Manifest::read(&disk)?;
    let scan = RecoveryScan::run(&disk, &manifest, options.segment_size)?;
    check_is_whole(&disk, &scan)?;
    let state = Arc::new(State::load_read_only(&disk, &scan, checkpoint, options)?.state);
    let mut checkpointer =
        Checkpointer::new(Arc::clone(&state), checkpoint_files, options.clock.clone(), true);
    checkpointer.replay(io)?;
    state.tables().check_records(&scan.segments);
    state.pull_back_positions()?;
    checkpointer.expect_other_changes();
    Ok((manifest, checkpointer))
}

fn check_is_whole(disk: &Disk, scan: &RecoveryScan) -> Result<()> {
    scan.damage.clone().map_or(Ok(()), Err)?;
    if scan.is_replica && scan.externally_modified {
        let what = "its files are damaged, or another program has written to it, so it may differ from the other replicas";
        return Err(Error::damaged(disk.root(), what));
    }
    Ok(())
}

pub fn for_reading(disk: &Disk, options: &Options) -> Result<Source> {
    const MAX_LOOKS: usize = 100;
    let (mut checkpoint, mut scan) = look(disk, options)?;
    // A writer that starts, rolls or deletes a segment meanwhile can look like damage, or can take away records that
    // the checkpoint does not cover. What is still so when nothing has changed is real.
    let outline = |checkpoint: &Checkpoint, scan: &RecoveryScan| {
        (checkpoint.catalog.as_ref().map(|catalog| catalog.tables_from), scan.segments.start(), scan.end)
    };
    let mut previous = None;
    for _ in 0..MAX_LOOKS {
        let now @ (covered, start, _) = outline(&checkpoint, &scan);
        let is_sound = scan.damage.is_none() && covered.is_none_or(|covered| covered >= start);
        if is_sound || previous.replace(now) == Some(now) {
            break;
        }
        (checkpoint, scan) = look(disk, options)?;
    }
    let state = Arc::new(State::load_read_only(disk, &scan, checkpoint, options)?.state);
    let tail = ReadOnlyTail::new(Arc::clone(&state), &scan)?;
    Ok(Source::read_only(state, tail))
}

fn look(disk: &Disk, options: &Options) -> Result<(Checkpoint, RecoveryScan)> {
    check_not_installing(disk)?;
    let (checkpoint, _) = Checkpoint::read(disk)?;
    let manifest = Manifest::read(disk)?;
    Ok((checkpoint, RecoveryScan::run(disk, &manifest, options.segment_size)?))
}

/// Checks that a directory without segments holds no other part of a store either.
fn check_is_new(io: &mut Io) -> Result<()> {
    let root = io.disk().root().to_owned();
    for dir in [queue::DIR, index::DIR] {
        if !io.disk().list(&root.join(dir))?.is_empty() {
            let text = format!(
                "{} has files in {dir} but no segments; if storePathCommitLog puts the log elsewhere, make {} a link to it",
                root.display(),
                log::DIR
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
    }
    // Whoever made the directory may not have synced its name. We may not be allowed to.
    match root.parent().map(|parent| io.sync_dir(parent)) {
        Some(Err(error)) if error.raw_os_error() == Some(libc::EIO) => Err(error),
        _ => Ok(()),
    }
}
