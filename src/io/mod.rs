//! The one narrow interface to the kernel. Every change to a file passes through [`Faults`].
//!
//! [`Disk`] and [`File`] do names, reads and plain writes. [`Io`] does what the backends do differently:
//! allocate, warm, write and sync.

mod backend;
mod disk;
mod fault;
mod file;
mod held;
mod lock;
mod owner;
mod ring;
mod sys;
mod watcher;

pub use backend::{Io, Populate};
pub use disk::{Disk, Reserve};
pub use fault::{Faults, Op};
pub use file::{Access, File, ZEROS};
pub use held::Identity;
pub use lock::{Claim, Lock};
pub use owner::Owner;
pub use rustix::param::page_size;
pub use sys::local_time_digits;
pub use watcher::FileWatcher;
