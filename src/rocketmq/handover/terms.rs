//! The settings on which a hand-over depends.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Terms<'a> {
    /// The broker's `messageDelayLevel`.
    pub delay_levels: &'a [Duration],
    pub retry_delays: &'a [Duration],
    /// How many queues a topic has that nobody has set up.
    pub queues: u32,
}
