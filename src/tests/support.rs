use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, fs, io, thread};

use crate::format::names::parse_offset_name;
use crate::io::{Faults, Op};
use crate::{Message, Options, Receipt, Store};

pub const SEGMENT: u64 = 16 << 10;

pub fn small() -> Options {
    Options::default().segment_size(SEGMENT)
}

struct Before<F>(F);

impl<F> fmt::Debug for Before<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Before")
    }
}

impl<F: Fn(&Op<'_>) -> io::Result<()> + Send + Sync> Faults for Before<F> {
    fn around(&self, op: Op<'_>, run: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
        (self.0)(&op).and_then(|()| run())
    }
}

/// Calls `hook` before each operation. If that fails, the operation is skipped and gives its error.
pub fn hooked(options: Options, hook: impl Fn(&Op<'_>) -> io::Result<()> + Send + Sync + 'static) -> Options {
    Options { faults: Some(Arc::new(Before(hook))), ..options }
}

/// Fails the operations that `pick` picks while the returned flag is set.
pub fn failing(options: Options, errno: i32, pick: fn(&Op<'_>) -> bool) -> (Options, Arc<AtomicBool>) {
    let armed = Arc::new(AtomicBool::new(false));
    let flag = armed.clone();
    let hook = move |op: &Op<'_>| {
        if flag.load(Ordering::SeqCst) && pick(op) {
            Err(io::Error::from_raw_os_error(errno))
        } else {
            Ok(())
        }
    };
    (hooked(options, hook), armed)
}

/// Holds up the operations that `pick` picks while the returned gate is shut.
pub fn gated(options: Options, pick: fn(&Op<'_>) -> bool) -> (Options, Arc<Gate>) {
    let gate = Arc::new(Gate::default());
    let held = gate.clone();
    let hook = move |op: &Op<'_>| {
        if pick(op) {
            held.pass();
        }
        Ok(())
    };
    (hooked(options, hook), gate)
}

/// Blocks the threads that call `pass` for as long as it is shut.
#[derive(Default)]
pub struct Gate(Mutex<bool>, Condvar);

impl Gate {
    pub fn shut(&self, shut: bool) {
        *self.0.lock().unwrap() = shut;
        self.1.notify_all();
    }

    /// Waits until the gate is open. It gives up after a while, so that a failed test ends.
    pub fn pass(&self) {
        drop(self.1.wait_timeout_while(self.0.lock().unwrap(), Duration::from_secs(30), |shut| *shut));
    }
}

/// What makes records durable, as against the warmer's sync of zeros or another sync of a whole file.
pub fn is_log_sync(op: &Op<'_>) -> bool {
    let thread = thread::current();
    match op {
        Op::WriteDurably(..) => true,
        // Without a ring, the flusher syncs whole files too.
        Op::Sync(_, range) if range.end == u64::MAX => thread.name() == Some("ul-flush"),
        Op::Sync(..) => thread.name() != Some("ul-allocate"),
        _ => false,
    }
}

pub fn is_segment(path: &Path) -> bool {
    path.file_name().and_then(|name| parse_offset_name(name.to_str()?)).is_some()
}

pub fn put(store: &Store, body: impl AsRef<[u8]>) -> Receipt {
    store.append(Message::new("t", &body)).unwrap().wait().unwrap()
}

pub fn bodies(store: &Store) -> Vec<Vec<u8>> {
    store.scan_all().map(|record| record.unwrap().body().to_vec()).collect()
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "never happened: {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

pub fn segment_path(root: &Path, offset: u64) -> PathBuf {
    root.join(format!("commitlog/{:020}", offset - offset % SEGMENT))
}

pub fn overwrite(path: &Path, at: u64, bytes: &[u8]) {
    fs::File::options().write(true).open(path).unwrap().write_all_at(bytes, at).unwrap();
}

/// Every file under a directory, by its relative path.
pub type Snapshot = BTreeMap<PathBuf, Vec<u8>>;

pub fn snapshot(root: &Path) -> Snapshot {
    let (mut files, mut dirs) = (Snapshot::new(), vec![root.to_owned()]);
    while let Some(dir) = dirs.pop() {
        for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                dirs.push(path);
            } else if let Ok(bytes) = fs::read(&path) {
                files.insert(path.strip_prefix(root).unwrap().to_owned(), bytes);
            }
        }
    }
    files
}

pub fn restore(files: &Snapshot) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (path, bytes) in files {
        fs::create_dir_all(dir.path().join(path).parent().unwrap()).unwrap();
        fs::write(dir.path().join(path), bytes).unwrap();
    }
    dir
}

/// As `small`, with queue files of 5 entries and index files of 19 keys.
pub fn tiny() -> Options {
    small().queue_file_size(100).index_slots(7).index_entries(20)
}

/// As `tiny`, for looking at what a simulated crash has left. Syncs, rings and warming would only take time there.
pub fn inspecting() -> Options {
    Options { skips_syncs: true, ..tiny().io(crate::IoBackend::Syscall).warm(crate::Warm::Off) }
}

/// Copies one part of a log, and counts its bytes.
#[cfg(feature = "replication")]
pub fn copy_part(from: &crate::store::Outgoing, to: &mut crate::store::Incoming, max_len: usize) -> usize {
    let part = from.read(to.end(), max_len).unwrap();
    to.write(&part.bytes, part.end.0).unwrap();
    part.bytes.len()
}

/// Runs `test` on as many seeds as the variable says, or on `URINGLOG_SEED` alone. A failure names its seed.
pub fn for_seeds(variable: &str, default: u64, test: impl Fn(&mut fastrand::Rng)) {
    let number = |name: &str| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    for seed in number("URINGLOG_SEED").map_or(0..number(variable).unwrap_or(default), |seed| seed..seed + 1)
    {
        let run = std::panic::AssertUnwindSafe(|| test(&mut fastrand::Rng::with_seed(seed)));
        assert!(std::panic::catch_unwind(run).is_ok(), "failed with URINGLOG_SEED={seed}");
    }
}

/// A clock that tests set, in Unix milliseconds. Setting it to a negative time makes the next reading panic.
#[derive(Debug)]
pub struct Clock(pub std::sync::atomic::AtomicI64);

impl Clock {
    pub fn attach(options: Options, now_ms: i64) -> (Options, Arc<Self>) {
        let clock = Arc::new(Self(now_ms.into()));
        (Options { clock: crate::clock::Clock::new(clock.clone()), ..options }, clock)
    }

    pub fn set(&self, now_ms: i64) {
        self.0.store(now_ms, Ordering::SeqCst);
    }
}

impl crate::clock::TimeSource for Clock {
    fn now_ms(&self) -> i64 {
        let now_ms = self.0.load(Ordering::SeqCst);
        assert!(now_ms >= 0, "the clock was told to panic");
        now_ms
    }
}
