//! Tests of whole stores that need the fault seam. Those that need only the public API are in `tests/`.

mod flushing;
mod support;
mod torn_tail;
