//! What the load generator asks of the operating system.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// Whether Ctrl-C has been pressed. The first press ends the run with a report; a second kills the process.
#[derive(Debug)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    pub fn catch() -> Result<Self> {
        let pressed = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, Arc::clone(&pressed))?;
            flag::register(signal, Arc::clone(&pressed))?;
        }
        Ok(Self(pressed))
    }

    pub fn happened(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// A running count of the bytes written to the device under `dir`, by anyone.
///
/// Where the filesystem has no block device of its own, it counts the pages that this process dirtied.
pub fn device_bytes_written(dir: &Path) -> u64 {
    let of_device = || {
        let device = fs::metadata(dir).ok()?.dev();
        let major = rustix::fs::major(device);
        let minor = rustix::fs::minor(device);
        let stat = fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/stat")).ok()?;
        stat.split_whitespace().nth(6)?.parse().ok().map(|sectors: u64| sectors * 512)
    };
    let of_process = || {
        let io = fs::read_to_string("/proc/self/io").ok()?;
        io.lines().find_map(|line| line.strip_prefix("write_bytes: "))?.parse().ok()
    };
    of_device().or_else(of_process).unwrap_or(0)
}

/// The processor time, in user and kernel mode, that all threads of this process have used so far.
///
/// Since Linux 5.12 a ring's workers are threads of the process, so they count, even after they have ended.
pub fn processor_time() -> Duration {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// A running count of the time that the hypervisor has kept this machine's cores waiting.
pub fn stolen() -> Duration {
    let stat = fs::read_to_string("/proc/stat").unwrap_or_default();
    let ticks: u64 = stat.split_whitespace().nth(8).and_then(|ticks| ticks.parse().ok()).unwrap_or(0);
    Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
}

/// A running count of the time that a limit on processor time has held this process's cgroups back.
pub fn throttled() -> Duration {
    throttled_in(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").unwrap_or_default())
}

/// `memberships` is as `/proc/self/cgroup` has it. The limit may be that of any group above the process's own.
fn throttled_in(root: &Path, memberships: &str) -> Duration {
    let groups = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        // Version 1 has a tree for each list of controllers, and version 2 has one without a name.
        (controllers.is_empty() || controllers.split(',').any(|name| name == "cpu"))
            .then_some((controllers, group))
    });
    let time = |line: &str| match line.split_once(' ')? {
        ("throttled_usec", micros) => micros.parse().ok().map(Duration::from_micros),
        ("throttled_time", nanos) => nanos.parse().ok().map(Duration::from_nanos),
        _ => None,
    };
    groups
        .flat_map(|(tree, group)| Path::new(group).ancestors().map(move |group| root.join(tree).join(group)))
        .filter_map(|dir| fs::read_to_string(dir.join("cpu.stat")).ok()?.lines().find_map(time))
        .sum()
}

/// Makes this thread's sleeps end on time. By default the kernel may add 50 µs, which would count as latency.
pub fn sleep_precisely() {
    // If this fails, the figures are only a little worse.
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1000));
}

#[test]
fn throttling_is_found_in_either_version_of_cgroups_and_in_a_parent() {
    let root = tempfile::tempdir().unwrap();
    let stats = [
        ("pod", "throttled_usec 7000"),
        ("pod/app", "throttled_usec 0"),
        ("cpu,cpuacct", "throttled_time 9000000"),
    ];
    for (group, line) in stats {
        fs::create_dir_all(root.path().join(group)).unwrap();
        fs::write(root.path().join(group).join("cpu.stat"), format!("nr_throttled 3\n{line}\n")).unwrap();
    }
    let millis = |memberships| throttled_in(root.path(), memberships).as_millis();
    assert_eq!(
        ["0::/pod/app\n", "4:memory:/pod\n3:cpu,cpuacct:/docker/1\n", "0::/\n", ""].map(millis),
        [7, 9, 0, 0]
    );
}
