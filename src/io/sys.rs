//! Safe forms of the syscalls that the standard library lacks.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsRawFd;

/// Turns -1 into `errno`, and calls again after a signal.
fn retry<T: Copy + Into<i64>>(mut call: impl FnMut() -> T) -> io::Result<T> {
    loop {
        let result = call();
        if result.into() != -1 {
            return Ok(result);
        }
        let cause = io::Error::last_os_error();
        if cause.kind() != io::ErrorKind::Interrupted {
            return Err(cause);
        }
    }
}

pub fn page_size() -> usize {
    // SAFETY: sysconf takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) }.try_into().unwrap_or(4096)
}

pub fn fallocate(file: &File, range: Range<u64>) -> io::Result<()> {
    // SAFETY: the descriptor is open, and no pointer is passed.
    retry(|| unsafe {
        libc::fallocate(file.as_raw_fd(), 0, range.start as i64, (range.end - range.start) as i64)
    })
    .map(drop)
}

pub fn advise(file: &File, from: u64, advice: i32) {
    // SAFETY: the descriptor is open, and no pointer is passed.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), from as i64, 0, advice) };
}

/// The first run of data at or after `from`. A filesystem that tracks no holes reports all as data.
pub fn next_data(file: &File, from: u64) -> io::Result<Option<Range<u64>>> {
    // SAFETY: the descriptor is open, and no pointer is passed. All our reads and writes are positional.
    let seek = |at: i64, whence: i32| retry(|| unsafe { libc::lseek(file.as_raw_fd(), at, whence) });
    match seek(from as i64, libc::SEEK_DATA) {
        Ok(start) => Ok(Some(start as u64..seek(start, libc::SEEK_HOLE)? as u64)),
        Err(cause) if cause.raw_os_error() == Some(libc::ENXIO) => Ok(None),
        Err(cause) => Err(cause),
    }
}

/// The total and the free bytes of the filesystem that holds `file`.
pub fn space(file: &File) -> io::Result<(u64, u64)> {
    let mut stat: MaybeUninit<libc::statvfs> = MaybeUninit::uninit();
    // SAFETY: the descriptor is open, and `stat` has room for the result.
    retry(|| unsafe { libc::fstatvfs(file.as_raw_fd(), stat.as_mut_ptr()) })?;
    // SAFETY: the call succeeded, so it filled `stat`.
    let stat = unsafe { stat.assume_init() };
    Ok((stat.f_blocks.saturating_mul(stat.f_frsize), stat.f_bavail.saturating_mul(stat.f_frsize)))
}

/// Takes (`F_WRLCK`) or drops (`F_UNLCK`) an open-file-description lock on the first byte.
pub fn lock_first_byte(file: &File, kind: i32) -> io::Result<()> {
    let lock =
        libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start: 0, l_len: 1, l_pid: 0 };
    // SAFETY: the descriptor is open, and `lock` outlives the call.
    retry(|| unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &lock) }).map(drop)
}

/// A time as the digits `yyyyMMddHHmmssSSS` in the local zone, which is how RocketMQ names index files.
pub fn local_time_digits(unix_ms: i64) -> u64 {
    let seconds = unix_ms.div_euclid(1000);
    let mut time: MaybeUninit<libc::tm> = MaybeUninit::zeroed();
    // SAFETY: both pointers are valid for the call, and all zeros is a valid `tm` should it fail.
    let time = unsafe {
        libc::localtime_r(&seconds, time.as_mut_ptr());
        time.assume_init()
    };
    let parts = [time.tm_mon + 1, time.tm_mday, time.tm_hour, time.tm_min, time.tm_sec];
    let year = time.tm_year.clamp(0, 8000) as u64 + 1900;
    parts.into_iter().fold(year, |digits, part| digits * 100 + part as u64) * 1000
        + unix_ms.rem_euclid(1000) as u64
}
