//! Checking that a `broker.conf` puts no messages where uringlog does not look.
//!
//! uringlog reads the log from `DIR/commitlog` alone. A broker reads it from the directories in
//! `storePathCommitLog`, or else from `commitlog` in `storePathRootDir`. Its queues, index and lock are always
//! in `storePathRootDir`.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::config::{Paths, trim};

const LOG: &str = "commitlog";

/// A directory of the log, and the setting that names it.
struct LogDir {
    setting: &'static str,
    path: PathBuf,
}

/// Fails if working on the store in `dir` could fork the log or miss a part of it. It changes nothing.
pub fn check(dir: &Path, paths: &Paths) -> Result<()> {
    let ours = dir.join(LOG);
    let logs = log_dirs(paths)?;
    let root = paths.root.as_deref().map(directory).filter(|root| !is_same(root, dir));
    let Some(root) = root else {
        return refuse_other_dirs(&logs, &ours, |path| is_same(path, &ours));
    };

    let default_log = root.join(LOG);
    let names_our_log = match &paths.log {
        Some(_) => logs.iter().any(|log| is_same(&log.path, &ours)),
        None => is_same(&default_log, &ours),
    };
    if names_our_log {
        refuse_other_dirs(&logs, &ours, |path| is_same(path, &ours))?;
        ensure!(
            !["consumequeue", "index", "checkpoint", "lock"].iter().any(|name| root.join(name).exists()),
            "storePathRootDir says that the log in {ours:?} belongs to the store in {root:?}, which has its own \
             queues and lock; give that directory, with {LOG} in it as a link to the log"
        );
    } else {
        // `dir` may be a copy of the root, or the root mounted at another path.
        let moved_with_root = |path: &Path| match resolve(path).strip_prefix(resolve(&root)) {
            Ok(within) => is_same(&dir.join(within), &ours),
            Err(_) => false,
        };
        refuse_other_dirs(&logs, &ours, |path| is_same(path, &default_log) || moved_with_root(path))?;
        if !has_segments(&ours)? {
            refuse_second_store(dir, &root, &logs)?;
        }
    }
    tracing::warn!("storePathRootDir names {root:?}, but this command works on {dir:?}");
    Ok(())
}

/// The directories that the settings list for the log.
fn log_dirs(paths: &Paths) -> Result<Vec<LogDir>> {
    let is_list = paths.log.as_ref().is_some_and(|log| log.contains(','));
    let mut logs = Vec::new();
    if let Some(log) = &paths.log {
        let dirs = if is_list { directories(log) } else { vec![directory(log)] };
        logs.extend(dirs.into_iter().map(|path| LogDir { setting: "storePathCommitLog", path }));
    }
    let setting = "readOnlyCommitLogStorePaths";
    let read_only = paths.read_only_log.as_deref().filter(|list| !trim(list).is_empty());
    for path in read_only.map(directories).unwrap_or_default() {
        // A broker reads these only beside a list. Segments in one are a part of the log in any case.
        if is_list || has_segments(&path).context(setting)? {
            logs.push(LogDir { setting, path });
        } else {
            tracing::warn!("{setting} has no effect, since {path:?} holds no segments");
        }
    }
    Ok(logs)
}

fn refuse_other_dirs(logs: &[LogDir], ours: &Path, is_ours: impl Fn(&Path) -> bool) -> Result<()> {
    let Some(LogDir { setting, path }) = logs.iter().find(|log| !is_ours(&log.path)) else { return Ok(()) };
    let fix = if logs.len() == 1 && *setting == "storePathCommitLog" {
        "make that a link to the log, or if it holds the whole log already, remove the setting"
    } else {
        "stop the broker, move all segments there, and remove the setting"
    };
    bail!("{setting} puts segments in {path:?}, but uringlog looks only in {ours:?}; {fix}")
}

/// For a `dir` that holds no store: fails if `root` holds one.
fn refuse_second_store(dir: &Path, root: &Path, logs: &[LogDir]) -> Result<()> {
    let default_log = root.join(LOG);
    for log in logs.iter().map(|log| &log.path).chain([&default_log]) {
        ensure!(
            !has_segments(log).context("storePathRootDir")?,
            "{dir:?} holds no store, and storePathRootDir names the one in {root:?}; give that directory, or \
             to start a separate store, remove storePathRootDir and any storePathCommitLog"
        );
    }
    Ok(())
}

/// A broker trims a list as a whole, and drops empty items only from its end.
fn directories(list: &str) -> Vec<PathBuf> {
    trim(list).trim_end_matches(',').split(',').map(path_of).collect()
}

/// Older brokers keep the white space around a path, and will then have made a directory of that name.
fn directory(text: &str) -> PathBuf {
    path_of(if Path::new(text).is_dir() { text } else { trim(text) })
}

/// A broker appends a slash and a name to the text, so an empty one is the filesystem's root.
fn path_of(text: &str) -> PathBuf {
    PathBuf::from(if text.is_empty() { "/" } else { text })
}

fn has_segments(dir: &Path) -> Result<bool> {
    let is_segment = |name: &[u8]| name.len() == 20 && name.iter().all(u8::is_ascii_digit);
    match fs::read_dir(dir) {
        Ok(entries) => Ok(entries.flatten().any(|entry| is_segment(entry.file_name().as_encoded_bytes()))),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(false),
        Err(error) => Err(error).with_context(|| format!("cannot tell whether {dir:?} holds a log")),
    }
}

/// Whether two paths lead to one directory, or will once it is created. Inodes tell this of bind mounts too.
fn is_same(one: &Path, other: &Path) -> bool {
    match (fs::metadata(one), fs::metadata(other)) {
        (Ok(one), Ok(other)) => one.dev() == other.dev() && one.ino() == other.ino(),
        _ => resolve(one) == resolve(other),
    }
}

/// As [`fs::canonicalize`], for a path of which the end may not exist.
fn resolve(path: &Path) -> PathBuf {
    let absolute = path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let mut resolved = PathBuf::new();
    for component in absolute.components() {
        if component == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(component);
            resolved = fs::canonicalize(&resolved).unwrap_or(resolved);
        }
    }
    resolved
}
