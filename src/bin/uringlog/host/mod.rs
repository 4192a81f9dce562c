//! What kind of machine and filesystem this is.

mod device;
mod sync_time;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

pub use device::Device;
pub use sync_time::{doubt_sync_time, time_syncs};

pub const TMPFS: &str = "tmpfs";

#[derive(Debug, Serialize)]
pub struct Host {
    pub name: String,
    pub kernel: String,
    pub cpu: String,
    pub cores: usize,
    pub dir: String,
    pub filesystem: String,
    /// What to beware of on this filesystem.
    pub risk: Option<&'static str>,
    pub device: Device,
}

impl Host {
    pub fn at(dir: &Path) -> Result<Self> {
        let stat = rustix::fs::statfs(dir).with_context(|| format!("cannot examine {}", dir.display()))?;
        let (filesystem, risk) = filesystem(stat.f_type as u32);
        let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        Ok(Self {
            name: sysctl("kernel/hostname").unwrap_or_default(),
            kernel: sysctl("kernel/osrelease").unwrap_or_default(),
            cpu: model.map_or(std::env::consts::ARCH, |(_, model)| model).to_owned(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            dir: dir.canonicalize()?.display().to_string(),
            filesystem,
            risk,
            device: Device::under(dir),
        })
    }
}

/// The value of a kernel setting, named by its path under `/proc/sys`.
pub fn sysctl(name: &str) -> Option<String> {
    fs::read_to_string(Path::new("/proc/sys").join(name)).ok().map(|text| text.trim().to_owned())
}

/// The name of the filesystem with this `statfs` magic number, and what to beware of on it.
pub fn filesystem(magic: u32) -> (String, Option<&'static str>) {
    const COPY_ON_WRITE: &str =
        "It copies on write, so the store takes the staged write path. A full disk stops it.";
    let (name, risk) = match magic {
        0xEF53 => ("ext4", None),
        0x5846_5342 => ("XFS", None),
        0x9123_683E => ("btrfs", Some(COPY_ON_WRITE)),
        0x2FC1_2FC1 => ("ZFS", Some(COPY_ON_WRITE)),
        0x0102_1994 | 0x8584_58F6 => {
            (TMPFS, Some("Syncs mean nothing here, and nothing survives a reboot. Use a disk."))
        }
        0x794C_7630 => ("overlayfs", Some("This goes with its container. Put the store on a volume.")),
        0x6969 | 0x6573_5546 => {
            ("NFS or FUSE", Some("Locks and syncs are only as good as its server. Use a local disk."))
        }
        _ => return (format!("of type {magic:#x}"), Some("uringlog is tested on ext4 and XFS.")),
    };
    (name.to_owned(), risk)
}
