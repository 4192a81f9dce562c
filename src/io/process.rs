//! Telling the process that opened a store from a child that has inherited it through `fork`.
//!
//! The child shares the mappings, rings and locks, but has none of the threads, and its own copy of every offset.

use super::sys;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug)]
pub struct Process {
    forks: u64,
}

impl Process {
    pub fn current() -> Self {
        sys::start_counting_forks();
        Self { forks: sys::forks() }
    }

    /// It costs one load, and no syscall.
    #[inline]
    pub fn is_current(self) -> bool {
        self.forks == sys::forks()
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_current() {
            return Ok(());
        }
        let text = "the store was opened before a fork, and only the process that opened it can use it";
        Err(Error::new(ErrorKind::Failed, text))
    }
}
