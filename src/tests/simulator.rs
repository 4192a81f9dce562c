//! A disk that remembers what completed syncs have covered, so that it can say what a power cut may leave.
//!
//! The real engine runs on real files. A crash image has every synced sector and directory entry, and any
//! selection of the others. A request covers what its real arguments say, and only once the store is told of its
//! completion. Completions come in any order, and late.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, ThreadId};
use std::{fmt, fs, io};

use fastrand::Rng;
use tempfile::TempDir;

use super::support::{Snapshot, is_log_sync, is_segment, restore};
use crate::Options;
use crate::io::{Faults, Op};

const SECTOR: usize = 512;

/// What the store has promised the workload so far. Each image is checked against the promise at its time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Promise {
    /// Counts the opens, each of which starts a new history.
    pub run: usize,
    pub acknowledged: usize,
    /// How many events of the model of state are acknowledged.
    pub events: usize,
    pub may_trim_before: u64,
    pub saved_position: u64,
    /// The store's clock is no later than this.
    pub now_ms: i64,
    /// No file has a secret of an append before this log offset.
    pub erased_before: u64,
}

/// The files that a power cut leaves, and the operation during which it came.
pub struct Image {
    pub files: Snapshot,
    pub promise: Promise,
    pub during: String,
}

pub struct Simulator {
    dir: TempDir,
    state: Mutex<State>,
}

pub struct State {
    rng: Rng,
    nodes: Vec<Node>,
    /// The index in `nodes` for each path that exists now.
    live: BTreeMap<PathBuf, usize>,
    /// The same for the paths whose directory entries have been synced.
    durable: BTreeMap<PathBuf, usize>,
    /// For each directory, the last of its syncs that has completed.
    dir_versions: BTreeMap<PathBuf, u64>,
    /// The syncs and direct writes that are under way, by their operations' numbers.
    open: BTreeMap<u64, Open>,
    pub seen: Seen,
    pub operations: u64,
    /// One operation in this many is preceded by a crash image.
    pub image_one_in: u32,
    /// The operation with this number fails with this errno.
    pub fail: Option<(u64, i32)>,
    /// From this operation on nothing reaches the kernel, as after `kill -9`.
    pub kill_at: u64,
    pub promise: Promise,
    pub images: Vec<Image>,
}

/// How often a run has met the cases that are easy to miss.
#[derive(Clone, Copy, Debug, Default)]
pub struct Seen {
    /// A sync or a direct write of a segment completed before an earlier one of the same thread.
    pub overtaken: u64,
    pub recycled: u64,
    pub thinned: u64,
}

/// What a request will make durable when it completes.
struct Open {
    thread: ThreadId,
    effect: Effect,
}

enum Effect {
    /// A sync covers what was written before it began. Appends through a mapping go on meanwhile.
    Sync {
        node: usize,
        range: Range<u64>,
        content: Vec<u8>,
    },
    WriteDurably {
        node: usize,
        range: Range<u64>,
    },
    SyncDir {
        dir: PathBuf,
        entries: Vec<(PathBuf, usize)>,
    },
}

/// A file or a directory, apart from its name: an inode.
#[derive(Default)]
struct Node {
    is_dir: bool,
    /// Its present name, or the last that it had.
    path: PathBuf,
    durable: Vec<u8>,
    /// For each sector, the operation whose content is durable. An older one that completes later changes nothing.
    versions: BTreeMap<usize, u64>,
    /// The content at the time of its removal.
    removed: Option<Vec<u8>>,
    /// Sectors whose writeback failed. The kernel calls them clean, so no sync writes them until they change.
    dropped: BTreeMap<usize, Vec<u8>>,
}

impl fmt::Debug for Simulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Simulator")
    }
}

fn sector(bytes: &[u8], at: usize) -> &[u8] {
    &bytes[bytes.len().min(at * SECTOR)..bytes.len().min((at + 1) * SECTOR)]
}

fn sectors(range: &Range<u64>, len: usize) -> Range<usize> {
    range.start as usize / SECTOR..(range.end.min(len as u64) as usize).div_ceil(SECTOR)
}

impl Simulator {
    /// A disk on which these files are durable.
    pub fn new(files: &Snapshot, seed: u64, promise: Promise) -> Arc<Self> {
        let dir = restore(files);
        let (mut nodes, mut live) = (Vec::new(), BTreeMap::new());
        for (path, bytes) in files {
            for (depth, path) in path.ancestors().enumerate().filter(|(_, path)| *path != Path::new("")) {
                live.entry(dir.path().join(path)).or_insert_with(|| {
                    nodes.push(Node {
                        is_dir: depth > 0,
                        path: dir.path().join(path),
                        durable: if depth > 0 { vec![] } else { bytes.clone() },
                        ..Node::default()
                    });
                    nodes.len() - 1
                });
            }
        }
        let (rng, durable) = (Rng::with_seed(seed), live.clone());
        let state = State {
            rng,
            nodes,
            live,
            durable,
            dir_versions: BTreeMap::new(),
            open: BTreeMap::new(),
            seen: Seen::default(),
            operations: 0,
            image_one_in: u32::MAX,
            fail: None,
            kill_at: u64::MAX,
            promise,
            images: vec![],
        };
        Arc::new(Self { dir, state: Mutex::new(state) })
    }

