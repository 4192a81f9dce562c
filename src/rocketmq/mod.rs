//! What is known of a RocketMQ broker: its frames, its topics and properties, and the files that it leaves.
//!
//! `remoting` has the frames and codes. `topics` has the settings of topics and groups. `batch` holds messages as a broker
//! passes them on, and `delays`, `origin` and `transactions` say what their properties ask for. `handover` takes a store
//! over from a broker, and hands it back.

mod batch;
pub mod delays;
pub mod handover;
#[doc(hidden)]
pub mod remoting;
pub mod topics;
pub mod transactions;

pub use batch::{OwnedBatch, OwnedMessage};
