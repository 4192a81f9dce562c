//! Counting the segments that are mapped. A reader can keep one mapped after retention has deleted it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Clone, Debug, Default)]
pub struct MappingCount(Arc<AtomicU64>);

/// One mapping's part in the count, until it is dropped.
#[derive(Debug)]
pub struct Counted(Arc<AtomicU64>);

impl MappingCount {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub fn add(&self) -> Counted {
        self.0.fetch_add(1, Ordering::Relaxed);
        Counted(Arc::clone(&self.0))
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
