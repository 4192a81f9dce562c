//! How much memory the connections get, if the user has not said.

use std::fs;
use std::path::Path;

use super::config::{Config, MIN_MEMORY};

/// The rest is left to the page cache, which the store needs, and to the program.
const PART_OF_ALL: u64 = 4;
/// What the host is taken to have if it does not tell.
const UNKNOWN_HOST: u64 = 1 << 30;
/// Each connection needs this much of the limit.
const PER_CONNECTION: u64 = 4 << 10;

/// Returns the limit, and lowers the one on connections if they would not fit.
pub fn settle(config: &mut Config) -> usize {
    let limit =
        config.memory_limit.unwrap_or_else(|| (available(Path::new("/")) / PART_OF_ALL).max(MIN_MEMORY));
    let fitting = limit / PER_CONNECTION;
    if fitting < config.max_connections.into() {
        tracing::warn!("the limit on memory leaves room for {fitting} connections");
        config.max_connections = fitting as u32;
    }
    limit.try_into().unwrap_or(usize::MAX)
}

/// The host's memory, or the lowest limit of this process's cgroups and those above them.
fn available(root: &Path) -> u64 {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    // The first line is like `MemTotal: 16384 kB`.
    let host_kib =
        read(&root.join("proc/meminfo")).split_whitespace().find_map(|word| word.parse::<u64>().ok());
    let mut lowest = host_kib.map_or(UNKNOWN_HOST, |kib| kib << 10);
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let (mount, names, group): (_, &[&str], _) = match Vec::from_iter(line.splitn(3, ':'))[..] {
            [_, "", group] => ("sys/fs/cgroup", &["memory.max", "memory.high"], group),
            [_, "memory", group] => ("sys/fs/cgroup/memory", &["memory.limit_in_bytes"], group),
            _ => continue,
        };
        // A container may have only its own group mounted, at the top.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let limit = |name: &&str| read(&root.join(mount).join(group).join(name)).trim().parse().ok();
            lowest = names.iter().filter_map(limit).fold(lowest, u64::min);
        }
    }
    lowest
}

#[test]
fn the_lowest_limit_of_the_host_and_the_cgroups_counts() {
    let root = tempfile::tempdir().unwrap();
    for (file, text, expected) in [
        ("proc/self/cgroup", "4:memory:/unmounted\n0::/a/b\n", UNKNOWN_HOST),
        ("proc/meminfo", "MemTotal:   8 kB\nMemFree: 1 kB\n", 8192),
        ("sys/fs/cgroup/a/b/memory.max", "max\n", 8192),
        ("sys/fs/cgroup/a/memory.max", "5000\n", 5000),
        ("sys/fs/cgroup/other/memory.max", "1\n", 5000),
        ("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n", 4000),
    ] {
        let path = root.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
        assert_eq!(available(root.path()), expected, "{file}");
    }
}
