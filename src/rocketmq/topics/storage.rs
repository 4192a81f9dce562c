//! The topics and the groups' settings are rows in the log, so they are recovered, backed up and replicated with it.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::file::{self, Content};
use super::topic::Settings;
use crate::{Error, ErrorKind, Result, Store};

/// This key is written last. The log's settings count once it is there.
const COMPLETE: &str = "version";
const VERSION: &[u8] = b"1";
const TOPIC: &str = "topic/";
const GROUP: &str = "group/";
const FORBIDDEN: &str = "forbidden/";

#[cfg(feature = "replication")]
pub fn is_in_log(store: &Store) -> Result<bool> {
    Ok(store.settings()?.contains_key(COMPLETE))
}

pub fn read(store: &Store) -> Result<Content> {
    let saved = store.settings()?;
    if !saved.contains_key(COMPLETE) {
        return file::read(store.disk());
    }
    Ok(Content::new(Settings {
        topics: decode(&saved, TOPIC)?,
        groups: decode(&saved, GROUP)?,
        forbidden: decode(&saved, FORBIDDEN)?,
    }))
}

/// Moves the settings from their file to the log, if there is a file. On a full disk, the next write does that.
pub fn migrate(store: &Store) -> Result<()> {
    if !file::exists(store.disk()) {
        return Ok(());
    }
    match write(store, read(store)?.settings) {
        Err(error) if error.kind() == ErrorKind::NoSpace => Ok(()),
        written => written,
    }
}

pub fn write(store: &Store, settings: Settings) -> Result<()> {
    let saved = store.settings()?;
    let own =
        saved.keys().filter(|key| [TOPIC, GROUP, FORBIDDEN].iter().any(|prefix| key.starts_with(prefix)));
    let mut wanted: BTreeMap<String, Vec<u8>> = own.map(|key| (key.clone(), Vec::new())).collect();
    wanted.extend(encode(&settings.topics, TOPIC).chain(encode(&settings.groups, GROUP)));
    wanted.extend(encode(&settings.forbidden, FORBIDDEN));
    wanted.insert(COMPLETE.to_owned(), VERSION.to_vec());
    let changes = wanted.iter().filter(|(key, value)| saved.get(*key) != Some(value));
    store.save_settings(changes.map(|(key, value)| (key.as_str(), value.as_slice())))?;
    file::remove(store.disk());
    Ok(())
}

fn encode<T: Serialize>(
    table: &BTreeMap<String, T>,
    prefix: &str,
) -> impl Iterator<Item = (String, Vec<u8>)> {
    // These types hold nothing that JSON cannot.
    table
        .iter()
        .map(move |(name, value)| (format!("{prefix}{name}"), serde_json::to_vec(value).unwrap_or_default()))
}

fn decode<T: DeserializeOwned>(
    saved: &BTreeMap<String, Vec<u8>>,
    prefix: &str,
) -> Result<BTreeMap<String, T>> {
    let mut table = BTreeMap::new();
    for (key, value) in saved {
        let Some(name) = key.strip_prefix(prefix) else { continue };
        let unusable =
            |cause| Error::new(ErrorKind::Unsupported, format!("cannot use the setting {key}: {cause}"));
        table.insert(name.to_owned(), serde_json::from_slice(value).map_err(unusable)?);
    }
    Ok(table)
}
