//! The topics and the groups' settings while the server runs. `table` has them in memory, and `saver` makes them durable.

mod names;
mod saver;
mod table;

pub use names::check_deletable;
pub use saver::TopicSaver;
pub use table::{Edit, Topics, Version};
