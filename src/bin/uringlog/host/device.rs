//! The block device and the mount under a directory, as the kernel describes them.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::Serialize;

/// A field is `None` where the kernel does not tell, as for a filesystem that has no device.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Device {
    pub name: Option<String>,
    pub model: Option<String>,
    /// "write back" or "write through".
    pub write_cache: Option<String>,
    /// Whether it can make one write durable without flushing its whole cache.
    pub fua: Option<bool>,
    pub scheduler: Option<String>,
    pub mount_options: Option<String>,
}

impl Device {
    pub fn under(dir: &Path) -> Self {
        let (source, mount_options) = mount(dir).unzip();
        // A filesystem such as btrfs gives its files a device number that is no disk's.
        let of_source =
            source.and_then(|path| fs::metadata(path).ok()).filter(|it| it.file_type().is_block_device());
        let number =
            of_source.map(|it| it.rdev()).or_else(|| Some(fs::metadata(dir).ok()?.dev())).unwrap_or(0);
        let link = format!("/sys/dev/block/{}:{}", rustix::fs::major(number), rustix::fs::minor(number));
        let device = fs::canonicalize(link).map(Self::described_in).unwrap_or_default();
        Self { mount_options, ..device }
    }

    /// `dir` is a disk's or a partition's directory in sysfs.
    fn described_in(mut dir: PathBuf) -> Self {
        if dir.join("partition").exists() {
            dir.pop();
        }
        let read = |name: &str| fs::read_to_string(dir.join(name)).ok().map(|text| text.trim().to_owned());
        // The one in use stands in brackets, unless there is no choice.
        let in_use = |all: String| all.split(['[', ']']).nth(1).unwrap_or(&all).to_owned();
        Self {
            name: dir.file_name().map(|name| name.to_string_lossy().into_owned()),
            model: read("device/model"),
            write_cache: read("queue/write_cache"),
            fua: read("queue/fua").map(|flag| flag == "1"),
            scheduler: read("queue/scheduler").map(in_use),
            mount_options: None,
        }
    }

    pub fn describe(&self) -> String {
        let parts = [
            Some(self.name.clone().unwrap_or_else(|| "no block device".to_owned())),
            self.model.as_ref().map(|model| format!("model {model}")),
            self.write_cache.as_ref().map(|cache| format!("{cache} cache")),
            self.fua.map(|has_fua| if has_fua { "FUA" } else { "no FUA" }.to_owned()),
            self.scheduler.as_ref().map(|scheduler| format!("scheduler {scheduler}")),
            self.mount_options.as_ref().map(|options| format!("mounted with {options}")),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    /// A warning without its full stop, if the mount keeps syncs from reaching stable storage.
    pub fn doubt_mount(&self) -> Option<String> {
        let skips_flush =
            |option: &&str| ["nobarrier", "barrier=0", "volatile", "fsync=volatile"].contains(option);
        let option = self.mount_options.as_ref()?.split(',').find(skips_flush)?;
        Some(format!("the filesystem is mounted with {option}, so a sync does not flush the device's cache"))
    }
}

/// The source and the options of the mount that holds a directory.
fn mount(dir: &Path) -> Option<(String, String)> {
    let opened = File::open(dir).ok()?;
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", opened.as_raw_fd())).ok()?;
    let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"))?.trim();
    find_mount(&String::from_utf8_lossy(&fs::read("/proc/self/mountinfo").ok()?), id)
}

fn find_mount(mounts: &str, id: &str) -> Option<(String, String)> {
    let (mount, filesystem) =
        mounts.lines().find(|line| line.split(' ').next() == Some(id))?.split_once(" - ")?;
    let mut options: Vec<&str> = mount.split(' ').nth(5)?.split(',').collect();
    for option in filesystem.split(' ').nth(2)?.split(',') {
        // An overlay's directories would fill a page.
        if !options.contains(&option) && !option.contains("dir=") {
            options.push(option);
        }
    }
    Some((filesystem.split(' ').nth(1)?.to_owned(), options.join(",")))
}

#[test]
fn a_partition_is_described_by_its_disk_and_its_mount() {
    let sys = tempfile::tempdir().unwrap();
    let disk = sys.path().join("nvme0n1");
    let files = [
        ("nvme0n1p2/partition", "2"),
        ("device/model", "Example SSD 1TB     "),
        ("queue/write_cache", "write back"),
        ("queue/fua", "1"),
        ("queue/scheduler", "none [mq-deadline] kyber "),
    ];
    for (name, text) in files {
        fs::create_dir_all(disk.join(name).parent().unwrap()).unwrap();
        fs::write(disk.join(name), format!("{text}\n")).unwrap();
    }
    let mounts = "290 1 0:5 / /proc rw - proc proc rw\n29 1 259:2 / /my\\040data rw,noatime shared:1 - ext4 /dev/nvme0n1p2 rw,nobarrier\n";
    let (source, options) = find_mount(mounts, "29").unwrap();
    assert_eq!(source, "/dev/nvme0n1p2");
    let device = Device { mount_options: Some(options), ..Device::described_in(disk.join("nvme0n1p2")) };
    assert_eq!(
        device.describe(),
        "nvme0n1, model Example SSD 1TB, write back cache, FUA, scheduler mq-deadline, mounted with rw,noatime,nobarrier"
    );
    assert!(device.doubt_mount().unwrap().contains("nobarrier"));
    assert_eq!(
        (Device::default().describe(), Device::default().doubt_mount()),
        ("no block device".into(), None)
    );
}
