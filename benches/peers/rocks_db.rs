//! RocksDB with synced writes, under keys that count up. A memtable is the size of a segment, and its WAL file is
//! recycled once it is flushed. FIFO compaction rewrites nothing, and deletes the oldest tables.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use rocksdb::{
    DB, DBCompactionStyle, DBCompressionType, FifoCompactOptions, MemtableFactory, Options, WriteBatch,
    WriteOptions,
};

use crate::group_commit::{GroupCommit, Writer};
use crate::{Failure, Load, Peer, repeat};

/// The most that a key, a type and two lengths add to a body in a batch, with room for the batch's header.
const BATCH_OVERHEAD: usize = 32;

struct Log {
    in_flight: u64,
    db: DB,
    synced: WriteOptions,
    next_key: AtomicU64,
}

/// With a `batch_wait`, the producers share our group commit. Without one, they use RocksDB's own.
/// With `io=direct`, memtables are flushed past the page cache.
pub fn open(load: &Load) -> Result<Box<dyn Peer>, Failure> {
    let mut fifo = FifoCompactOptions::default();
    fifo.set_max_table_files_size(if load.retain > 0 { load.retain } else { u64::MAX });
    let mut options = Options::default();
    options.create_if_missing(true);
    options.set_compression_type(DBCompressionType::None);
    options.set_compaction_style(DBCompactionStyle::Fifo);
    options.set_fifo_compaction_options(&fifo);
    options.set_write_buffer_size(load.segment as usize);
    options.set_max_write_buffer_number(4);
    options.set_recycle_log_file_num(4);
    options.set_use_direct_io_for_flush_and_compaction(load.io == "direct");
    if load.vector {
        options.set_memtable_factory(MemtableFactory::Vector);
        options.set_allow_concurrent_memtable_write(false);
    }
    let mut synced = WriteOptions::default();
    synced.set_sync(true);
    synced.set_memtable_insert_hint_per_batch(true);
    let db = DB::open(&options, &load.dir)?;
    let log = Log { in_flight: load.in_flight, db, synced, next_key: AtomicU64::new(0) };
    Ok(if load.batch_wait.is_zero() { Box::new(log) } else { Box::new(GroupCommit::new(load, log)) })
}

impl Log {
    fn write(&self, body: &[u8], count: u64) -> Result<(), Failure> {
        let first = self.next_key.fetch_add(count, Ordering::Relaxed);
        let mut batch = WriteBatch::with_capacity_bytes(count as usize * (body.len() + BATCH_OVERHEAD));
        for key in first..first + count {
            batch.put(key.to_be_bytes(), body);
        }
        Ok(self.db.write_opt(batch, &self.synced)?)
    }
}

impl Writer for Log {
    fn commit(&mut self, body: &[u8], count: u64) -> Result<(), Failure> {
        self.write(body, count)
    }
}

impl Peer for Log {
    fn produce(&self, _: usize, body: &[u8], end: Instant) -> Result<u64, Failure> {
        repeat(true, end, || self.write(body, self.in_flight).map(|()| self.in_flight))
    }

    /// Its own compaction thread does this.
    fn trim(&self) -> Result<(), Failure> {
        Ok(())
    }
}
