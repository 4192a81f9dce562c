//! A disk that remembers what completed syncs have covered, so that it can say what a power cut may leave.
//!
//! The real engine runs on real files. A crash image has every synced sector and directory entry, and any
//! selection of the others.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, fs, io};

use fastrand::Rng;
use tempfile::TempDir;

use super::support::{Snapshot, restore};
use crate::Options;
use crate::io::{Faults, Op};

const SECTOR: usize = 512;

/// What the store has promised the workload so far. Each image is checked against the promise at its time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Promise {
    /// Counts the opens, each of which starts a new history.
    pub run: usize,
    pub acknowledged: usize,
    pub may_trim_before: u64,
    pub saved_position: u64,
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

/// A file or a directory, apart from its name: an inode.
#[derive(Default)]
struct Node {
    is_dir: bool,
    durable: Vec<u8>,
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
        for path in paths {
            let entry = if self.rng.f64() < names { self.live.get(path) } else { self.durable.get(path) };
            let Some(node) =
                entry.map(|&id| &self.nodes[id]).filter(|_| dirs.contains(&path.parent().unwrap()))
            else {
                continue;
            };
            if node.is_dir {
                dirs.push(path);
                continue;
            }
            let live = node.removed.clone().unwrap_or_else(|| fs::read(path).unwrap());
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

    fn node(&mut self, path: &Path) -> Option<&mut Node> {
        self.live.get(path).map(|&id| &mut self.nodes[id])
    }
}

impl Faults for Simulator {
    fn around(&self, op: Op<'_>, run: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
        let state = &mut *self.state();
        // A sync covers what was written before it began. Appends through a mapping go on meanwhile.
        let synced = if let Op::Sync(path, _) = op { fs::read(path).unwrap_or_default() } else { vec![] };
        state.operations += 1;
        if state.operations >= state.kill_at {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        if !matches!(op, Op::Open(_) | Op::Map(_)) && state.rng.u32(..state.image_one_in) == 0 {
            state.take_image(self.dir.path(), format!("{op:?}"));
        }
        if let Some((_, errno)) = state.fail.filter(|(number, _)| *number == state.operations) {
            if let Op::Sync(path, range) = &op
                && let Some(node) = state.node(path)
            {
                node.dropped
                    .extend(sectors(range, synced.len()).map(|at| (at, sector(&synced, at).to_vec())));
            }
            return Err(io::Error::from_raw_os_error(errno));
        }

        let content = if let Op::Remove(path) = op { fs::read(path).ok() } else { None };
        run()?;
        match op {
            Op::Create(path) | Op::CreateDir(path) if !state.live.contains_key(path) => {
                state.live.insert(path.to_owned(), state.nodes.len());
                state.nodes.push(Node { is_dir: path.is_dir(), ..Node::default() });
            }
            Op::Remove(path) => state.nodes[state.live.remove(path).unwrap()].removed = content,
            Op::Write(path, range) => {
                if let Some(node) = state.node(path) {
                    node.dropped.retain(|at, _| !sectors(&range, usize::MAX).contains(at));
                }
            }
            Op::Sync(path, range) => {
                let Some(node) = state.node(path) else { return Ok(()) };
                node.durable.resize(synced.len(), 0);
                for (at, new) in sectors(&range, synced.len()).map(|at| (at, sector(&synced, at))) {
                    if node.dropped.get(&at).is_none_or(|dropped| dropped != new) {
                        node.durable[at * SECTOR..][..new.len()].copy_from_slice(new);
                    }
                }
            }
            Op::SyncDir(dir) => {
                state.durable.retain(|path, _| path.parent() != Some(dir));
                state.durable.extend(
                    state
                        .live
                        .iter()
                        .filter(|(path, _)| path.parent() == Some(dir))
                        .map(|(path, &id)| (path.clone(), id)),
                );
            }
            _ => {}
        }
        Ok(())
    }
}
