//! Thinning: giving back the space of the records that nobody needs, in segments that others keep in the log.
//!
//! A `survey` asks `needs` about each record of a closed segment. If enough can go, `copy` writes a sparse file in which the
//! others keep their offsets, and `rewrite` has that renamed over the segment. A [`Record`](crate::Record) that is held keeps the
//! old mapping. The `thinner`'s `routine` does so for the segments in which much has expired, or has been superseded by
//! `compaction`, at a `pace` that spares appends. `erasure` does it for every segment that has anything of a topic.

mod compaction;
mod copy;
#[cfg(feature = "server")]
mod for_broker;
mod needs;
mod pace;
mod survey;
mod thinner;

pub use copy::write_copy;
pub use needs::{Needs, Scope};
pub use survey::Survey;
pub use thinner::{Effort, Thinner};
