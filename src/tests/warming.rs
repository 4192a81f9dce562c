//! The warmer beside the flusher, and on an old kernel.

use std::sync::{Arc, Mutex};
use std::{io, thread};

use tempfile::tempdir;

use super::support::*;
use crate::io::Op;
use crate::{Store, Warm};

#[test]
fn a_kernel_that_cannot_populate_still_gets_zeros_ahead_of_the_tail() {
    let dir = tempdir().unwrap();
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let options = hooked(small().segment_size(64 << 20).warm(Warm::Auto), move |op| match op {
        Op::Warm(_) => {
            log.lock().unwrap().push("populate");
            Err(io::Error::from_raw_os_error(libc::EINVAL))
        }
        Op::Write(..) if thread::current().name() == Some("ul-allocate") => {
            log.lock().unwrap().push("fill");
            Ok(())
        }
        _ => Ok(()),
    });
    let store = Store::open(dir.path(), options).unwrap();
    let body = vec![1; 512 << 10];
    eventually("it fills after a populate has failed", || {
        put(&store, &body);
        seen.lock().unwrap().iter().skip_while(|step| **step == "fill").count() > 2
    });
    assert_eq!(seen.lock().unwrap().iter().filter(|step| **step == "populate").count(), 1);
}

#[test]
fn a_segment_that_is_recycled_soon_keeps_the_folios_that_suit_and_needs_no_zeros() {
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

    const LARGE: u64 = 256 << 10;
    let dir = tempfile::tempdir().unwrap();
    let filled = std::sync::Arc::new([(); 8].map(|()| AtomicU64::new(0)));
    let counts = filled.clone();
    let options = hooked(small().segment_size(LARGE), move |op| {
        if let Op::Write(path, range) = op
            && let Some(start) =
                crate::format::names::parse_offset_name(path.file_name().unwrap().to_str().unwrap())
        {
            counts[(start / LARGE) as usize].fetch_add(range.end - range.start, SeqCst);
        }
        Ok(())
    });
    let store = Store::open(dir.path(), options).unwrap();
    let is_filled = |segment: u64| filled[segment as usize].load(SeqCst) == LARGE;
    let fill_until = |segment: u64| while put(&store, [1; 8000]).offset.0 < segment * LARGE {};
    for segment in 0..4 {
        fill_until(segment);
        eventually("the next segment is warm", || is_filled(segment + 1));
    }
    store.trim_before(crate::LogOffset(2 * LARGE)).unwrap();
    fill_until(4);
    eventually("a segment is reused", || dir.path().join(format!("commitlog/{:020}", 5 * LARGE)).exists());
    fill_until(6);
    assert_eq!(filled[5].load(SeqCst), 0);
}
