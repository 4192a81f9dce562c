//! The topics file. It is JSON, and is replaced whole.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::topic::TopicMap;
use crate::io::{Access, Disk};
use crate::{Error, ErrorKind, Result};

const NAME: &str = "uringlog.topics.json";
const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
struct Content {
    version: u32,
    topics: TopicMap,
}

/// The topics in the file. If there is no file, there are none.
pub fn read(disk: &Disk) -> Result<TopicMap> {
    let path = disk.path(NAME);
    let unusable = |kind: ErrorKind, cause: &dyn Display| {
        let path = path.display();
        Error::new(
            kind,
            format!("cannot use {path}; without it, topics are made up from the queues: {cause}"),
        )
    };
    let read_bytes = || match disk.open_if_exists(&path, Access::Read)? {
        Some(file) => file.read_vec(0..file.len()?).map(Some),
        None => Ok(None),
    };
    let Some(bytes) = read_bytes().map_err(|error| unusable(error.kind(), &error))? else {
        return Ok(TopicMap::new());
    };
    // This is not `Damaged`, which says that the store has lost data and needs a repair.
    let Content { version, topics } =
        serde_json::from_slice(&bytes).map_err(|cause| unusable(ErrorKind::Unsupported, &cause))?;
    if version != VERSION {
        let cause = format!("it has format version {version}, and this release knows {VERSION}");
        return Err(unusable(ErrorKind::Unsupported, &cause));
    }
    Ok(topics)
}

/// Replaces the file durably. After an error it has either the old topics or the new.
pub fn write(disk: &Disk, topics: TopicMap) -> Result<()> {
    let path = disk.path(NAME);
    let bytes = serde_json::to_vec_pretty(&Content { version: VERSION, topics })
        .map_err(|cause| Error::io("write", &path, &cause.into()))?;
    disk.replace(&path, &bytes)
}