    /// The store's directory. It lies inside the disk, so that its own name has to be made durable too.
    pub fn store(&self) -> PathBuf {
        self.dir.path().join("store")
    }

    pub fn attach(self: &Arc<Self>, options: Options) -> Options {
        Options { faults: Some(self.clone()), ..options }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn cut_power(&self) {
        self.state().take_image(self.dir.path(), "the end".into());
    }
}

impl State {
    fn take_image(&mut self, root: &Path, during: String) {
        // How likely an unsynced sector, or an unsynced directory entry, is to have reached the disk.
        let [data, names] = [(); 2].map(|()| self.rng.choice([0.0, 0.3, 0.7, 0.95, 1.0]).unwrap());
        let mut paths: Vec<&PathBuf> = self.live.keys().chain(self.durable.keys()).collect();
        paths.sort();
        paths.dedup();
        let (mut files, mut dirs) = (Snapshot::new(), vec![root]);
        // A rename is atomic, so the two names of one file reach the disk together.
        let mut renames = BTreeMap::new();
        for path in paths {
            let is_renamed = |id: &&usize| {
                let mut names = self.durable.iter().chain(&self.live);
                self.live.values().any(|live| live == *id)
                    && names.any(|(name, other)| other == *id && name != path)
            };
            let mut is_new = self.rng.f64() < names;
            if let Some(id) =
                [self.live.get(path), self.durable.get(path)].into_iter().flatten().find(is_renamed)
            {
                is_new = *renames.entry(*id).or_insert(is_new);
            }
            let entry = if is_new { self.live.get(path) } else { self.durable.get(path) };
            let Some(node) =
                entry.map(|&id| &self.nodes[id]).filter(|_| dirs.contains(&path.parent().unwrap()))
            else {
                continue;
            };
            if node.is_dir {
                dirs.push(path);
                continue;
            }
            let live = node.removed.clone().unwrap_or_else(|| fs::read(&node.path).unwrap());
            let mut bytes = node.durable.clone();
            if self.rng.f64() < names {
                bytes.resize(live.len(), 0);
            }
            for at in 0..bytes.len().min(live.len()).div_ceil(SECTOR) {
                let new = sector(&live, at);
                if self.rng.f64() < data && node.dropped.get(&at).is_none_or(|dropped| dropped != new) {
                    let len = new.len().min(bytes.len() - at * SECTOR);
                    bytes[at * SECTOR..][..len].copy_from_slice(&new[..len]);
                }
            }
            files.insert(path.strip_prefix(root).unwrap().to_owned(), bytes);
        }
        self.images.push(Image { files, promise: self.promise, during });
    }

    fn maybe_take_image(&mut self, root: &Path, op: &Op<'_>) {
        if !matches!(op, Op::Open(_) | Op::Map(_)) && self.rng.u32(..self.image_one_in) == 0 {
            self.take_image(root, format!("{op:?}"));
        }
    }

