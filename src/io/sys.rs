//! Safe forms of the calls that neither the standard library nor `rustix` has.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::fs::FallocateFlags;
use rustix::io::retry_on_intr;

pub fn fallocate(file: &File, range: Range<u64>) -> io::Result<()> {
    let len = range.end - range.start;
    Ok(retry_on_intr(|| rustix::fs::fallocate(file, FallocateFlags::empty(), range.start, len))?)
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

/// The calendar time in the local zone. All fields are zero if it cannot be worked out.
pub fn local_time(unix_seconds: i64) -> libc::tm {
    let mut time: MaybeUninit<libc::tm> = MaybeUninit::zeroed();
    // SAFETY: both pointers are valid for the call, and all zeros is a valid `tm` should it fail.
    unsafe {
        libc::localtime_r(&unix_seconds, time.as_mut_ptr());
        time.assume_init()
    }
}
