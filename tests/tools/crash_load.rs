//! The workload and the checker behind scripts/crash-test, which mounts the filesystem and cuts its power.
//!
//!     crash-load write DIR ROUND IO WRITE-PATH SEGMENTS   appends, prints each receipt, and cuts the power
//!     crash-load check DIR RECEIPTS                       recovers the store, and checks every receipt
//!     crash-load fill DIR IO WRITE-PATH SEGMENTS          fills the filesystem that DIR is on
//!
//! SEGMENTS is `recycle` or `fresh`.

use std::collections::HashMap;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use uringlog::{ErrorKind, LogOffset, Message, Options, QueueOffset, Result, Start, Store};

const SEGMENT: u64 = 1 << 20;
const RETAINED: u64 = 24 * SEGMENT;

/// Set at the instant of the cut. A machine without power acknowledges nothing more, but this process lives
/// on, and ext4 can report success for a sync that the shutdown overtook. Such receipts are marked as late.
static CUT: AtomicBool = AtomicBool::new(false);

/// Shuts down the loop-mounted filesystem at `mount`, without flushing anything.
#[allow(unsafe_code)]
fn cut_power(mount: &Path) {
    const SHUTDOWN: u32 = 0x8004_587D;
    const NO_LOG_FLUSH: u32 = 2;
    let (root, device) = (fs::File::open(mount).unwrap(), fs::metadata(mount).unwrap().dev());
    assert!(
        libc::major(device) == 7 && device != fs::metadata(mount.join("..")).unwrap().dev(),
        "{mount:?} is no loop mount"
    );
    CUT.store(true, Ordering::SeqCst);
    // SAFETY: the descriptor is open, and the request reads one u32 that outlives the call.
    assert_eq!(unsafe { libc::ioctl(root.as_raw_fd(), SHUTDOWN as _, &NO_LOG_FLUSH) }, 0);
}

fn options() -> Options {
    Options::default().segment_size(SEGMENT).queue_file_size(20_000).index_slots(5000).index_entries(8000)
}

/// A key is `ROUND.THREAD.APPEND.POSITION.LENGTH`, the last two being those of its batch. The body follows from it.
fn body(key: &str) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(crc32fast::hash(key.as_bytes()).into());
    let mut body = vec![0; rng.usize(..3000)];
    rng.fill(&mut body);
    body
}

fn produce(store: &Store, round: &str, thread: u32) -> Result<()> {
    let mut waiting = Vec::new();
    for append in 0..1_000_000 {
        let len = if append % 7 == 0 { 3 } else { 1 };
        let keys: Vec<_> = (0..len).map(|at| format!("{round}.{thread}.{append}.{at}.{len}")).collect();
        let (bodies, queue): (Vec<_>, _) = (keys.iter().map(|key| body(key)).collect(), append % 5);
        let batch: Vec<_> = keys
            .iter()
            .zip(&bodies)
            .map(|(key, body)| Message::new("t", body).queue(queue).key(key))
            .collect();
        waiting.push((store.append_batch(&batch)?, queue, keys[0].clone()));
        if waiting.len() > 4 * thread as usize {
            let (ticket, queue, key) = waiting.remove(0);
            let receipt = ticket.wait()?;
            let late = if CUT.load(Ordering::SeqCst) { "late " } else { "" };
            let line = format!(
                "{late}{} {queue} {} {key}\n",
                receipt.offset,
                receipt.queue_offset.expect("the message is in its queue")
            );
            std::io::stdout().write_all(line.as_bytes()).unwrap();
        }
    }
    Ok(())
}

fn check(dir: &Path, receipts: &str) -> Result<()> {
    let assert_sound = || {
        Store::verify(dir, options(), |_, _| {})
            .map(|found| assert!(found.problems.is_empty(), "{:?}", found.problems))
    };
    assert_sound()?;
    let store = Store::open(dir, options())?;
    let (min, end) = (store.stats().min_offset.0, store.stats().written.0);
    assert!(min == 0 || end - min >= RETAINED - SEGMENT, "retention took too much: {min} to {end} is left");

    let (mut stored, mut expected_next) = (HashMap::new(), 0);
    for record in store.scan_all() {
        let record = record?;
        let key = record.keys().next().unwrap().to_owned();
        let parts: Vec<u32> = key.split('.').map(|part| part.parse().unwrap()).collect();
        assert!(
            record.body() == body(&key) && parts[3] == expected_next,
            "{key} is wrong, or its batch is not whole"
        );
        expected_next = (parts[3] + 1) % parts[4];
        assert!(stored.insert(key, record.offset().0).is_none(), "{record:?} is there twice");
    }
    assert_eq!(expected_next, 0, "the last batch is not whole");

    let last = receipts.lines().rev().map_while(|line| line.strip_prefix("late "));
    if last.filter_map(|line| line.rsplit(' ').next()).any(|key| !stored.contains_key(key)) {
        eprintln!(
            "note: the kernel reported success for a sync that ended after the cut, and had not made it"
        );
    }
    let mut checked = 0;
    for line in receipts.lines().filter(|line| !line.starts_with("late ")) {
        let [offset, queue, queue_offset, key] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let offset: u64 = offset.parse().unwrap();
        if offset >= min {
            assert_eq!(stored.get(key), Some(&offset), "LOST: {line}");
            let start = Start::At(QueueOffset(queue_offset.parse().unwrap()));
            let by_queue = store.reader("t", queue.parse().unwrap(), start)?.try_next()?;
            let found: Vec<_> =
                by_queue.into_iter().chain(store.find("t", key, .., 9)?).map(|it| it.offset().0).collect();
            assert_eq!(found, [offset; 2], "by queue and by key: {line}");
            checked += 1;
        }
    }
    println!("{checked}");
    store.close()?;
    assert_sound()
}

