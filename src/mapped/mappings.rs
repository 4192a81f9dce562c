//! What all the mappings of one log share. A reader can keep one after retention has deleted its segment.
//!
//! The numbers guard no other data, so `Relaxed` is enough.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use memmap2::MmapRaw;

#[derive(Clone, Debug, Default)]
pub struct Mappings(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    count: AtomicU64,
    max_body: AtomicU64,
    emptied: OnceLock<Arc<MmapRaw>>,
}

/// One mapping's part in the count, until it is dropped.
#[derive(Debug)]
pub struct Counted(Arc<Shared>);

impl Mappings {
    pub fn count(&self) -> u64 {
        self.0.count.load(Ordering::Relaxed)
    }

    pub fn add(&self) -> Counted {
        self.0.count.fetch_add(1, Ordering::Relaxed);
        Counted(Arc::clone(&self.0))
    }

    /// Sets the most bytes that a record's body is unpacked to.
    pub fn set_max_body(&self, len: u64) {
        self.0.max_body.store(len, Ordering::Relaxed);
    }

    /// Segments that hold nothing but a blank are all alike, so one mapping serves them. A process can have only so many.
    pub fn of_emptied(&self, own: MmapRaw) -> Arc<MmapRaw> {
        if self.0.emptied.get().is_some_and(|shared| shared.len() != own.len()) {
            return Arc::new(own);
        }
        Arc::clone(self.0.emptied.get_or_init(|| Arc::new(own)))
    }
}

impl Counted {
    pub fn max_body(&self) -> u64 {
        self.0.max_body.load(Ordering::Relaxed)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.count.fetch_sub(1, Ordering::Relaxed);
    }
}