    /// Counts an operation, and fails it if it is due to. Returns what it would make durable.
    fn begin(&mut self, root: &Path, op: &Op<'_>) -> io::Result<Option<Effect>> {
        self.operations += 1;
        if self.operations >= self.kill_at {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        let effect = self.effect_of(op);
        self.maybe_take_image(root, op);
        let Some((_, errno)) = self.fail.filter(|(number, _)| *number == self.operations) else {
            return Ok(effect);
        };
        if let Some(Effect::Sync { node, range, content }) = effect {
            let dropped = sectors(&range, content.len()).map(|at| (at, sector(&content, at).to_vec()));
            self.nodes[node].dropped.extend(dropped);
        }
        Err(io::Error::from_raw_os_error(errno))
    }

    fn effect_of(&self, op: &Op<'_>) -> Option<Effect> {
        match op.clone() {
            Op::Sync(path, range) => {
                Some(Effect::Sync { node: *self.live.get(path)?, range, content: fs::read(path).unwrap() })
            }
            Op::WriteDurably(path, range) => {
                let node = *self.live.get(path)?;
                for open in self.open.values() {
                    if let Effect::WriteDurably { node: other, range: theirs } = &open.effect {
                        let is_apart =
                            *other != node || theirs.end <= range.start || range.end <= theirs.start;
                        assert!(is_apart, "the direct writes to {theirs:?} and {range:?} share a block");
                    }
                }
                Some(Effect::WriteDurably { node, range })
            }
            Op::SyncDir(dir) => {
                let entries = self.live.iter().filter(|(path, _)| path.parent() == Some(dir));
                let entries = entries.map(|(path, &node)| (path.clone(), node)).collect();
                Some(Effect::SyncDir { dir: dir.to_owned(), entries })
            }
            _ => None,
        }
    }

    fn make_durable(&mut self, number: u64, effect: Effect) {
        match effect {
            Effect::Sync { node, range, content } => {
                let node = &mut self.nodes[node];
                node.durable.resize(content.len(), 0);
                node.make_durable(number, &range, &content);
            }
            Effect::WriteDurably { node, range } => {
                let node = &mut self.nodes[node];
                node.dropped.retain(|at, _| !sectors(&range, usize::MAX).contains(at));
                let content = node.removed.clone().unwrap_or_else(|| fs::read(&node.path).unwrap());
                node.make_durable(number, &range, &content);
            }
            Effect::SyncDir { dir, entries } => {
                let newest = self.dir_versions.entry(dir.clone()).or_default();
                if *newest < number {
                    *newest = number;
                    self.durable.retain(|path, _| path.parent() != Some(&dir));
                    self.durable.extend(entries);
                }
            }
        }
    }

    fn unlink(&mut self, path: &Path, content: Option<Vec<u8>>) {
        let node = self.live.remove(path).unwrap();
        match self.live.iter().find(|(_, other)| **other == node) {
            Some((other_name, _)) => self.nodes[node].path = other_name.clone(),
            None => self.nodes[node].removed = content,
        }
    }

    /// Follows a change that has succeeded. `content` is what a file held before it was removed.
    fn follow(&mut self, op: Op<'_>, content: Option<Vec<u8>>) {
        match op {
            Op::Create(path) | Op::CreateDir(path) if !self.live.contains_key(path) => {
                self.live.insert(path.to_owned(), self.nodes.len());
                self.nodes.push(Node { is_dir: path.is_dir(), path: path.to_owned(), ..Node::default() });
            }
            Op::Remove(path) => self.unlink(path, content),
            Op::Link(from, to) => _ = self.live.insert(to.to_owned(), self.live[from]),
            Op::Supplant(from, to) => {
                self.unlink(to, content);
                let node = self.live.remove(from).unwrap();
                self.live.insert(to.to_owned(), node);
                self.nodes[node].path = to.to_owned();
                self.seen.thinned += 1;
            }
            Op::Rename(from, to) => {
                let node = self.live.remove(from).unwrap();
                self.live.insert(to.to_owned(), node);
                self.nodes[node].path = to.to_owned();
                self.seen.recycled += u64::from(is_segment(to));
            }
            Op::Write(path, range) => {
                if let Some(&node) = self.live.get(path) {
                    self.nodes[node].dropped.retain(|at, _| !sectors(&range, usize::MAX).contains(at));
                }
            }
            _ => {}
        }
    }
}

impl Node {
    fn make_durable(&mut self, number: u64, range: &Range<u64>, content: &[u8]) {
        for at in sectors(range, content.len().min(self.durable.len())) {
            let new = sector(content, at);
            let version = self.versions.entry(at).or_default();
            if *version < number && self.dropped.get(&at).is_none_or(|dropped| dropped != new) {
                *version = number;
                self.durable[at * SECTOR..][..new.len()].copy_from_slice(new);
            }
        }
    }
}

impl Faults for Simulator {
    fn around(&self, op: Op<'_>, run: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
        let state = &mut *self.state();
        let effect = state.begin(self.dir.path(), &op)?;
        assert!(effect.is_none(), "{op:?} must be submitted as a request");
        let content =
            if let Op::Remove(path) | Op::Supplant(_, path) = op { fs::read(path).ok() } else { None };
        run()?;
        state.follow(op, content);
        Ok(())
    }

    fn submit(&self, op: Op<'_>, _unused: u64) -> (u64, io::Result<()>) {
        let state = &mut *self.state();
        let begun = state.begin(self.dir.path(), &op);
        let number = state.operations;
        let thread = thread::current().id();
        (
            number,
            begun.map(|effect| state.open.extend(effect.map(|effect| (number, Open { thread, effect })))),
        )
    }

    fn choose(&self, ready: usize) -> Option<usize> {
        let choice = self.state().rng.usize(..=ready);
        if choice == ready {
            thread::yield_now();
        }
        (choice < ready).then_some(choice)
    }

    fn complete(&self, op: Op<'_>, number: u64, result: io::Result<()>) -> io::Result<()> {
        let state = &mut *self.state();
        let open = state.open.remove(&number);
        result?;
        if state.operations >= state.kill_at {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        if let Some(Open { thread, effect }) = open {
            let has_overtaken = state.open.range(..number).any(|(_, earlier)| earlier.thread == thread);
            state.seen.overtaken += u64::from(has_overtaken && is_log_sync(&op));
            state.maybe_take_image(self.dir.path(), &op);
            state.make_durable(number, effect);
        }
        state.follow(op, None);
        Ok(())
    }
}
