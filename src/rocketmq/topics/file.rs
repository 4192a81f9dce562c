//! The topics file, from which a store's settings are moved to its log.

use std::fmt::Display;

use serde::Deserialize;

use super::topic::Settings;
use crate::io::Disk;
use crate::{Error, ErrorKind, Result};

const NAME: &str = "uringlog.topics.json";
/// Version 2 adds the topics that groups are forbidden.
const VERSION: u32 = 2;

#[derive(Debug, Deserialize)]
pub struct Content {
    version: u32,
    /// False if the retry topics still have a queue for each delay level. See `old_retries.rs`.
    #[serde(default)]
    pub has_timed_retries: bool,
    #[serde(flatten)]
    pub settings: Settings,
}

impl Content {
    pub fn new(settings: Settings) -> Self {
        Self { version: VERSION, has_timed_retries: true, settings }
    }
}

/// The topics in the file. If there is no file, there are none.
pub fn read(disk: &Disk) -> Result<Content> {
    let path = disk.path(NAME);
    let unusable = |kind: ErrorKind, cause: &dyn Display| {
        let path = path.display();
        Error::new(
            kind,
            format!("cannot use {path}; without it, topics are made up from the queues: {cause}"),
        )
    };
    let Some(bytes) = disk.read_if_exists(&path).map_err(|error| unusable(error.kind(), &error))? else {
        return Ok(Content::new(Settings::default()));
    };
    // This is not `Damaged`, which says that the store has lost data and needs a repair.
    let content: Content =
        serde_json::from_slice(&bytes).map_err(|cause| unusable(ErrorKind::Unsupported, &cause))?;
    let version = content.version;
    if !(1..=VERSION).contains(&version) {
        let cause = format!("it has format version {version}, and this release knows up to {VERSION}");
        return Err(unusable(ErrorKind::Unsupported, &cause));
    }
    Ok(content)
}

pub fn exists(disk: &Disk) -> bool {
    disk.is_file(&disk.path(NAME))
}

/// It may fail or be undone by a crash, since the file does not count once the log has the settings.
pub fn remove(disk: &Disk) {
    if exists(disk)
        && let Err(error) = disk.remove(&disk.path(NAME))
    {
        tracing::warn!("the topics are in the log now, and their file is no longer used: {error}");
    }
}
