//! Saves of a file pair that a kill or an I/O error interrupts, with power cuts at every step.

use std::path::Path;
use std::sync::Arc;

use super::crashes::assert_not_damage;
use super::simulator::{Promise, Simulator};
use super::support::*;
use crate::io::{Disk, Io};
use crate::log::FilePair;
use crate::{IoBackend, Result};

/// A value fills several sectors, so that a power cut can tear it.
const LEN: usize = 2000;

fn load(dir: &Path) -> Option<u8> {
    let disk = Disk::new(dir, None).unwrap();
    FilePair::load(&disk, &disk.path("pair")).unwrap().1.map(|value| value[0])
}

/// Saves the values as one process would.
fn save(simulator: &Arc<Simulator>, values: &[u8]) -> Result<()> {
    let disk = Disk::new(&simulator.store(), Some(simulator.clone()))?;
    let (mut files, _) = FilePair::load(&disk, &disk.path("pair"))?;
    let mut io = Io::new(disk, IoBackend::Syscall)?;
    values.iter().try_for_each(|&value| {
        files.save(&mut io, &[value; LEN])?;
        simulator.state().promise.acknowledged = value.into();
        Ok(())
    })
}

fn no_pair() -> Snapshot {
    [("store/lock".into(), vec![])].into()
}

/// Interrupts saves at each of their steps, and saves again. No power cut on the way may lose a value that was saved.
fn check_interrupted(files: &Snapshot, saved: usize) {
    let promise = Promise { acknowledged: saved, ..Promise::default() };
    let whole = Simulator::new(files, 0, promise);
    save(&whole, &[2, 3]).unwrap();
    let steps = whole.state().operations;

    let mut cuts = 0;
    for (seed, step) in (0..12 * steps).map(|seed| (seed, seed / 12 + 1)) {
        let simulator = Simulator::new(files, seed, promise);
        simulator.state().image_one_in = 1;
        if seed % 2 == 0 {
            simulator.state().kill_at = step;
        } else {
            simulator.state().fail = Some((step, libc::EIO));
        }
        assert_not_damage(save(&simulator, &[2, 3]));
        simulator.state().kill_at = u64::MAX;
        save(&simulator, &[4]).unwrap();
        simulator.cut_power();
        for image in &simulator.state().images {
            let value = load(&restore(&image.files).path().join("store"));
            let case = format!("{value:?} during {}, with seed {seed}", image.during);
            assert!(usize::from(value.unwrap_or(0)) >= image.promise.acknowledged, "{case}");
            assert!(value.is_some() || !image.files.contains_key(Path::new("store/pair.0")), "{case}");
            cuts += 1;
        }
    }
    assert!(cuts > 500, "{cuts}");
}

#[test]
fn a_new_pair_has_its_second_file_only_with_a_value() {
    check_interrupted(&no_pair(), 0);
}

#[test]
fn a_pair_with_one_copy_keeps_its_value() {
    // A kill during the first save leaves only one copy.
    let first = Simulator::new(&no_pair(), 0, Promise::default());
    save(&first, &[1]).unwrap();
    let mut files = snapshot(first.store().parent().unwrap());
    files.remove(Path::new("store/pair.0")).unwrap();
    check_interrupted(&files, 1);
}

/// The simulator cannot kill within a write. A node of an earlier release must not find one of its two copies torn.
#[test]
fn a_small_copy_is_written_by_one_system_call() {
    let writes = || {
        let counts = std::fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.lines().find_map(|line| line.strip_prefix("syscw: ")).unwrap().parse::<u64>().unwrap()
    };
    let dir = tempfile::tempdir().unwrap();
    let disk = Disk::new(dir.path(), None).unwrap();
    let mut files = FilePair::new(&disk.path("pair"));
    let mut io = Io::new(disk, IoBackend::Syscall).unwrap();
    let before = writes();
    files.save(&mut io, &[1; LEN]).unwrap();
    assert_eq!(writes() - before, 2);
}
