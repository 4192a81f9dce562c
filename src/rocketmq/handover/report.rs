//! What a hand-over has done.

/// What went from a broker to uringlog, or back.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Moved {
    /// Consumer groups' positions, one for each group and queue.
    pub positions: u64,
    /// Topics, with their queue counts, permissions and attributes.
    pub topics: u64,
    /// Groups' settings.
    pub groups: u64,
    /// Messages that wait for a delay level.
    pub delayed: u64,
    /// Messages that wait for a timer.
    pub timers: u64,
    /// Failed messages that wait for their next delivery.
    pub retries: u64,
    /// Undecided transactions.
    pub transactions: u64,
    /// Messages that pop consumers hold, and have not acknowledged.
    pub popped: u64,
    /// Messages that have been appended again for a broker, since their topics had gaps. They have new offsets.
    pub appended_again: u64,
    /// What is in flight and could not go along, each counted and named in a phrase.
    pub left_behind: Vec<String>,
}
