//! The one narrow interface to the kernel.
//!
//! [`Disk`] is the store's directory, and [`File`] does reads and plain writes. [`Io`] takes a [`Request`] to allocate,
//! warm, write or sync, and later gives its [`Completion`]. Tests step in through [`Faults`].

mod backend;
mod calls;
mod disk;
mod fault;
mod file;
mod held_dirs;
mod lock;
mod owner;
mod process;
mod request;
mod ring;
mod sys;
mod watcher;

pub use backend::{Completion, Io};
pub use disk::Disk;
pub use fault::{Faults, Op, Seam};
pub use file::{Access, File, MAX_FOLIO, Overwrites, ZEROS};
pub use held_dirs::Identity;
pub use lock::{Claim, Lock, WriteLock};
pub use owner::Owner;
pub use process::Process;
pub use request::{Data, Populate, Request, Span};
pub use rustix::param::page_size;
pub use sys::unread_output;
pub use watcher::FileWatcher;
