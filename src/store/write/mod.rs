//! The one way to the log. Every append is a [`Batch`], which the [`Appender`] checks and gives to the sequencer.
//!
//! A batch is checked against the state, and against what the appends that are not acknowledged yet will do to it.
//! That is the `overlay`, which only the appender sees.

mod appender;
mod batch;
mod checks;
mod overlay;
mod packed;
mod pending;
mod records;
mod undecided;
mod watchers;

pub use appender::Appender;
pub use batch::Batch;
#[cfg(feature = "server")]
pub use packed::Packed;
pub use watchers::Watcher;
