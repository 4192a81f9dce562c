//! The append path takes nothing from the heap, rolls included.
#![allow(unsafe_code)]

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use uringlog::{Flush, Message, Store, WritePath};

struct Counting;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract is the system allocator's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from the system allocator, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn appends_do_not_allocate() {
    for (flush, &path) in [Flush::GroupCommit, Flush::None]
        .into_iter()
        .flat_map(|flush| WritePath::ALL.iter().map(move |path| (flush, path)))
    {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path(), common::small().flush(flush).write_path(path)).unwrap();
        let message = || Message::new("t", &[7; 1000]).tag("paid").key("a").key("b").property("region", "eu");
        common::put(&store, message());
        let mut accepted = 0;
        while accepted < 500 {
            let before = ALLOCATIONS.get();
            let ticket = if accepted % 2 == 0 {
                store.try_append(message())
            } else {
                store.try_append_batch(&[message(), message()])
            };
            if ticket.is_ok() {
                drop(ticket);
                assert_eq!(ALLOCATIONS.get(), before, "{flush}, {path}, append {accepted}");
                accepted += 1;
            }
        }
        assert!(store.stats().written.0 > 10 * common::SEGMENT);
    }
}
