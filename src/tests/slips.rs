//! Operators' mistakes beside a running writer: moves, copies, links, deletions and second commands.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use tempfile::tempdir;

use super::model::assert_sound;
use super::support::*;
use crate::{
    ErrorKind, Flush, LogOffset, Message, Options, QueueOffset, Receipt, Result, Start, Store, WritePath,
};

fn append(store: &Store, number: usize) -> Result<Receipt> {
    store.append(Message::new("t", &format!("{number:900}")).key("k"))?.wait()
}

fn closed_store(dir: &Path, count: usize) {
    let store = Store::open(dir, tiny()).unwrap();
    (0..count).for_each(|number| _ = append(&store, number).unwrap());
    store.close().unwrap();
}

/// Runs `cp`. It may fail, since a writer creates and deletes files meanwhile.
fn cp(flags: &str, from: &Path, to: &Path) {
    Command::new("cp").args(flags.split(' ')).args([from, to]).stderr(Stdio::null()).status().unwrap();
}

/// Removes whatever has a name that starts with `prefix`, as `rm -rf PREFIX*` does.
fn remove(root: &Path, prefix: &str) {
    for entry in fs::read_dir(root).unwrap().map(|entry| entry.unwrap()) {
        if entry.file_name().to_string_lossy().starts_with(prefix) {
            let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
        }
    }
}

/// Tries a second writer and a repair, and returns how each failed. Either would cut, erase or delete the log.
fn second_commands(dir: &Path) -> [Option<ErrorKind>; 2] {
    let trim = |store: Store| {
        append(&store, 0)?;
        store.trim_before(LogOffset(u64::MAX))?;
        store.close()
    };
    let opened = Store::open(dir, tiny().create(false)).and_then(trim);
    [opened.err(), Store::repair(dir, tiny()).err()].map(|error| error.map(|error| error.kind()))
}

fn assert_holds(root: &Path, receipts: &[Receipt]) {
    let store = Store::open(root, tiny()).unwrap();
    let mut reader = store.reader("t", 0, Start::Earliest).unwrap();
    for (number, receipt) in receipts.iter().enumerate() {
        let record = reader.try_next().unwrap().unwrap();
        assert_eq!((record.offset(), record.body()), (receipt.offset, format!("{number:900}").as_bytes()));
    }
    assert!(store.find("t", "k", .., usize::MAX).unwrap().len() >= receipts.len());
    store.close().unwrap();
    assert_sound(root);
}

/// Makes one mistake. Returns where the store is afterwards.
fn slip(root: PathBuf, fresh: PathBuf, strangers: &mut Vec<(PathBuf, Snapshot)>, rng: &mut Rng) -> PathBuf {
    match rng.u8(..7) {
        0 => {
            let backup = fresh.with_extension("backup");
            closed_store(&backup, 40);
            fs::rename(&root, &fresh).unwrap();
            fs::rename(&backup, &root).unwrap();
            strangers.push((root.clone(), snapshot(&root)));
            return fresh;
        }
        1 => {
            let names =
                ["lock", "abort", "checkpoint", "uringlog.state", "uringlog.catalog", "uringlog.durable"];
            remove(&root, rng.choice(names).unwrap());
        }
        2 => remove(&root, rng.choice(["lock", "uringlog.groups", "consumequeue", "index"]).unwrap()),
        3 => assert_eq!(second_commands(&root), [Some(ErrorKind::Locked); 2]),
        4 => {
            symlink(&root, &fresh).unwrap();
            assert_eq!(second_commands(&fresh), [Some(ErrorKind::Locked); 2]);
        }
        _ => {
            cp(rng.choice(["-r", "-al", "-rs"]).unwrap(), &root, &fresh);
            for tidied in ["lock", "uringlog", "abort"].into_iter().filter(|_| rng.bool()) {
                remove(&fresh, tidied);
            }
            // A copy that shares nothing with the store may be opened, or may be too torn for that.
            second_commands(&fresh);
        }
    }
    root
}