fn fill(dir: &Path, options: Options) -> Result<()> {
    let ballast = dir.with_extension("ballast");
    let take_all_space = || {
        let mut file = fs::File::options().create(true).append(true).open(&ballast).unwrap();
        for size in [1 << 20, 4096, 1] {
            while file.write_all(&vec![1; size]).is_ok() {}
            let _ = file.sync_all();
        }
    };
    let append = |store: &Store, queue: u32| {
        store.append(Message::new("t", &[7; 50_000]).queue(queue).key("k"))?.wait()
    };
    let until = |store: &Store, queue: u32, wanted: Option<ErrorKind>| {
        let start = Instant::now();
        while append(store, queue + fastrand::u32(..500)).err().map(|error| error.kind()) != wanted {
            assert!(start.elapsed() < Duration::from_secs(30), "never {wanted:?}: {:?}", append(store, 0));
            thread::sleep(Duration::from_micros(100));
        }
    };
    let count = |store: &Store| -> Result<usize> {
        let queued: u64 = store.queues()?.iter().map(|queue| queue.max_offset.0 - queue.min_offset.0).sum();
        assert_eq!(store.find("t", "k", .., usize::MAX)?.len() as u64, queued);
        Ok(queued as usize)
    };

    // With no reserve, it is the kernel that refuses: at a roll, and at each new queue and index file.
    let options = options.min_free_bytes(0);
    let store = Store::open(dir, options.clone())?;
    (0..200).try_for_each(|_| append(&store, 0).map(drop))?;
    take_all_space();
    until(&store, 1, Some(ErrorKind::NoSpace));
    assert_eq!(count(&store)? as u64, store.stats().appended);
    fs::remove_file(&ballast).unwrap();
    until(&store, 1, None);

    // First left unclosed, for want of room for the queue files, and then closed in order.
    let mut store = store;
    for closes_first in [false, true] {
        (0..200).for_each(|_| until(&store, 1000, None));
        let before = count(&store)?;
        if closes_first {
            store.close()?;
        }
        take_all_space();
        assert!(store.close().err().is_none_or(|error| error.kind() == ErrorKind::NoSpace));
        take_all_space();
        store = Store::open(dir, options.clone())?;
        assert_eq!(count(&store)?, before);
        assert!(store.trim_before(LogOffset(u64::MAX))?.segments > 5);
        until(&store, 1, None);
        fs::remove_file(&ballast).unwrap();
    }
    drop(store);

    // With the default reserve, a twentieth of this filesystem, the store stops by itself. The ballast leaves it
    // little to write, so that a busy machine gets there in time.
    take_all_space();
    let file = fs::File::options().write(true).open(&ballast).unwrap();
    file.set_len(file.metadata().unwrap().len() - 24 * SEGMENT).unwrap();
    file.sync_all().unwrap();
    let store = Store::open(dir, self::options())?;
    until(&store, 1, Some(ErrorKind::NoSpace));
    assert!(store.stats().appended > 0, "the store stopped before it reached the reserve");
    let probe = dir.with_extension("probe");
    fs::write(&probe, vec![1; 4 << 20]).expect("the store kept no reserve");
    fs::remove_file(&probe).unwrap();
    store.close()?;
    fs::remove_file(&ballast).unwrap();
    Store::verify(dir, options, |_, _| {})
        .map(|found| assert!(found.problems.is_empty(), "{:?}", found.problems))
}

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let with = |io: &str, path: &str, segments: &str| -> Result<Options> {
        Ok(options().io(io.parse()?).write_path(path.parse()?).recycle(segments == "recycle"))
    };
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["write", dir, round, io, path, segments] => {
            let store = &Store::open(dir, with(io, path, segments)?.retention_bytes(RETAINED))?;
            thread::scope(|scope| {
                let producers = [0, 1, 8].map(|id| scope.spawn(move || produce(store, round, id)));
                if segments == "recycle" {
                    // The cut should come when the tail is in a segment that retention has freed.
                    let recycled_from = store.stats().written.0.max(RETAINED) + 4 * SEGMENT;
                    while store.stats().written.0 < recycled_from && !producers[0].is_finished() {
                        thread::sleep(Duration::from_millis(1));
                    }
                }
                thread::sleep(Duration::from_micros(fastrand::u64(..400_000)));
                cut_power(Path::new(dir).parent().unwrap());
                producers.into_iter().try_for_each(|producer| producer.join().unwrap())
            })
        }
        ["check", dir, receipts] => check(dir.as_ref(), &fs::read_to_string(receipts).unwrap()),
        ["fill", dir, io, path, segments] => fill(dir.as_ref(), with(io, path, segments)?),
        _ => panic!("see the top of tests/tools/crash_load.rs for the arguments"),
    }
}
