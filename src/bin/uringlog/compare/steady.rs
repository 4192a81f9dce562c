//! Sizing a scratch store so that a short run measures the steady state, in which retention frees segments.

use uringlog::{Flush, Options};

use crate::load::{Messages, Workload};

const MIN_SEGMENT: u64 = 1 << 20;
const MAX_SEGMENT: u64 = 32 << 20;
/// A segment lasts for about this many syncs,
const SYNCS_PER_SEGMENT: u64 = 128;
/// and a rate fills about this many in a second.
const SEGMENTS_PER_SECOND: u64 = 16;
const RETAINED_SEGMENTS: u64 = 2;
/// The first segment that retention frees is written again after this many more.
const SEGMENTS_UNTIL_REUSE: u64 = 2;

/// Whether the scratch stores get a retention of their own. It could overtake a consumer.
pub fn adds_retention(workload: &Workload) -> bool {
    workload.consumers == 0
}

/// A size of which the load fills a few segments in a fraction of a second.
pub fn segment_size(flush: Flush, workload: &Workload, messages: &Messages) -> u64 {
    let per_sync = match flush {
        Flush::GroupCommit => workload.window(),
        Flush::PerAppend => workload.batch.into(),
        _ => u64::MAX,
    };
    let at_rate = workload.rate.map_or(u64::MAX, |rate| rate / SEGMENTS_PER_SECOND);
    let bytes = per_sync.saturating_mul(SYNCS_PER_SEGMENT).min(at_rate).saturating_mul(messages.mean_record);
    let bytes = if adds_retention(workload) { bytes.clamp(MIN_SEGMENT, MAX_SEGMENT) } else { MAX_SEGMENT };
    1 << bytes.max(8 * messages.longest_append).ilog2()
}

/// The options with a retention, unless they have one, and the bytes of log after which segments are being reused.
pub fn with_retention(options: Options, workload: &Workload) -> (Options, Option<u64>) {
    if options.has_retention() || !adds_retention(workload) {
        return (options, None);
    }
    let size = options.segment_size;
    let settled_at = size.saturating_mul(RETAINED_SEGMENTS + SEGMENTS_UNTIL_REUSE);
    (options.retention_bytes(size.saturating_mul(RETAINED_SEGMENTS)), Some(settled_at))
}
