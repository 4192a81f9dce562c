//! Power cuts while a replica copies, truncates and installs another log, on the simulated disk.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::model::assert_sound;
use super::replica::{append_some, model_before, original, replica_options};
use super::simulator::{Promise, Simulator};
use super::support::*;
use crate::{LogOffset, Options, Replica, Store};

fn quick() -> Options {
    Options { skips_syncs: true, ..tiny().deliver_timed(false) }
}

fn raw_from(replica: &Replica, from: LogOffset) -> Vec<u8> {
    replica.read_raw(from, usize::MAX).unwrap().bytes
}

#[test]
fn power_cuts_keep_what_was_synced_and_bring_back_nothing_that_was_truncated() {
    let cuts = AtomicUsize::new(0);
    for_seeds("URINGLOG_TRUNCATION_RUNS", 3, |rng| {
        let (_original, store, model) = original(rng, 80);
        let disk = Simulator::new(&Snapshot::new(), rng.u64(..), Promise::default());
        let replica = Replica::open(disk.store(), disk.attach(replica_options(rng))).unwrap();
        disk.state().image_one_in = 8;
        // The log only grows within a run. The promise's `acknowledged` is how much of it is synced.
        let mut runs = Vec::new();
        while replica.end() < store.stats().written {
            let raw = store.read_raw(replica.end(), rng.usize(..20_000)).unwrap();
            replica.append_raw(replica.end(), &raw.bytes).unwrap();
            if rng.bool() {
                replica.acknowledge(replica.sync().unwrap()).unwrap();
                disk.state().promise.acknowledged = raw.end.0 as usize;
            }
            replica.lead(true);
            append_some(&mut model_before(&model, raw.end), &replica, rng).unwrap();
            runs.push(raw_from(&replica, LogOffset(0)));
            replica.truncate(raw.end).unwrap();
            let promise = &mut disk.state().promise;
            (promise.run, promise.acknowledged) = (runs.len(), raw.end.0 as usize);
        }
        runs.push(raw_from(&replica, LogOffset(0)));
        disk.cut_power();
        drop(replica);

        for image in std::mem::take(&mut disk.state().images) {
            let (dir, during) = (restore(&image.files), &image.during);
            let path = dir.path().join("store");
            // An image has only files, and the first segment may not be there yet.
            std::fs::create_dir_all(path.join("commitlog")).unwrap();
            assert_sound(&path);
            let seen = Store::open_read_only(&path, tiny()).unwrap().stats().written;
            let replica = Replica::open(&path, quick()).unwrap();
            let kept = raw_from(&replica, LogOffset(0));
            assert!(runs[image.promise.run].starts_with(&kept), "during {during}");
            assert!(replica.end().0 >= image.promise.acknowledged as u64, "during {during}");

            assert_eq!(replica.store().stats().acknowledged, seen);
            replica.truncate(seen).unwrap();
            model_before(&model, seen).check(replica.store());
            replica.append_raw(seen, &store.read_raw(seen, usize::MAX).unwrap().bytes).unwrap();
            replica.acknowledge(replica.sync().unwrap()).unwrap();
            model.check(replica.store());
            cuts.fetch_add(1, Ordering::Relaxed);
        }
    });
    println!("{cuts:?} simulated power cuts");
    assert!(cuts.into_inner() > 10);
}

#[cfg(feature = "replication")]
#[test]
fn a_power_cut_during_a_snapshot_leaves_the_old_log_or_the_new_and_the_copy_goes_on() {
    use crate::store::StateFile;

    let outcomes = [AtomicUsize::new(0), AtomicUsize::new(0)];
    for_seeds("URINGLOG_SNAPSHOT_RUNS", 2, |rng| {
        let (dir, store, model) = original(rng, 160);
        let old = store.read_raw(LogOffset(0), rng.usize(1..40_000)).unwrap();
        // Retention stops at an undecided transaction, and writes entries of the tables again.
        let mut model = model;
        model.decide_all(&store);
        assert!(store.trim_before(LogOffset(rng.u64(1..3) * SEGMENT)).unwrap().segments > 0);
        drop(store);
        // A copy of a thinned log would begin again.
        let sender = Replica::open(dir.path(), quick().without_retention()).unwrap();
        let outgoing = sender.send_log().unwrap();
        let new = LogOffset(outgoing.extent.start)..LogOffset(outgoing.extent.end);

        let disk = Simulator::new(&Snapshot::new(), rng.u64(..), Promise::default());
        let replica = Replica::open(disk.store(), disk.attach(replica_options(rng))).unwrap();
        replica.append_raw(LogOffset(0), &old.bytes).unwrap();
        replica.acknowledge(replica.sync().unwrap()).unwrap();
        disk.state().image_one_in = 3;
        let resumed = AtomicUsize::new(0);
        let mut copy = |replica: &Replica| {
            let mut incoming = replica.receive_log(outgoing.extent).unwrap();
            resumed.fetch_add(usize::from(incoming.end() > new.start.0), Ordering::Relaxed);
            while incoming.end() < new.end.0 {
                copy_part(&outgoing, &mut incoming, rng.usize(..20_000));
            }
            incoming.finish(new.end.0).unwrap();
            replica.install_log(incoming, outgoing.seed.clone(), b"new".to_vec()).unwrap();
        };
        copy(&replica);
        disk.state().promise.run = 1;
        model.check(replica.store());
        disk.cut_power();
        drop(replica);

        for image in std::mem::take(&mut disk.state().images) {
            let (dir, during) = (restore(&image.files), &image.during);
            let path = dir.path().join("store");
            let replica = Replica::open(&path, quick()).unwrap();
            let is_new = StateFile::load(replica.store().disk()).unwrap().1.unwrap() == b"new";
            assert!(is_new || image.promise.run == 0, "during {during}");
            if !is_new {
                assert!(raw_from(&replica, LogOffset(0)) == old.bytes, "during {during}");
                copy(&replica);
            }
            assert!(raw_from(&replica, new.start) == raw_from(&sender, new.start), "during {during}");
            model.check(replica.store());
            drop(replica);
            assert_sound(&path);
            assert!(!snapshot(&path).keys().any(|path| path.to_string_lossy().contains("incoming-")));
            outcomes[usize::from(is_new)].fetch_add(1, Ordering::Relaxed);
        }
        assert!(resumed.into_inner() > 0, "no copy went on where it was");
    });
    println!("simulated power cuts that left the old log, and the new: {outcomes:?}");
    assert!(outcomes.into_iter().all(|count| count.into_inner() > 3));
}
