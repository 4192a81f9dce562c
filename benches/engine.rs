//! Microbenchmarks of encoding, appending, dispatch and reading: `cargo bench`.

use std::fs;

use divan::Bencher;
use divan::counter::ItemsCount;
use tempfile::TempDir;
use uringlog::{Flush, Message, Options, Start, Store, WritePath};

const SIZES: [usize; 2] = [128, 1024];
const COUNT: u32 = 20_000;

fn main() {
    divan::main();
}

/// Retention bounds the disk that a run takes.
fn open(path: WritePath) -> (Store, TempDir) {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let options = Options::default().segment_size(32 << 20).retention_bytes(64 << 20);
    (Store::open(dir.path(), options.flush(Flush::None).write_path(path)).unwrap(), dir)
}

fn message(body: &[u8], at: u32) -> Message<'_> {
    Message::new("bench", body).queue(at % 8).tag("load").key("0123456789abcdef")
}

fn filled(size: usize) -> (Store, TempDir) {
    let ((store, dir), body) = (open(WritePath::Mmap), vec![7; size]);
    for at in 0..COUNT {
        store.append(message(&body, at)).unwrap().wait().unwrap();
    }
    (store, dir)
}

fn append_through(bencher: Bencher<'_, '_>, size: usize, path: WritePath) {
    let ((store, _dir), body) = (open(path), vec![7; size]);
    bencher.counter(ItemsCount::new(1_u32)).bench_local(|| store.append(message(&body, 0)).unwrap());
}

/// Checking, both checksums and the layout, into a staging buffer: no page of the log is touched.
#[divan::bench(args = SIZES, sample_size = 1000)]
fn encode(bencher: Bencher<'_, '_>, size: usize) {
    append_through(bencher, size, WritePath::Staged);
}

#[divan::bench(args = SIZES, sample_size = 1000)]
fn append(bencher: Bencher<'_, '_>, size: usize) {
    append_through(bencher, size, WritePath::Mmap);
}

/// A read-only store without a catalog dispatches the whole log, in memory.
#[divan::bench(args = SIZES, sample_count = 20)]
fn dispatch(bencher: Bencher<'_, '_>, size: usize) {
    let (store, dir) = filled(size);
    store.close().unwrap();
    for copy in ["uringlog.catalog.0", "uringlog.catalog.1"] {
        fs::remove_file(dir.path().join(copy)).unwrap();
    }
    let reopen = || Store::open_read_only(dir.path(), Options::default()).unwrap();
    bencher
        .counter(ItemsCount::new(COUNT))
        .with_inputs(reopen)
        .bench_local_refs(|store| store.queues().unwrap());
}

#[divan::bench(args = SIZES, sample_count = 20)]
fn read_by_queue(bencher: Bencher<'_, '_>, size: usize) {
    let (store, _dir) = filled(size);
    let read = |queue: u32| {
        store
            .reader("bench", queue, Start::Earliest)
            .unwrap()
            .next_batch(usize::MAX, usize::MAX)
            .unwrap()
            .len()
    };
    bencher.counter(ItemsCount::new(COUNT)).bench_local(|| (0..8).map(read).sum::<usize>());
}

#[divan::bench(args = SIZES, sample_count = 20)]
fn scan(bencher: Bencher<'_, '_>, size: usize) {
    let (store, _dir) = filled(size);
    bencher.counter(ItemsCount::new(COUNT)).bench_local(|| store.scan_all().map(Result::unwrap).count());
}
