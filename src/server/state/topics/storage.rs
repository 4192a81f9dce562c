//! Where the topics and the groups' settings are kept. A replica has them in its log, so that they fail over, and so has
//! any store that has been one. Otherwise they are in a file.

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

pub fn write(store: &Store, settings: Settings) -> Result<()> {
    if !store.is_replica() && !is_in_log(store)? {
        return file::write(store.disk(), settings);
    }
    let saved = store.settings()?;
    let mut wanted: BTreeMap<String, Vec<u8>> = saved.keys().map(|key| (key.clone(), Vec::new())).collect();
    wanted.extend(encode(&settings.topics, TOPIC).chain(encode(&settings.groups, GROUP)));
    wanted.extend(encode(&settings.forbidden, FORBIDDEN));
    wanted.insert(COMPLETE.to_owned(), VERSION.to_vec());
    let changes = wanted.iter().filter(|(key, value)| saved.get(*key) != Some(value));
    store.save_settings(changes.map(|(key, value)| (key.as_str(), value.as_slice())))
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
