//! The JSON shapes in which messages and receipts are printed.

mod dump;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::num::NonZeroI32;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use serde::Serialize;
use uringlog::{ErrorKind, Record, Transaction};

use crate::fingerprint::Fingerprint;
pub use dump::write_dump;

#[derive(Default, Serialize)]
struct Stored<'a> {
    offset: u64,
    size: usize,
    id: String,
    topic: &'a str,
    queue: u32,
    /// Null for a timed message that waits.
    queue_offset: Option<u64>,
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
    /// Only in a dump, on a record in one of a broker's own queues that asks for nothing any more.
    #[serde(skip_serializing_if = "Option::is_none")]
    finished: Option<bool>,
    /// Only in a dump, on such a record whose message has been taken over and still waits.
    #[serde(skip_serializing_if = "Option::is_none")]
    forward_at_ms: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    redeliveries: Option<NonZeroI32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deliver_at_ms: Option<i64>,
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

/// How a body that is packed is printed.
#[derive(Clone, Copy, Debug, Default, Args)]
pub struct BodyArgs {
    /// Print a body that is packed as it is stored, with the sys_flag that says how
    #[arg(long)]
    packed: bool,
}

pub fn write_record(out: &mut impl Write, record: &Record, bodies: BodyArgs) -> Result<()> {
    /// The bits of `sys_flag` that say whether a body is packed, and how.
    const PACKING: u32 = 0x701;
    let line = stored(record);
    let plain = match (!bodies.packed).then(|| record.try_body()).transpose() {
        // A producer can set that bit of `sys_flag` on any body.
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            tracing::warn!("{error}, so it is printed as with --packed");
            None
        }
        plain => plain.context("a body can only be printed with --packed")?,
    };
    let Some(Cow::Owned(plain)) = plain else { return Ok(write_line(out, &line)?) };
    let Stored { body, body_base64, .. } = with_body(&plain);
    Ok(write_line(out, &Stored { body, body_base64, sys_flag: line.sys_flag & !PACKING, ..line })?)
}

fn stored(record: &Record) -> Stored<'_> {
    Stored {
        offset: record.offset().0,
        size: record.as_bytes().len(),
        id: record.id().to_string(),
        topic: record.topic(),
        queue: record.queue(),
        queue_offset: Some(record.queue_offset().0),
        tag: record.tag(),
        keys: record.keys().collect(),
        properties: record.properties().collect(),
        flag: record.flag(),
        sys_flag: record.stored_sys_flag(),
        prepared_offset: match record.transaction() {
            Transaction::Committed(prepared) | Transaction::RolledBack(prepared)
                if prepared != Transaction::ELSEWHERE =>
            {
                Some(prepared.0)
            }
            _ => None,
        },
        redeliveries: NonZeroI32::new(record.redeliveries()),
        born_ms: record.born_ms(),
        store_ms: record.store_ms(),
        ..with_body(record.stored_body())
    }
}

fn with_body(bytes: &[u8]) -> Stored<'_> {
    let body = str::from_utf8(bytes).ok();
    Stored { body, body_base64: body.is_none().then(|| BASE64_STANDARD.encode(bytes)), ..Stored::default() }
}

pub fn write_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    out.write_all(b"\n")
}
