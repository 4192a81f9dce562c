//! Feeds untrusted bytes to every parser. The seeded test and the fuzzer in `tests/fuzz` share it.

use std::hint::black_box;
use std::sync::Arc;

use bytes::Buf;

use crate::format::catalog::Catalog;
use crate::format::entry::Entry;
use crate::format::index::{Header, Link, key_hash};
use crate::format::meta::{BrokerCheckpoint, Envelope, ManifestData, Mark};
use crate::format::properties::Lookup;
use crate::format::snapshot::Snapshot;
use crate::format::{names, record, state};
use crate::state::tables::Tables;
use crate::{Filter, MessageId};

/// Panics if a parser does, or if what it accepted does not encode to the same value.
pub fn exercise(bytes: &[u8]) {
    exercise_record(bytes);
    exercise_other_files(bytes);
    exercise_state(bytes);
    exercise_text(bytes);
    exercise_raw(bytes);
    #[cfg(feature = "replication")]
    crate::replication::exercise(bytes);
    #[cfg(feature = "server")]
    crate::server::exercise(bytes);
}

fn exercise_raw(bytes: &[u8]) {
    let offset = bytes.get(28..).and_then(|mut rest| rest.try_get_u64().ok()).unwrap_or(0) % (1 << 62);
    if let Ok(runs) = crate::log::check_raw(offset, bytes, 4096, 500) {
        assert!(runs.iter().all(|run| run.records.iter().flat_map(|view| view.bytes()).eq(run.bytes)));
    }
}

fn exercise_record(bytes: &[u8]) {
    // A record states its own offset at byte 28. Using that lets the parser get past its check of the offset.
    let offset = bytes.get(28..).and_then(|mut rest| rest.try_get_u64().ok()).unwrap_or(0) % (1 << 62);
    if let Ok(Some(view)) = record::parse(bytes, offset, bytes.len() + 8) {
        assert_eq!(
            record::needed_len(&bytes[..bytes.len().min(record::HEAD_LEN)], offset),
            Ok(view.bytes().len())
        );
        let lookup = Lookup::of(view.properties());
        let parts = view.body().len() + view.topic().len() + view.properties().len();
        assert!(parts + record::FIXED_LEN <= view.bytes().len() && view.end() > offset);
        assert!(lookup.indexed_keys().all(|key| key_hash(view.topic(), key) < 1 << 31));
        black_box((view.check().is_ok(), view.born_host(), view.store_host(), view.transaction()));
        black_box((view.redeliveries(), view.continues_batch(), Entry::of(view, lookup.tag)));
    }
}

fn exercise_other_files(bytes: &[u8]) {
    assert!(
        bytes.starts_with(Entry::decode_all(bytes).map(Entry::encode).collect::<Vec<_>>().as_flattened())
    );
    assert!(bytes.starts_with(Link::decode_all(bytes).map(Link::encode).collect::<Vec<_>>().as_flattened()));
    assert!(Header::decode(&mut &bytes[..]).is_none_or(|header| header.next > 0));
    assert!(Envelope::decode(bytes).is_none_or(|envelope| bytes.starts_with(&envelope.encode())));
    assert!(Mark::decode(&mut &bytes[..]).is_none_or(|mark| bytes.starts_with(&mark.encode())));
    assert!(BrokerCheckpoint::decode(&mut &bytes[..]).is_none_or(|times| bytes.starts_with(&times.encode())));
    assert!(
        ManifestData::decode(bytes).is_none_or(|state| ManifestData::decode(&state.encode()) == Some(state))
    );
    assert!(Catalog::decode(bytes).is_none_or(|catalog| Catalog::decode(&catalog.encode()) == Some(catalog)));
}

fn exercise_state(bytes: &[u8]) {
    if let Some(changes) = state::decode(bytes) {
        assert_eq!(state::decode(&state::encode(&changes)), Some(changes));
    }
    if let Some(snapshot) = Snapshot::decode(bytes) {
        let tables = Tables::new(Arc::default(), snapshot);
        assert!(Snapshot::decode(&tables.snapshot()).is_some());
    }
}

fn exercise_text(bytes: &[u8]) {
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(56)]);
    assert!(text.parse().ok().is_none_or(|id: MessageId| id.to_string().eq_ignore_ascii_case(&text)));
    assert!(names::parse_offset_name(&text).is_none_or(|offset| names::offset_name(offset) == text));
    black_box(text.parse::<Filter>().is_ok());
}