#[test]
fn no_mix_of_slips_loses_an_acknowledged_message_or_touches_another_store() {
    for_seeds("URINGLOG_SLIP_RUNS", 12, |rng| {
        let top = tempdir().unwrap();
        let mut root = top.path().join("data");
        fs::create_dir(&root).unwrap();
        for linked in ["commitlog", "consumequeue"].into_iter().filter(|_| rng.bool()) {
            let elsewhere = top.path().join(format!("disk-for-{linked}"));
            fs::create_dir(&elsewhere).unwrap();
            symlink(elsewhere, root.join(linked)).unwrap();
        }
        let options =
            tiny().flush(*rng.choice(Flush::ALL).unwrap()).write_path(*rng.choice(WritePath::ALL).unwrap());
        let is_durable = options.flush.is_durable();
        let store = Store::open(&root, Options { checkpoint_bytes: 20_000, ..options }).unwrap();
        let mut receipts = vec![append(&store, 0).unwrap()];
        store.flush().unwrap();

        let done = AtomicBool::new(false);
        let mut strangers = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(SeqCst) && receipts.len() < 600 {
                    match append(&store, receipts.len()) {
                        Ok(receipt) => receipts.push(receipt),
                        Err(error) => return assert_eq!(error.kind(), ErrorKind::Failed, "{error}"),
                    }
                    thread::sleep(Duration::from_millis(2));
                }
            });
            for step in 0..8 {
                root = slip(root.clone(), top.path().join(step.to_string()), &mut strangers, rng);
                store.save_position("g", "t", 0, QueueOffset(1)).unwrap_or_else(|error| {
                    assert_eq!(error.kind(), ErrorKind::Failed, "{error}");
                });
            }
            done.store(true, SeqCst);
        });
        // Deleting its queues or its index stops a store. It then keeps what it had made durable.
        if store.close().is_err() && !is_durable {
            receipts.retain(|receipt| receipt.end <= store.stats().durable);
        }
        assert_holds(&root, &receipts);
        assert!(strangers.iter().all(|(path, files)| snapshot(path) == *files));
    });
}

#[test]
fn a_copy_that_shares_the_log_is_locked_out_whatever_is_tidied_away() {
    for (flags, log_is_link) in [("-r", true), ("-al", false), ("-rs", false)] {
        let top = tempdir().unwrap();
        let (live, copy) = (top.path().join("live"), top.path().join("copy"));
        fs::create_dir(&live).unwrap();
        if log_is_link {
            fs::create_dir(top.path().join("log")).unwrap();
            symlink(top.path().join("log"), live.join("commitlog")).unwrap();
        }
        let store = Store::open(&live, tiny()).unwrap();
        let receipts = [0, 1].map(|number| append(&store, number).unwrap());
        cp(flags, &live, &copy);
        for tidied in ["nothing", "lock", "uringlog"] {
            remove(&copy, tidied);
            assert_eq!(second_commands(&copy), [Some(ErrorKind::Locked); 2], "cp {flags}, less {tidied}");
        }
        store.close().unwrap();
        assert_holds(&live, &receipts);
    }
}

#[test]
fn a_store_whose_log_is_deleted_or_replaced_stops_acknowledging() {
    let slips: [fn(&Path); 5] = [
        |root| _ = fs::remove_dir_all(root),
        |root| fs::remove_file(segment_path(root, 0)).unwrap(),
        |root| fs::rename(root.join("commitlog"), root.join("old")).unwrap(),
        |root| {
            fs::copy(segment_path(root, 0), root.join("copy")).unwrap();
            fs::rename(root.join("copy"), segment_path(root, 0)).unwrap();
        },
        |root| {
            cp("-al", root, &root.with_extension("links"));
            remove(root, "commitlog");
        },
    ];
    for (slip, &flush) in slips.iter().flat_map(|slip| Flush::ALL.iter().map(move |flush| (slip, flush))) {
        let top = tempdir().unwrap();
        let root = top.path().join("data");
        let (options, clock) = Clock::attach(tiny().flush(flush), 1000);
        let store = Store::open(&root, options).unwrap();
        append(&store, 0).unwrap();
        eventually("the next segment is ready", || store.stats().mapped_files == 2);
        slip(&root);
        // The wall clock steps back, so store times stand still.
        clock.set(950);
        assert_eq!(append(&store, 1).unwrap_err().kind(), ErrorKind::Failed, "{flush}");
        assert_eq!(store.close().unwrap_err().kind(), ErrorKind::Failed);
    }
}

#[test]
fn a_log_that_is_swapped_in_under_an_idle_writer_is_left_as_it_is() {
    let top = tempdir().unwrap();
    let (root, backup) = (top.path().join("data"), top.path().join("backup"));
    closed_store(&backup, 60);
    let store = Store::open(&root, tiny()).unwrap();
    append(&store, 0).unwrap();
    let before = snapshot(&backup.join("commitlog"));
    fs::rename(root.join("commitlog"), root.join("old")).unwrap();
    fs::rename(backup.join("commitlog"), root.join("commitlog")).unwrap();
    assert!(store.close().unwrap_err().to_string().contains("replaced while the store was open"));
    assert!(snapshot(&root.join("commitlog")) == before);
}

#[test]
fn a_reader_follows_its_store_when_that_is_moved() {
    let top = tempdir().unwrap();
    let root = top.path().join("data");
    let store = Store::open(&root, tiny()).unwrap();
    let read_only = Store::open_read_only(&root, tiny()).unwrap();
    fs::rename(&root, top.path().join("old")).unwrap();
    closed_store(&root, 3);
    let before = snapshot(&root);
    let mut reader = read_only.reader("t", 0, Start::Earliest).unwrap();
    for number in 0..40 {
        let receipt = append(&store, number).unwrap();
        assert_eq!(reader.next_blocking().unwrap().offset(), receipt.offset);
    }
    read_only.save_position("g", "t", 0, reader.position()).unwrap();
    assert_eq!(store.position("g", "t", 0).unwrap(), Some(QueueOffset(40)));
    assert!(snapshot(&root) == before);
}

