//! Power cuts, kills and failing I/O at every kind of moment, on the simulated disk.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use fastrand::Rng;

use super::flipped_bits::check_with_a_flipped_bit;
use super::model::{self, Model, assert_sound};
use super::simulator::{Image, Promise, Seen, Simulator};
use super::support::*;
use crate::{ErrorKind, LogOffset, Options, QueueOffset, Result, Store, WritePath};

/// A model for each run of the store so far, from an open to a close or crash. Each starts as what was recovered.
type Runs = Vec<Model>;

/// The part of the model that the store has kept, which must include all that was acknowledged.
fn survivors(store: &Store, model: &Model, promise: Promise) -> Model {
    let stats = store.stats();
    // A writer may have delivered timers since it was opened.
    let end = store.recovery().map_or(stats.written, |recovery| recovery.end).0;
    let state = model.state.before(end);
    assert!(state.0.len() >= promise.events, "an acknowledged change to the tables is lost");
    let kept = model.log.partition_point(|sent| sent.offset < end);
    assert!(
        kept >= promise.acknowledged,
        "{} messages were acknowledged, but {kept} are there",
        promise.acknowledged
    );
    assert!(kept == 0 || !model.log[kept - 1].batch_goes_on, "a part of a batch was kept");
    let kept = Model { log: model.log[..kept].to_vec(), state };
    assert!(kept.is_whole_from(promise.may_trim_before, store), "too much has been trimmed");
    kept
}

/// Opens the store, works on it and closes it. Errors end or interrupt the work, as they would a program's.
fn run_store(
    disk: &Arc<Simulator>,
    runs: &mut Runs,
    options: Options,
    rng: &mut Rng,
    steps: usize,
) -> Result<()> {
    let durable_acks = options.flush.is_durable();
    let earlier_images = disk.state().images.len();
    let store = Store::open(disk.store(), disk.attach(options))?;
    assert_eq!(
        store.stats().io,
        Some(crate::IoBackend::Uring),
        "only a ring completes requests out of order"
    );
    let promise = disk.state().promise;
    runs.push(survivors(&store, &runs[promise.run], promise));
    let (run, model) = (runs.len() - 1, runs.last_mut().unwrap());
    // Readers may have seen whatever recovery kept, so that must survive from now on too.
    disk.state().promise =
        Promise { run, acknowledged: model.log.len(), events: model.state.0.len(), ..promise };
    // Opening delivers timers, perhaps at the offsets of messages that recovery has dropped. So the images taken
    // meanwhile belong to this run, although only the earlier promise holds for them.
    for image in &mut disk.state().images[earlier_images..] {
        image.promise.run = run;
    }

    let mut step = || -> Result<()> {
        let ticket = model.append_or_change(&store, rng)?;
        match rng.u8(..20) {
            0..6 if durable_acks => _ = ticket.wait()?,
            0..2 | 6 => store.flush()?,
            7 => {
                let before = rng.u64(..=ticket.offset().0);
                let allowed = disk.state().promise.may_trim_before.max(before);
                disk.state().promise.may_trim_before = allowed;
                store.trim_before(LogOffset(before))?;
            }
            8 if model.queued("Aa", 0) > disk.state().promise.saved_position => {
                // A consumer can save only what it has been served.
                store.flush()?;
                let position = disk.state().promise.saved_position + 1;
                store.save_position("g", "Aa", 0, QueueOffset(position))?;
                disk.state().promise.saved_position = position;
                return Ok(());
            }
            _ => return Ok(()),
        }
        acknowledge_all(disk, model);
        Ok(())
    };
    for _ in 0..steps {
        match step() {
            Err(error) if matches!(error.kind(), ErrorKind::Io | ErrorKind::NoSpace) => {}
            other => other?,
        }
    }
    store.close()?;
    acknowledge_all(disk, model);
    Ok(())
}

fn acknowledge_all(disk: &Simulator, model: &Model) {
    let promise = &mut disk.state().promise;
    promise.acknowledged = model.log.len();
    promise.events = model.state.0.len();
}

/// The image must serve the same messages before recovery and after it, and must hold all that was promised.
fn check(image: &Image, runs: &Runs) {
    let (dir, promise) = (restore(&image.files), image.promise);
    let (path, model) = (dir.path().join("store"), &runs[promise.run]);
    let checked = std::panic::catch_unwind(|| {
        let before = path.join("commitlog").exists().then(|| {
            let store = Store::open_read_only(&path, inspecting()).unwrap();
            let kept = survivors(&store, model, promise);
            kept.check(&store);
            assert_sound(&path);
            kept.log.len()
        });
        let store = Store::open(&path, inspecting()).unwrap();
        let kept = survivors(&store, model, promise);
        assert_eq!(before.unwrap_or(0), kept.log.len());
        kept.check(&store);
        let position = store.position("g", "Aa", 0).unwrap().unwrap_or_default().0;
        assert!((promise.saved_position..=promise.saved_position + 1).contains(&position));
        store.close().unwrap();
        assert_sound(&path);
        kept.state.check_later(&path);
    });
    assert!(checked.is_ok(), "after a power cut during {}", image.during);
}

pub fn assert_not_damage(outcome: Result<()>) {
    if let Err(error) = outcome {
        assert!(matches!(error.kind(), ErrorKind::Failed | ErrorKind::Io | ErrorKind::NoSpace), "{error}");
    }
}

