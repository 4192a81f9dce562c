//! The one narrow interface to the kernel.
//!
//! [`Disk`] is the store's directory, and [`File`] does reads and plain writes. [`Io`] does what the ring and the
//! syscall backends do differently: it allocates, warms, writes and syncs. Tests step in through [`Faults`].

mod backend;
mod disk;
mod fault;
mod file;
mod held_dirs;
mod lock;
mod owner;
mod ring;
mod sys;
mod watcher;

pub use backend::{Io, Populate};
pub use disk::Disk;
pub use fault::{Faults, Op, Seam};
pub use file::{Access, File, ZEROS};
pub use held_dirs::Identity;
pub use lock::{Claim, Lock};
pub use owner::Owner;
pub use rustix::param::page_size;
pub use sys::local_time;
pub use watcher::FileWatcher;
