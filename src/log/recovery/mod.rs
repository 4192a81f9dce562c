//! Finding the log's end, and making it safe to append to.

pub mod holes;
pub mod scan;
pub mod tail;
