//! Timing quick appends by a sample, since reading the clock and counting take a third as long as such an append.
//!
//! A burst's first append is timed by itself, and the others together. If they took about as long as the first each, it
//! stands for them. Otherwise one of them has stalled, and is given all the excess. So no stall is missed.

use std::time::Duration;

/// The most appends in a burst.
pub const LEN: u32 = 16;
/// An append that takes longer has stalled. It stands for no other.
pub const QUICK: Duration = Duration::from_micros(4);

/// The times of a burst's appends, each with how many took it. `others` appends after the first took `rest` together.
pub fn times(first: Duration, others: u32, rest: Duration) -> [(Duration, u64); 2] {
    let excess = rest.saturating_sub(first * others);
    let stalls = u64::from(others > 0 && first + excess > QUICK);
    [(first, 1 + u64::from(others) - stalls), (first + excess, stalls)]
}

#[test]
fn a_stall_counts_once_and_in_full() {
    let nanos = Duration::from_nanos;
    let counted = |first, others, rest| -> Vec<(u128, u64)> {
        let times = times(nanos(first), others, nanos(rest));
        times.iter().filter(|time| time.1 > 0).map(|time| (time.0.as_nanos(), time.1)).collect()
    };
    assert_eq!(counted(400, 15, 5500), [(400, 16)]);
    assert_eq!(counted(400, 15, 14 * 400 + 900_000), [(400, 15), (900_000, 1)]);
    assert_eq!(counted(900_000, 0, 0), [(900_000, 1)]);
}
