//! How far one copy of a log has got with expiry, compaction and erasure. It is a part of the catalog.

use std::collections::BTreeMap;

use super::state::{get_name, get_offset, put_bytes};
use super::varint;

/// All numbers are log offsets, unless they are said to be bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Thinning {
    /// Every topic has expired before this, whatever its settings.
    pub forced_before: u64,
    /// The store's own age has passed the segments before this.
    pub aged_before: u64,
    /// State records may be missing before this.
    pub state_before: u64,
    /// The erasures that were ordered before this have been carried out.
    pub erased_before: u64,
    pub topics: BTreeMap<String, Progress>,
    /// By the segment's start. One that is not listed has the default.
    pub segments: BTreeMap<u64, Usage>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The topic's messages before this have expired.
    pub expired_before: u64,
    /// Its messages before this have had the earlier ones of their keys removed.
    pub compacted_before: u64,
}

/// What is known of one segment's bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Where the log ended when the segment was last surveyed, or 0 if it never was.
    pub surveyed_at: u64,
    /// The bytes of the messages that it kept then.
    pub live: u64,
    /// The bytes of all else that it kept. Nothing tells when those are no longer needed.
    pub held: u64,
    /// The bytes of the messages that have expired or been superseded since.
    pub dead: u64,
}

impl Thinning {
    pub fn expired_before(&self, topic: &str) -> u64 {
        self.topics.get(topic).map_or(0, |progress| progress.expired_before)
    }

    pub fn usage(&self, segment: u64) -> Usage {
        self.segments.get(&segment).copied().unwrap_or_default()
    }

    /// No segment that starts at or after this offset has been thinned.
    #[cfg(feature = "replication")]
    pub fn reach(&self) -> u64 {
        let of_store = [self.forced_before, self.aged_before, self.state_before, self.erased_before];
        let of_topics = self.topics.values().flat_map(|it| [it.expired_before, it.compacted_before]);
        let surveyed = self.segments.last_key_value().map(|(start, _)| start + 1);
        of_store.into_iter().chain(of_topics).chain(surveyed).max().unwrap_or(0)
    }

    /// Leaves out all that concerns only the log outside `start..=end`.
    pub fn clamp(&mut self, start: u64, end: u64) {
        let Self { forced_before, aged_before, state_before, erased_before, topics, segments } = self;
        let of_topics = topics.values_mut().flat_map(|it| [&mut it.expired_before, &mut it.compacted_before]);
        for offset in [forced_before, aged_before, state_before, erased_before].into_iter().chain(of_topics) {
            *offset = end.min(*offset);
        }
        topics.retain(|_, progress| progress.expired_before.max(progress.compacted_before) > start);
        segments.retain(|segment, _| (start..end).contains(segment));
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        let put_all =
            |out: &mut Vec<u8>, numbers: &[u64]| numbers.iter().for_each(|&it| varint::put(out, it));
        put_all(out, &[self.forced_before, self.aged_before, self.state_before, self.erased_before]);
        varint::put(out, self.topics.len() as u64);
        for (name, progress) in &self.topics {
            put_bytes(out, name.as_bytes());
            put_all(out, &[progress.expired_before, progress.compacted_before]);
        }
        varint::put(out, self.segments.len() as u64);
        for (&start, usage) in &self.segments {
            put_all(out, &[start, usage.surveyed_at, usage.live, usage.held, usage.dead]);
        }
    }

    pub fn decode(reader: &mut &[u8]) -> Option<Self> {
        let mut thinning = Self {
            forced_before: get_offset(reader)?,
            aged_before: get_offset(reader)?,
            state_before: get_offset(reader)?,
            erased_before: get_offset(reader)?,
            ..Self::default()
        };
        for _ in 0..varint::get(reader)? {
            let name = get_name(reader)?.to_owned();
            let progress =
                Progress { expired_before: get_offset(reader)?, compacted_before: get_offset(reader)? };
            thinning.topics.insert(name, progress);
        }
        for _ in 0..varint::get(reader)? {
            let [start, surveyed_at, live, held, dead] = [(); 5].map(|()| get_offset(reader));
            let usage = Usage { surveyed_at: surveyed_at?, live: live?, held: held?, dead: dead? };
            thinning.segments.insert(start?, usage);
        }
        Some(thinning)
    }
}
