//! Waiting for another process to write in a directory.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

/// Stores through a mapping raise no event. So a writer rings by writing a small file.
#[derive(Debug)]
pub struct Bell {
    /// `None` where inotify is not to be had; waits then last their whole time.
    events: Option<File>,
    stop: PipeReader,
}

impl Bell {
    /// Dropping the pipe that comes with it ends every wait.
    pub fn new(dir: &Path) -> io::Result<(Self, PipeWriter)> {
        let (stop, handle) = io::pipe()?;
        Ok((Self { events: watch(dir), stop }, handle))
    }

    pub fn is_wired(&self) -> bool {
        self.events.is_some()
    }

    /// Returns after a write since the last wait, or after `timeout`. False means that the pipe was dropped.
    pub fn wait(&mut self, timeout: Duration) -> bool {
        let descriptors = [self.stop.as_raw_fd(), self.events.as_ref().map_or(-1, File::as_raw_fd)];
        let mut polled = descriptors.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
        // SAFETY: `polled` has the two entries that are announced, and outlives the call.
        unsafe { libc::poll(polled.as_mut_ptr(), 2, timeout.as_millis() as i32) };
        if let Some(events) = &mut self.events {
            while events.read(&mut [0; 4096]).is_ok_and(|read| read > 0) {}
        }
        polled[0].revents == 0
    }
}

fn watch(dir: &Path) -> Option<File> {
    let path = CString::new(dir.as_os_str().as_bytes()).ok()?;
    // SAFETY: no pointer is passed.
    let fd = unsafe { libc::inotify_init1(libc::IN_NONBLOCK | libc::IN_CLOEXEC) };
    // SAFETY: a descriptor that is not -1 is new, and nothing else owns it.
    let events = (fd >= 0).then(|| unsafe { File::from_raw_fd(fd) })?;
    // SAFETY: the descriptor is open, and `path` is a C string that outlives the call.
    (unsafe { libc::inotify_add_watch(fd, path.as_ptr(), libc::IN_MODIFY) } >= 0).then_some(events)
}
