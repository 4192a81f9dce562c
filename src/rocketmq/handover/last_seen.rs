//! `uringlog.broker.json`: what a broker's files said when they were last taken over or written.
//!
//! Only what differs from this has been changed by a broker since, and is taken again.

use serde::{Deserialize, Serialize};

use super::broker_files::Tables;
use crate::io::Disk;
use crate::{Error, ErrorKind, Result};

const NAME: &str = "uringlog.broker.json";
const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LastSeen {
    /// It is 0 until the file has been written.
    version: u32,
    pub tables: Tables,
    /// How many messages the broker's own topics had had, all together.
    pub system_messages: u64,
    /// The broker's files say that its work before this log offset is done, only because we wrote that.
    pub handed_back_before: u64,
    /// From there up to this log offset lies the work that we have put in the broker's queues.
    #[serde(default)]
    pub handed_back_until: u64,
    /// What could not be carried on, until a server has been started without it.
    pub left_behind: Vec<String>,
}

impl LastSeen {
    pub fn read(disk: &Disk) -> Result<Self> {
        let path = disk.path(NAME);
        let Some(bytes) = disk.read_if_exists(&path)? else { return Ok(Self::default()) };
        let unusable = |cause: String| {
            Error::new(ErrorKind::Unsupported, format!("cannot use {}: {cause}", path.display()))
        };
        let seen: Self = serde_json::from_slice(&bytes).map_err(|cause| unusable(cause.to_string()))?;
        if seen.version != VERSION {
            return Err(unusable(format!(
                "it has format version {}, and this release knows {VERSION}",
                seen.version
            )));
        }
        Ok(seen)
    }

    pub fn is_saved(&self) -> bool {
        self.version != 0
    }

    pub fn write(&mut self, disk: &Disk) -> Result<()> {
        self.version = VERSION;
        let path = disk.path(NAME);
        let bytes = serde_json::to_vec(self).map_err(|cause| Error::io("write", &path, &cause.into()))?;
        disk.replace(&path, &bytes)
    }
}
