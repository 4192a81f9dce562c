//! Waiting for another process to write in a directory.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::path::Path;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

/// Watches a directory with inotify. A store through a mapping raises no event, so the writer also writes a
/// small file there.
#[derive(Debug)]
pub struct FileWatcher {
    /// `None` where inotify is not to be had; waits then last their whole time.
    events: Option<File>,
    stop: PipeReader,
}

impl FileWatcher {
    /// Dropping the pipe that comes with it ends every wait.
    pub fn new(dir: &Path) -> io::Result<(Self, PipeWriter)> {
        let (stop, handle) = io::pipe()?;
        Ok((Self { events: watch(dir), stop }, handle))
    }

    pub fn has_events(&self) -> bool {
        self.events.is_some()
    }

    /// Returns after a write since the last wait, or after `timeout`. False means that the pipe was dropped.
    pub fn wait(&mut self, timeout: Duration) -> bool {
        let mut polled = vec![PollFd::new(&self.stop, PollFlags::IN)];
        polled.extend(self.events.iter().map(|events| PollFd::new(events, PollFlags::IN)));
        // A wait that a signal cuts short only makes the caller look once more.
        let _ = poll(&mut polled, Timespec::try_from(timeout).ok().as_ref());
        let goes_on = polled[0].revents().is_empty();
        if let Some(events) = &mut self.events {
            while events.read(&mut [0; 4096]).is_ok_and(|read| read > 0) {}
        }
        goes_on
    }
}

fn watch(dir: &Path) -> Option<File> {
    let events = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok()?;
    inotify::add_watch(&events, dir, WatchFlags::MODIFY).ok()?;
    Some(events.into())
}
