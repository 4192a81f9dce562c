//! `doctor`: whether this host suits the store, and what to change if not.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use io_uring::{IoUring, Probe, opcode};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::host::{Device, doubt_sync_time, filesystem, sysctl, time_syncs};
use crate::spread::Spread;
use crate::terminal::plain;
use crate::units::{show_micros, show_size};

/// The sync time is measured for at most this long.
const SYNC_TIME: Duration = Duration::from_secs(2);

struct Finding {
    found: String,
    /// What to change, if anything should be.
    advice: Option<&'static str>,
}

pub fn run(dir: &Path) -> Result<()> {
    let stat = rustix::fs::statfs(dir).with_context(|| format!("cannot examine {}", dir.display()))?;
    let (kind, risk) = filesystem(stat.f_type as u32);
    let free = show_size(stat.f_bavail.saturating_mul(stat.f_bsize as u64));
    let kernel = sysctl("kernel/osrelease").unwrap_or_else(|| "unknown".into());
    let ring = ring();
    let sync_time = sync_time(dir).unwrap_or_else(|cause| Finding {
        found: format!("not measured: {cause}"),
        advice: Some("Name a directory that you can write to."),
    });
    let findings = [
        ("kernel", Finding { found: kernel, advice: None }),
        ("io_uring", ring),
        ("filesystem", Finding { found: format!("{kind}, {free} free"), advice: risk }),
        ("device", device(dir)),
        ("sync time", sync_time),
        ("memlock", memlock()),
        ("descriptors", descriptors()),
        ("mappings", mappings()),
    ];
    let mut out = io::stdout().lock();
    for (name, Finding { found, advice }) in findings {
        writeln!(out, "{}  {name:<12} {found}", if advice.is_some() { "warn" } else { "ok  " })?;
        if let Some(advice) = advice {
            writeln!(out, "{:19}{advice}", "")?;
        }
    }
    Ok(())
}

fn device(dir: &Path) -> Finding {
    let device = Device::under(dir);
    let advice =
        device.doubt_mount().map(|_| "With these options, a sync does not flush the device's cache.");
    Finding { found: plain(device.describe()), advice }
}

fn show_limit(resource: Resource, show: fn(u64) -> String) -> String {
    getrlimit(resource).current.map_or("unlimited".into(), show)
}

fn memlock() -> Finding {
    let is_low = getrlimit(Resource::Memlock).current.is_some_and(|limit| limit < 1 << 20);
    let found = format!(
        "{}; some kernels count rings against it, and --mlock needs two segments",
        show_limit(Resource::Memlock, show_size)
    );
    Finding {
        found,
        advice: is_low
            .then_some("Raise it with ulimit -l. Where a ring does not fit, --io auto uses syscalls."),
    }
}

fn mappings() -> Finding {
    let count = sysctl("vm/max_map_count").unwrap_or_else(|| "unknown".into());
    let is_low = count.parse().is_ok_and(|count: u64| count < 65_530);
    Finding {
        found: format!("{count}; each segment takes one"),
        advice: is_low.then_some("That is below Linux's default. Raise the sysctl vm.max_map_count."),
    }
}

fn descriptors() -> Finding {
    let is_low = getrlimit(Resource::Nofile).current.is_some_and(|limit| limit < 128);
    let found = format!(
        "{}; 100 are enough for a store, however many queues it has",
        show_limit(Resource::Nofile, |count| count.to_string())
    );
    Finding { found, advice: is_low.then_some("Raise it with ulimit -n.") }
}

fn ring() -> Finding {
    let mut probe = Probe::new();
    if let Err(cause) = IoUring::new(2).and_then(|ring| ring.submitter().register_probe(&mut probe)) {
        let advice = match Errno::from_io_error(&cause) {
            Some(Errno::PERM) if sysctl("kernel/io_uring_disabled").is_some_and(|value| value != "0") => {
                "Set the sysctl kernel.io_uring_disabled to 0."
            }
            Some(Errno::PERM) => {
                "A seccomp profile, such as Docker's default, must allow io_uring_setup, _enter and _register."
            }
            Some(Errno::ACCESS) => "A security module, such as SELinux, must allow io_uring.",
            Some(Errno::NOMEM) => "Raise the memlock limit with ulimit -l.",
            _ => "It needs Linux 5.6 or later, built with io_uring, and a sandbox that passes it on.",
        };
        return Finding {
            found: format!("unavailable: {cause}; --io auto uses syscalls"),
            advice: Some(advice),
        };
    }
    let needed = [
        ("fsync", opcode::Fsync::CODE),
        ("fallocate", opcode::Fallocate::CODE),
        ("madvise", opcode::Madvise::CODE),
        ("write", opcode::Write::CODE),
    ];
    let names = |supported: bool| {
        needed
            .iter()
            .filter(|(_, code)| probe.is_supported(*code) == supported)
            .map(|(name, _)| *name)
            .collect::<Vec<_>>()
            .join(", ")
    };
    let missing = names(false);
    if missing.is_empty() {
        return Finding { found: format!("works, with {}", names(true)), advice: None };
    }
    Finding {
        found: format!("lacks {missing}; --io auto uses syscalls"),
        advice: Some("It needs Linux 5.6 or later."),
    }
}

fn sync_time(dir: &Path) -> io::Result<Finding> {
    let micros = time_syncs(dir, SYNC_TIME)?;
    let Spread { median, max: slowest, .. } = Spread::of(micros.iter().copied());
    let found = format!(
        "{} for 1 KiB, at worst {} in {} syncs",
        show_micros(median),
        show_micros(slowest),
        micros.len()
    );
    let advice = doubt_sync_time(median)
        .map(|_| "That is too quick for a disk. Check that syncs reach stable storage.");
    Ok(Finding { found, advice })
}
