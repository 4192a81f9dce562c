//! A durable message store for Linux. It has RocketMQ's storage model and files, appends through `mmap`,
//! and commits groups of appends through io_uring.
//!
//! ```
//! use uringlog::{Message, Options, Store};
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let dir = tempfile::tempdir()?;
//! # let options = Options::default().segment_size(1 << 20);
//! let store = Store::open(dir.path(), options)?;
//!
//! let ticket = store.append(Message::new("orders", b"two coffees").queue(3).tag("paid").key("order-17"))?;
//! let receipt = ticket.wait()?; // durable from here on; `ticket.await?` works on any executor
//!
//! assert_eq!(store.read(receipt.offset)?.body(), b"two coffees");
//! store.close()?;
//! # Ok(())
//! # }
//! ```

#![warn(clippy::missing_errors_doc, clippy::missing_panics_doc, clippy::print_stdout, clippy::print_stderr)]
#![cfg_attr(test, allow(clippy::print_stdout, clippy::print_stderr))]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("uringlog needs 64-bit Linux");

mod admin;
#[cfg(any(feature = "replication", feature = "server"))]
mod certificates;
mod clock;
mod error;
mod format;
#[cfg(any(test, fuzzing))]
mod fuzzing;
mod io;
mod log;
mod mapped;
mod message;
mod offset;
mod options;
mod position;
#[cfg(feature = "replication")]
pub mod replication;
#[cfg(feature = "server")]
mod rocketmq;
#[cfg(feature = "server")]
pub mod server;
mod state;
mod store;
mod strategy;
mod sync;
#[cfg(test)]
mod tests;
mod topic;

pub use admin::{Repair, Verification};
pub use error::{Error, ErrorKind, Result};
pub use format::id::MessageId;
#[cfg(fuzzing)]
pub use fuzzing::exercise;
pub use state::GroupPosition;
// Public only for this package's binary. It is not part of the API, and may change in any release.
#[doc(hidden)]
pub use io::unread_output;
pub use log::{Histogram, Raw, Receipt, Record, Recovery, Ticket};
pub use message::{Message, Transaction};
pub use offset::{LogOffset, QueueOffset};
pub use options::Options;
pub use position::Position;
// Public only for this package's binary and tests. It is not part of the API, and may change in any release.
#[cfg(feature = "server")]
#[doc(hidden)]
pub use rocketmq::remoting;
pub use store::jobs::{DeadLetter, Job, WorkOptions, WorkQueue, WorkStats};
pub use store::read::{BlockingIter, Filter, Reader, Scan, Start, Subscription};
pub use store::{QueueInfo, Replica, Stats, Store, Trimmed};
pub use strategy::{Compression, Flush, IoBackend, Warm, WritePath};
pub use topic::TopicSettings;
