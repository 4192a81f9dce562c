//! The JSON shapes of a message and a receipt.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use uringlog::{Record, Transaction};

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
    born_ms: i64,
    store_ms: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

/// A line of `put --format jsonl`. Fields that the store assigns are ignored, like unknown ones.
#[derive(Debug, Deserialize)]
pub struct Input {
    pub topic: Option<String>,
    pub queue: Option<u32>,
    pub tag: Option<String>,
    pub keys: Option<Vec<String>>,
    pub properties: Option<BTreeMap<String, String>>,
    pub flag: Option<i32>,
    pub sys_flag: Option<u32>,
    pub born_ms: Option<i64>,
    /// With `prepared_offset`, this only ties a transaction's records together.
    pub offset: Option<u64>,
    pub prepared_offset: Option<u64>,
    body: Option<String>,
    body_base64: Option<String>,
}

impl Input {
    pub fn body(&self) -> anyhow::Result<Cow<'_, [u8]>> {
        match (&self.body, &self.body_base64) {
            (Some(text), None) => Ok(text.as_bytes().into()),
            (None, Some(encoded)) => BASE64_STANDARD
                .decode(encoded)
                .map(Cow::Owned)
                .map_err(|cause| anyhow::anyhow!("bad body_base64: {cause}")),
            _ => anyhow::bail!("a message needs exactly one of body and body_base64"),
        }
    }
}

#[derive(Serialize)]
pub struct Receipt<'a> {
    pub offset: u64,
    pub id: String,
    pub topic: &'a str,
    pub queue: u32,
    pub queue_offset: u64,
}

pub fn write_record(out: &mut impl Write, record: &Record) -> io::Result<()> {
    let body = str::from_utf8(record.body()).ok();
    let stored = Stored {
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
            Transaction::Committed(prepared) | Transaction::RolledBack(prepared) => {
                Some(prepared.0).filter(|_| prepared != Transaction::ELSEWHERE)
            }
            _ => None,
        },
        born_ms: record.born_ms(),
        store_ms: record.store_ms(),
        body,
        body_base64: body.is_none().then(|| BASE64_STANDARD.encode(record.body())),
    };
    write_line(out, &stored)
}

pub fn write_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    out.write_all(b"\n")
}
