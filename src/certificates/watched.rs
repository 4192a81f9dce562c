//! A value that is read from files, and read again when they change.
//!
//! Invariant: the value always comes from files that were valid, and that did not change while they were read.

use std::fmt;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::{Error, ErrorKind, Result};

/// The files are looked at this often. A change must last from one look to the next, so that a file which is being
/// written is not taken for a whole one.
const PERIOD: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(24 * 3600);

/// Clones share the value, and the thread that keeps it fresh. That ends with the last clone.
pub struct Watched<T> {
    current: watch::Receiver<Arc<T>>,
    reload: Reload,
}

/// Has the files of a [`Watched`] read now, whether or not they have changed.
#[derive(Clone, Debug)]
pub struct Reload(SyncSender<()>);

impl Reload {
    pub fn request(&self) {
        // It fails only if a request is pending already, or nobody needs the value any more.
        let _ = self.0.try_send(());
    }
}

impl<T: Send + Sync + 'static> Watched<T> {
    /// `files` lists those that `load` reads. `what` names their content in the log, in the plural.
    /// `review` is given each value as it is loaded, and again once a day.
    pub fn start(
        what: &'static str,
        files: impl Fn() -> Vec<PathBuf> + Send + 'static,
        mut load: impl FnMut() -> Result<T> + Send + 'static,
        review: fn(&T),
    ) -> Result<Self> {
        let loaded = stamps(files());
        let (sender, current) = watch::channel(Arc::new(load().inspect(review)?));
        let (reload, requests) = mpsc::sync_channel(1);
        let life = move || keep_fresh(what, || stamps(files()), load, review, loaded, &sender, &requests);
        thread::Builder::new().name("ul-reload".into()).spawn(life).map_err(|cause| {
            Error::new(ErrorKind::Io, format!("cannot start the thread that reloads the {what}: {cause}"))
        })?;
        Ok(Self { current, reload: Reload(reload) })
    }

    pub fn get(&self) -> Arc<T> {
        Arc::clone(&self.current.borrow())
    }

    /// Returns once the present value, or a later one, meets the condition.
    pub async fn until(&self, mut holds: impl FnMut(&Arc<T>) -> bool) {
        let is_final = self.current.clone().wait_for(|value| holds(value)).await.is_err();
        if is_final {
            std::future::pending().await
        }
    }

    pub fn reload(&self) -> &Reload {
        &self.reload
    }
}

impl<T> Clone for Watched<T> {
    fn clone(&self) -> Self {
        Self { current: self.current.clone(), reload: self.reload.clone() }
    }
}

impl<T> fmt::Debug for Watched<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watched").finish_non_exhaustive()
    }
}

/// Each file's path, and the inode, length and time of the last change behind any links. A pipe has none of these,
/// since it can be read only once.
type Stamps = Vec<(PathBuf, Option<(u64, u64, i64, i64)>)>;

fn stamps(files: Vec<PathBuf>) -> Stamps {
    let stamp = |path: PathBuf| {
        let file = fs::metadata(&path).ok().filter(fs::Metadata::is_file);
        (path, file.map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec())))
    };
    files.into_iter().map(stamp).collect()
}

fn keep_fresh<T>(
    what: &str,
    look: impl Fn() -> Stamps,
    mut load: impl FnMut() -> Result<T>,
    review: fn(&T),
    mut loaded: Stamps,
    sender: &watch::Sender<Arc<T>>,
    requests: &Receiver<()>,
) {
    let mut seen = loaded.clone();
    let mut reported = None;
    let mut reviewed_at = Instant::now();
    loop {
        let is_requested = match requests.recv_timeout(PERIOD) {
            Err(RecvTimeoutError::Disconnected) => return,
            _ if sender.is_closed() => return,
            request => request.is_ok(),
        };
        if reviewed_at.elapsed() >= DAY {
            reviewed_at = Instant::now();
            review(&sender.borrow());
        }
        let before = std::mem::replace(&mut seen, look());
        if !is_requested && (seen == loaded || seen != before) {
            continue;
        }
        // After an error the next round tries again, since the cause may have been a lack of descriptors.
        match load() {
            _ if look() != seen => {}
            Ok(value) => {
                review(&value);
                sender.send_replace(Arc::new(value));
                loaded.clone_from(&seen);
                tracing::info!("the {what} have been read again");
            }
            Err(error) if is_requested || reported.as_ref() != Some(&seen) => {
                tracing::warn!("the old {what} stay in force: {error}");
                reported = Some(seen.clone());
            }
            Err(_) => {}
        }
    }
}
