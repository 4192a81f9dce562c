//! Safe forms of the calls that neither the standard library nor `rustix` has.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::FallocateFlags;
use rustix::io::retry_on_intr;

/// How many forks lie between the first store's process and this one. It changes only while a process has one thread.
static FORKS: AtomicU64 = AtomicU64::new(0);

pub fn start_counting_forks() {
    extern "C" fn count() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    static STARTED: Once = Once::new();
    // SAFETY: the handler only changes an atomic, which is allowed in a forked child.
    STARTED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count)) });
}

#[inline]
pub fn forks() -> u64 {
    FORKS.load(Ordering::Relaxed)
}

/// Whether another file has any of the blocks of a range too. A filesystem that cannot say shares none.
pub fn has_shared_blocks(file: &File, mut range: Range<u64>) -> bool {
    /// These three are from `<linux/fiemap.h>`.
    const FS_IOC_FIEMAP: u32 = 0xC020_660B;
    const FIEMAP_EXTENT_SHARED: u32 = 0x2000;
    #[derive(Clone, Copy, Default)]
    #[repr(C)]
    struct Extent {
        logical: u64,
        physical: u64,
        length: u64,
        reserved64: [u64; 2],
        flags: u32,
        reserved: [u32; 3],
    }
    #[derive(Default)]
    #[repr(C)]
    struct Query {
        start: u64,
        length: u64,
        flags: u32,
        found: u32,
        room: u32,
        reserved: u32,
        extents: [Extent; 16],
    }
    while !range.is_empty() {
        let mut query = Query { start: range.start, length: range.end - range.start, ..Query::default() };
        query.room = query.extents.len() as u32;
        // SAFETY: the descriptor is open, and `query` is a `fiemap` with as many extents after it as it announces.
        if unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP as _, &mut query) } != 0 {
            return false;
        }
        let extents = &query.extents[..query.found.min(query.room) as usize];
        if extents.iter().any(|extent| extent.flags & FIEMAP_EXTENT_SHARED != 0) {
            return true;
        }
        let Some(last) = extents.last().filter(|_| query.found == query.room) else { return false };
        range.start = last.logical + last.length;
    }
    false
}

pub fn fallocate(file: &File, range: Range<u64>) -> io::Result<()> {
    let len = range.end - range.start;
    Ok(retry_on_intr(|| rustix::fs::fallocate(file, FallocateFlags::empty(), range.start, len))?)
}

/// Writes the bytes that `parts` point to, one after the other.
pub fn write_all(file: &File, mut parts: [libc::iovec; 2], mut offset: u64) -> io::Result<()> {
    while parts.iter().any(|part| part.iov_len > 0) {
        // SAFETY: the descriptor is open, and `parts` has the two entries that are announced. The kernel only
        // reads through their pointers, and gives EFAULT for one that is wrong.
        let result = unsafe { libc::pwritev(file.as_raw_fd(), parts.as_ptr(), 2, offset as i64) };
        let mut written = match usize::try_from(result).map_err(|_| io::Error::last_os_error()) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => written,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
            Err(cause) => return Err(cause),
        };
        offset += written as u64;
        for part in &mut parts {
            let done = written.min(part.iov_len);
            part.iov_base = part.iov_base.wrapping_add(done);
            part.iov_len -= done;
            written -= done;
        }
    }
    Ok(())
}

/// Whether `file` is the only open file or mapping of its inode, in any process. It must be open for writing.
///
/// The kernel grants a write lease only then. It is given back at once. False also means that leases are not to
/// be had: the file is another user's, or the filesystem has none.
pub fn is_only_user(file: &File) -> bool {
    /// From `<fcntl.h>`. It is the same on every architecture that we build for.
    const F_SETSIG: i32 = 10;
    let fd = file.as_raw_fd();
    // SAFETY: the descriptor is open, and none of these commands takes a pointer.
    unsafe {
        // If someone opens the file during the lease, the holder gets a signal. SIGIO would end the process.
        libc::fcntl(fd, F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(fd, libc::F_SETLEASE, libc::F_WRLCK) == 0
            && libc::fcntl(fd, libc::F_SETLEASE, libc::F_UNLCK) == 0
    }
}

/// Sets an open-file-description lock on one byte: `F_RDLCK`, `F_WRLCK` or `F_UNLCK`. It does not wait.
pub fn set_lock(file: &File, byte: i64, kind: i32) -> io::Result<()> {
    lock_call(file, libc::F_OFD_SETLK, byte, kind).map(drop)
}

/// Whether any other open file holds a lock on this byte.
pub fn is_locked_by_another(file: &File, byte: i64) -> io::Result<bool> {
    Ok(lock_call(file, libc::F_OFD_GETLK, byte, libc::F_WRLCK)? != libc::F_UNLCK)
}

/// Returns the kind of lock that the kernel leaves in its argument.
fn lock_call(file: &File, command: i32, byte: i64, kind: i32) -> io::Result<i32> {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: byte,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open. Both commands that are passed take a `flock`, which outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock.l_type.into()),
    }
}

/// The memory that a Unix socket's output takes until its peer has read it.
///
/// # Errors
/// Those of the `SIOCOUTQ` ioctl.
pub fn unread_output(socket: &File) -> io::Result<i32> {
    let mut bytes = 0;
    // SAFETY: the descriptor is open, and this request, which is SIOCOUTQ for a socket, writes one `int`.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(bytes),
    }
}