#[test]
fn no_store_is_made_among_the_files_of_another() {
    let top = tempdir().unwrap();
    let root = top.path().join("data");
    closed_store(&root, 3);
    fs::rename(root.join("commitlog"), top.path().join("log")).unwrap();
    symlink(top.path().join("log"), root.join("commitlog")).unwrap();
    symlink(root.join("index"), top.path().join("link")).unwrap();
    let before = snapshot(top.path());
    let store = Store::open_read_only(&root, tiny()).unwrap();
    for inside in [
        "data/commitlog",
        "data/commitlog/new",
        "data/consumequeue/t",
        "data/index/",
        "data/abort",
        "log/sub",
        "log",
        "link/a/b",
    ] {
        let path = top.path().join(inside);
        assert_eq!(Store::open(&path, tiny()).unwrap_err().kind(), ErrorKind::InvalidInput, "{inside}");
        assert_eq!(store.backup(&path, |_, _| {}).unwrap_err().kind(), ErrorKind::InvalidInput, "{inside}");
    }
    assert!(snapshot(top.path()) == before);
    closed_store(&root.join("index/../../beside"), 1);
    closed_store(&top.path().join("index"), 1);
}

#[test]
fn a_position_can_be_saved_again_after_its_folder_is_removed() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), tiny()).unwrap();
    for removed in ["nothing", "uringlog.groups/g/t", "uringlog.groups/g", "uringlog.groups"] {
        let _ = fs::remove_dir_all(dir.path().join(removed));
        let position = QueueOffset(append(&store, 0).unwrap().queue_offset.unwrap().0 + 1);
        store.save_position("g", "t", 0, position).unwrap();
        assert_eq!(store.position("g", "t", 0).unwrap(), Some(position));
    }
}

#[test]
fn a_backup_that_is_restored_into_an_open_stores_directory_is_left_as_it_is() {
    let restores: [fn(&Path, &Path); 4] = [
        |backup, root| cp("-a", &backup.join("."), root),
        |backup, root| cp("--remove-destination -a", &backup.join("."), root),
        |backup, root| cp("-a", &backup.join("commitlog"), root),
        |backup, root| {
            remove(root, "");
            cp("-a", &backup.join("."), root);
        },
    ];
    let steps: [fn(&Store) -> Result<()>; 3] =
        [|_| Ok(()), |store| store.checkpoint(), |store| store.trim_before(LogOffset(u64::MAX)).map(drop)];
    for (number, restore) in restores.iter().enumerate() {
        // Copying segments alone over ours in place shows only in those that lie beyond our end.
        for (step, expired) in
            steps.iter().take(if number == 2 { 1 } else { 3 }).flat_map(|step| [(step, 0), (step, 3)])
        {
            let top = tempdir().unwrap();
            let (root, backup) = (top.path().join("data"), top.path().join("backup"));
            closed_store(&backup, 90);
            Store::open(&backup, tiny()).unwrap().trim_before(LogOffset(expired * SEGMENT)).unwrap();
            let store = Store::open(&root, Options { warm: crate::Warm::Off, ..tiny() }).unwrap();
            (0..20).for_each(|number| _ = append(&store, number).unwrap());
            store.checkpoint().unwrap();
            eventually("the next segment is ready", || store.stats().mapped_files == 3);
            // A file that is cut short under a mapping raises SIGBUS, so the threads must be idle.
            thread::sleep(Duration::from_millis(30));
            restore(&backup, &root);
            let restored = || {
                let mut files = snapshot(&root);
                files.remove(Path::new("uringlog.durable"));
                files
            };
            let before = restored();
            let outcome = step(&store).and(store.close());
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Failed, "restore {number}");
            assert!(restored() == before, "restore {number}");
        }
    }
}

#[test]
fn a_gap_in_the_log_stops_the_store_and_deleting_the_oldest_segments_does_not() {
    for (deleted, leaves_gap) in [(&[0, 1][..], false), (&[1], true)] {
        let dir = tempdir().unwrap();
        let store = Store::open(dir.path(), tiny()).unwrap();
        (0..60).for_each(|number| _ = append(&store, number).unwrap());
        deleted
            .iter()
            .for_each(|number| fs::remove_file(segment_path(dir.path(), number * SEGMENT)).unwrap());
        assert_eq!(store.checkpoint().is_err(), leaves_gap);
        assert_eq!(append(&store, 60).is_err(), leaves_gap);
    }
}

#[test]
fn removing_empty_directories_does_no_harm() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), tiny()).unwrap();
    ["index", "consumequeue"].iter().for_each(|name| fs::remove_dir(dir.path().join(name)).unwrap());
    let receipt = append(&store, 0).unwrap();
    store.close().unwrap();
    assert_holds(dir.path(), &[receipt]);
}
