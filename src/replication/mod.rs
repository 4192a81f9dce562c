//! A store that survives the loss of a machine. It needs the feature `replication`.
//!
//! Each [`Node`] of a cluster has a copy of the log. One of them leads, and takes the appends. A ticket is acknowledged
//! once its record is durable on a majority, and readers on every node see only such records.
//!
//! ```no_run
//! use uringlog::replication::{Config, Node, Tls};
//! use uringlog::{ErrorKind, Message, Options};
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let peers = [(1, "10.0.0.1:10920"), (2, "10.0.0.2:10920"), (3, "10.0.0.3:10920")];
//! let tls = Tls::new("node1.pem", "node1.key", "cluster-ca.pem");
//! let node = Node::start("data", Options::default(), Config::new(1, peers).tls(tls))?;
//!
//! match node.store().append(Message::new("orders", b"two coffees")) {
//!     Ok(ticket) => println!("a majority has it at {}", ticket.wait()?.offset),
//!     Err(error) if error.kind() == ErrorKind::NotLeader => println!("ask node {:?}", error.leader()),
//!     Err(error) => return Err(error.into()),
//! }
//! node.close()?;
//! # Ok(())
//! # }
//! ```
//!
//! `docs/replication.md` has the promise, the set-up, and what to do after a failure.

// Consensus is openraft's. `storage` gives it the commit log as its log, and `link` connects the nodes. `cluster` is what
// the tasks of one node share, and `node` starts them. `storage/doubt`, `agreement`, `mending` and `clock` are what
// Raft itself leaves out: disks that lose data, copies that have run apart, and wrong clocks.
mod agreement;
mod barrier;
mod clock;
mod cluster;
mod condition;
mod config;
mod duties;
mod events;
mod joining;
pub(crate) mod link;
mod listener;
mod members;
mod mending;
mod network;
mod node;
mod operator;
mod reports;
mod snapshot;
mod status;
pub(crate) mod storage;
pub(crate) mod types;

#[cfg(feature = "server")]
pub(crate) use cluster::{Lead, Local};
pub use config::{Config, Tls};
pub use node::Node;
pub use operator::Operator;
pub use status::{Leadership, Member, Role, Status};

/// Feeds untrusted bytes to the parsers of frames and of files.
#[cfg(any(test, fuzzing))]
pub(crate) fn exercise(bytes: &[u8]) {
    link::wire::exercise(bytes);
    storage::exercise(bytes);
}
