//! The JSON shapes in which messages and receipts are printed.

use std::collections::BTreeMap;
use std::io::{self, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use uringlog::{LogOffset, Record, Store, Transaction};

use crate::fingerprint::Fingerprint;

#[derive(Serialize)]
struct Stored<'a> {
    offset: u64,
    size: usize,
    id: String,
    topic: &'a str,
    queue: u32,
    queue_offset: u64,
    tag: Option<&'a str>,
    keys: Vec<&'a str>,
    properties: BTreeMap<&'a str, &'a str>,
    flag: i32,
    sys_flag: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    prepared_offset: Option<u64>,
    /// Only on a decision in a dump. It is null if the log does not hold the prepared record.
    #[serde(skip_serializing_if = "Option::is_none")]
    prepared: Option<Option<Fingerprint>>,
    born_ms: i64,
    store_ms: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

#[derive(Serialize)]
pub struct Receipt<'a> {
    pub offset: u64,
    pub id: String,
    pub topic: &'a str,
    pub queue: u32,
    /// Null for a message that waits for its time or for a decision.
    pub queue_offset: Option<u64>,
}

pub fn write_record(out: &mut impl Write, record: &Record) -> io::Result<()> {
    write_line(out, &stored(record))
}

/// As [`write_record`], but a commit or rollback also gets the fingerprint of its prepared message, by which
/// `put` finds that message in another store.
pub fn write_dumped(out: &mut impl Write, record: &Record, store: &Store) -> io::Result<()> {
    let mut stored = stored(record);
    if let Some(offset) = stored.prepared_offset {
        let prepared = store.read(LogOffset(offset)).ok();
        let prepared = prepared.filter(|record| record.transaction() == Transaction::Prepared);
        stored.prepared = Some(prepared.as_ref().map(Fingerprint::of));
    }
    write_line(out, &stored)
}

fn stored(record: &Record) -> Stored<'_> {
    let body = str::from_utf8(record.body()).ok();
    Stored {
        offset: record.offset().0,
        size: record.as_bytes().len(),
        id: record.id().to_string(),
        topic: record.topic(),
        queue: record.queue(),
        queue_offset: record.queue_offset().0,
        tag: record.tag(),
        keys: record.keys().collect(),
        properties: record.properties().collect(),
        flag: record.flag(),
        sys_flag: record.sys_flag(),
        prepared_offset: match record.transaction() {
            Transaction::Committed(prepared) | Transaction::RolledBack(prepared)
                if prepared != Transaction::ELSEWHERE =>
            {
                Some(prepared.0)
            }
            _ => None,
        },
        prepared: None,
        born_ms: record.born_ms(),
        store_ms: record.store_ms(),
        body,
        body_base64: body.is_none().then(|| BASE64_STANDARD.encode(record.body())),
    }
}

pub fn write_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    out.write_all(b"\n")
}
