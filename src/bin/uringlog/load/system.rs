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

/// Makes this thread's sleeps end on time. By default the kernel may add 50 µs, which would count as latency.
pub fn sleep_precisely() {
    // If this fails, the figures are only a little worse.
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1000));
}