#[test]
fn power_cuts_lose_nothing_acknowledged() {
    let tallies = Mutex::new(BTreeMap::<_, (usize, Seen)>::new());
    let flips = Mutex::new([0, 0]);
    let ways: Vec<_> = WritePath::ALL.iter().flat_map(|&path| [(path, false), (path, true)]).collect();
    for_seeds("URINGLOG_CRASH_RUNS", 12, |rng| {
        let (path, recycle) = ways[rng.get_seed() as usize % ways.len()];
        let (mut runs, mut files, mut promise) =
            (vec![Model::default()], Snapshot::new(), Promise::default());
        for _ in 0..4 {
            let disk = Simulator::new(&files, rng.u64(..), promise);
            // A short run has its crash images in recovery and close. A killed run leaves its page cache to the next.
            for kill_at in [if rng.bool() { rng.u64(1..300) } else { u64::MAX }, u64::MAX] {
                let (steps, one_in) = rng.choice([(2, 12), (30, 50), (120, 200)]).unwrap();
                disk.state().kill_at = kill_at;
                disk.state().image_one_in = one_in;
                let options = model::options(rng).write_path(path).recycle(recycle);
                let outcome = run_store(&disk, &mut runs, options, rng, steps);
                if kill_at == u64::MAX { outcome.unwrap() } else { assert_not_damage(outcome) }
            }
            disk.cut_power();
            let mut taken = std::mem::take(&mut disk.state().images);
            for image in &taken {
                check(image, &runs);
                if let Some(is_error) = check_with_a_flipped_bit(&image.files, rng) {
                    flips.lock().unwrap()[usize::from(is_error)] += 1;
                }
            }
            let seen = disk.state().seen;
            let mut tallies = tallies.lock().unwrap();
            let (images, total) = tallies.entry(format!("{path}, recycle {recycle}")).or_default();
            *images += taken.len();
            total.overtaken += seen.overtaken;
            total.recycled += seen.recycled;
            Image { files, promise, .. } = taken.swap_remove(rng.usize(..taken.len()));
        }
    });
    for (way, (images, seen)) in tallies.into_inner().unwrap() {
        println!("{way}: {images} simulated power cuts, {seen:?}");
    }
    let [kept, reported] = flips.into_inner().unwrap();
    println!(
        "bits flipped beyond the mark: {reported} reported as damage, {kept} cut off and kept in quarantine"
    );
}

/// Fails each operation in turn. The store is then reopened without a reboot and used, before the power fails.
fn fail_every_operation(errno: i32) {
    for_seeds("URINGLOG_FAULT_RUNS", 1, |rng| {
        let seed = rng.u64(..) ^ errno as u64;
        let first = Simulator::new(&Snapshot::new(), seed, Promise::default());
        let mut past = vec![Model::default()];
        run_store(&first, &mut past, model::options(rng), rng, 22).unwrap();
        first.cut_power();
        let start = first.state().images.remove(0);

        for number in 1.. {
            let disk = Simulator::new(&start.files, seed + number, start.promise);
            let mut runs = past.clone();
            let rng = &mut Rng::with_seed(seed);
            disk.state().fail = Some((number, errno));
            // These options make the run roll and delete segments.
            let options = Options { pending_limit: 1000, checkpoint_bytes: 12_000, ..model::options(rng) }
                .retention_bytes(SEGMENT);
            disk.state().promise.may_trim_before = u64::MAX;
            assert_not_damage(run_store(&disk, &mut runs, options.clone(), rng, 22));
            let reached = disk.state().operations >= number;
            disk.state().fail = None;
            disk.cut_power();
            run_store(&disk, &mut runs, options, rng, 2).unwrap();
            disk.cut_power();
            disk.state().images.iter().for_each(|image| check(image, &runs));
            if !reached {
                assert!(number > 100);
                return println!("failed each of {} operations with errno {errno}", number - 1);
            }
        }
    });
}

#[test]
fn eio_at_any_operation_loses_nothing_acknowledged() {
    fail_every_operation(libc::EIO);
}

#[test]
fn enospc_at_any_operation_loses_nothing_acknowledged() {
    fail_every_operation(libc::ENOSPC);
}

#[test]
fn a_power_cut_during_the_upgrade_of_a_version_1_store_loses_nothing() {
    let old = snapshot(&std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stores/v1"));
    let files: Snapshot =
        old.into_iter().map(|(path, bytes)| (std::path::Path::new("store").join(path), bytes)).collect();
    let expected = bodies(&Store::open_read_only(restore(&files).path().join("store"), tiny()).unwrap());
    for_seeds("URINGLOG_UPGRADE_RUNS", 2, |rng| {
        let disk = Simulator::new(&files, rng.u64(..), Promise::default());
        disk.state().image_one_in = 1;
        let store = Store::open(disk.store(), disk.attach(tiny())).unwrap();
        store.save_position("billing", "orders", 1, QueueOffset(10)).unwrap();
        disk.state().promise.saved_position = 10;
        store.close().unwrap();
        let images = std::mem::take(&mut disk.state().images);
        assert!(images.len() > 20);
        for image in images {
            let dir = restore(&image.files);
            let store = Store::open(dir.path().join("store"), tiny()).unwrap();
            let position = store.position("billing", "orders", 1).unwrap().unwrap().0;
            assert!(
                (image.promise.saved_position.max(9)..=10).contains(&position),
                "during {}",
                image.during
            );
            assert_eq!((bodies(&store), store.undecided().unwrap().len()), (expected.clone(), 1));
        }
    });
}
