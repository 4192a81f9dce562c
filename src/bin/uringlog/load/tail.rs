//! Naming the likely cause of a long tail: the host, the device, or the store's own stalls.

use super::Interval;
use crate::spread::Spread;
use crate::units::{show_count, show_micros};

/// A tail is long if the p99 is this many times the median,
const LONG: f64 = 3.0;
/// and more than this many microseconds.
const LEAST_MICROS: f64 = 500.0;
/// To move a p99, the host must take at least this share of the time.
const HOST_SHARE: f64 = 0.02;

/// A sentence without its full stop, for latencies in microseconds. `None` if the tail is not long.
pub fn explain(p50: f64, p99: f64, intervals: &[Interval], waits_for_syncs: bool) -> Option<String> {
    let factor = p99 / p50.max(0.001);
    (p99 >= LEAST_MICROS && factor >= LONG).then(|| {
        format!(
            "the p99 is {factor:.0} times the median, and the likely cause is {}",
            cause(intervals, waits_for_syncs)
        )
    })
}

/// It goes by the worse half of the intervals. The host comes first, since it makes syncs look slow too.
fn cause(intervals: &[Interval], waits_for_syncs: bool) -> String {
    let typical_p99 = Spread::of(intervals.iter().filter_map(|interval| interval.ack_p99_us)).median;
    let worse =
        || intervals.iter().filter(|interval| interval.ack_p99_us.is_none_or(|p99| p99 >= typical_p99));
    let millis: f64 = worse().map(|interval| interval.seconds * 1e3).sum();
    let throttled = worse().map(|interval| interval.throttled_ms).sum::<f64>() / millis;
    let stolen = worse().map(|interval| interval.steal_ms).sum::<f64>() / millis;
    let ack_p99 = Spread::of(worse().filter_map(|interval| interval.ack_p99_us)).median;
    let sync_p99 = Spread::of(worse().filter_map(|interval| interval.sync_p99_us)).median;
    let stalls: u64 = worse().filter_map(|interval| interval.stalls).sum();
    if throttled >= HOST_SHARE {
        format!("the host: the cgroup's limit held the process back for {:.0} ms a second", throttled * 1e3)
    } else if stolen >= HOST_SHARE {
        format!("the host: the hypervisor kept the cores waiting for {:.0} ms a second", stolen * 1e3)
    } else if waits_for_syncs && sync_p99 >= ack_p99 / 2.0 {
        format!("the device: its syncs had a p99 of about {}", show_micros(sync_p99))
    } else if stalls > 0 {
        format!(
            "the store: {} appends had to wait for room, a segment or a checkpoint",
            show_count(stalls as f64)
        )
    } else {
        "waiting for a core or for a page, since nothing stalled and no sync was that slow".to_owned()
    }
}

#[test]
fn the_cause_is_what_the_worse_intervals_show() {
    let calm = Interval {
        seconds: 1.0,
        msgs_per_sec: 1e5,
        ack_p99_us: Some(1000.0),
        sync_p99_us: Some(300.0),
        sync_mean_us: Some(200.0),
        stalls: Some(0),
        steal_ms: 0.0,
        throttled_ms: 0.0,
    };
    let bad = Interval { ack_p99_us: Some(20_000.0), ..calm };
    let slow_syncs = Interval { sync_p99_us: Some(15_000.0), ..bad };
    let cases = [
        (
            Interval { throttled_ms: 300.0, ..slow_syncs },
            true,
            "the host: the cgroup's limit held the process back for 300 ms",
        ),
        (Interval { steal_ms: 80.0, ..slow_syncs }, true, "the host: the hypervisor"),
        (slow_syncs, true, "the device: its syncs had a p99 of about 15.0 ms"),
        (Interval { stalls: Some(4), ..slow_syncs }, false, "the store: 4 appends"),
        (Interval { stalls: Some(4), ..bad }, true, "the store"),
        (bad, true, "waiting for a core"),
    ];
    for (interval, waits_for_syncs, expected) in cases {
        let found = cause(&[Interval { steal_ms: 500.0, ..calm }, interval], waits_for_syncs);
        assert!(found.starts_with(expected), "{found}");
    }
}
