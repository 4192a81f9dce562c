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
