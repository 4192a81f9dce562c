//! Damaged bytes anywhere in a store, and `repair`.

use std::fs;

use fastrand::Rng;
use tempfile::tempdir;

use super::model::assert_sound;
use super::support::*;
use crate::format::meta::{Envelope, VERSION};
use crate::fuzzing::exercise;
use crate::{ErrorKind, LogOffset, Message, QueueOffset, Receipt, Result, Start, Store};

/// Sixty messages of about 1 KiB in two queues, over five segments.
fn filled() -> (Snapshot, Vec<Receipt>) {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), tiny()).unwrap();
    let append = |at: u8| {
        store
            .append(Message::new("t", &[at + 1; 1000]).queue(u32::from(at) % 2).key("k"))
            .unwrap()
            .wait()
            .unwrap()
    };
    let receipts = (0..60).map(append).collect();
    store.save_position("g", "t", 1, QueueOffset(30)).unwrap();
    store.close().unwrap();
    (snapshot(dir.path()), receipts)
}

fn mutate(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let reach = bytes.len() / rng.choice([1, 1, 100]).unwrap();
    let at = rng.usize(..=reach);
    let end = bytes.len().min(at + rng.choice([1, 4, 8, 600]).unwrap());
    match rng.u8(..8) {
        0 => bytes.truncate(at),
        1 => bytes.extend([7; 9]),
        2 => bytes[at..end].fill(0),
        3 => bytes[at..end].fill(0xFF),
        4 => rng.fill(&mut bytes[at..end]),
        _ => bytes[at..end].iter_mut().take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
    }
}

#[test]
fn parsers_take_any_bytes() {
    let files = filled().0;
    let payloads = files.values().filter_map(|bytes| Some(Envelope::decode(bytes)?.payload));
    let seeds: Vec<&[u8]> =
        files.values().map(|bytes| &bytes[..bytes.len().min(1300)]).chain(payloads).collect();
    for_seeds("URINGLOG_PARSER_RUNS", 300, |rng| {
        for mut bytes in seeds.iter().map(|bytes| bytes.to_vec()) {
            (0..rng.u8(..4)).for_each(|_| mutate(&mut bytes, rng));
            exercise(&bytes);
        }
    });
}

/// The first body byte of each message, by queue and by key, which must agree.
fn served(store: &Store) -> Result<Vec<u8>> {
    let mut by_queue = Vec::new();
    for queue in 0..2 {
        let mut reader = store.reader("t", queue, Start::Earliest)?;
        while let Some(record) = reader.try_next()? {
            assert!(record.body() == [(record.queue_offset().0 * 2 + u64::from(queue) + 1) as u8; 1000]);
            by_queue.push(record.body()[0]);
        }
    }
    by_queue.sort_unstable();
    assert_eq!(
        store.find("t", "k", .., 999)?.iter().map(|record| record.body()[0]).collect::<Vec<_>>(),
        by_queue
    );
    Ok(by_queue)
}

#[test]
fn any_damage_is_harmless_or_reported_and_repair_keeps_every_intact_record() {
    let (files, receipts) = filled();
    for_seeds("URINGLOG_DAMAGE_RUNS", 120, |rng| {
        let mut damaged = files.clone();
        // Without both copies of the state, a store knows only what a broker's would.
        let paths: Vec<_> = files.keys().filter(|path| !path.ends_with("uringlog.state.0")).collect();
        for _ in 0..rng.u8(1..4) {
            let in_log = rng.bool();
            let path = *rng
                .choice(
                    paths.iter().filter(|path| path.starts_with("commitlog") == in_log).collect::<Vec<_>>(),
                )
                .unwrap();
            mutate(damaged.get_mut(path).unwrap(), rng);
        }
        let is_intact = |receipt: &Receipt| {
            let (path, at) =
                (segment_path("".as_ref(), receipt.offset.0), (receipt.offset.0 % SEGMENT) as usize);
            let span = at..at + (receipt.end.0 - receipt.offset.0) as usize;
            damaged[&path].get(span.clone()) == files[&path].get(span)
        };
        let intact: Vec<u8> =
            (1..).zip(&receipts).filter(|(_, receipt)| is_intact(receipt)).map(|(byte, _)| byte).collect();

        let dir = restore(&damaged);
        let plan = Store::plan_repair(dir.path(), tiny()).unwrap();
        assert!(snapshot(dir.path()) == damaged && (intact.len() == 60 || !plan.lost_log.is_empty()));
        for open in [Store::open_read_only, Store::open] {
            match open(dir.path(), tiny()).and_then(|store| served(&store)) {
                Ok(served) => assert_eq!(served.len(), 60),
                Err(error) => {
                    assert!(error.kind() == ErrorKind::Damaged && !plan.problems.is_empty(), "{error}")
                }
            }
        }
        Store::repair(dir.path(), tiny()).unwrap();
        assert_sound(dir.path());
        let store = Store::open(dir.path(), tiny()).unwrap();
        assert_eq!(served(&store).unwrap(), intact);
        assert_eq!(bodies(&store).iter().map(|body| body[0]).collect::<Vec<_>>(), intact);
    });
}

#[test]
fn repair_lists_what_is_lost_and_quarantines_it() {
    let (files, receipts) = filled();
    let dir = restore(&files);
    for victim in [receipts[4], receipts[59]] {
        overwrite(&segment_path(dir.path(), victim.offset.0), victim.offset.0 % SEGMENT + 200, b"rot");
    }
    fs::remove_file(segment_path(dir.path(), 2 * SEGMENT)).unwrap();

    let repair = Store::repair(dir.path(), tiny()).unwrap();
    let missing = LogOffset(2 * SEGMENT)..LogOffset(3 * SEGMENT);
    assert_eq!(
        repair.lost_log,
        [receipts[4].offset..receipts[4].end, missing, receipts[59].offset..receipts[59].end]
    );
    let lost: Vec<_> = repair
        .lost_messages
        .iter()
        .map(|(_, queue, offsets)| (*queue, offsets.start.0..offsets.end.0))
        .collect();
    assert_eq!(lost, [(0, 2..3), (0, 14..21), (1, 14..21), (1, 29..30)]);
    let kept =
        fs::read(repair.quarantine.unwrap().join(format!("log-{:020}", receipts[4].offset.0))).unwrap();
    assert_eq!((kept.len() as u64, &kept[200..203]), (receipts[4].end.0 - receipts[4].offset.0, &b"rot"[..]));
    assert!(Store::repair(dir.path(), tiny()).unwrap().quarantine.is_none());

    let store = Store::open(dir.path(), tiny().retention_age(std::time::Duration::from_secs(3600))).unwrap();
    assert_eq!(
        store.reader("t", 0, Start::At(QueueOffset(15))).unwrap().try_next().unwrap().unwrap().offset(),
        receipts[42].offset
    );
    assert_eq!(store.read(receipts[4].offset).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(
        (store.position("g", "t", 1).unwrap(), put(&store, "new").queue_offset.unwrap().0),
        (Some(QueueOffset(29)), 30)
    );
    assert_eq!(Store::repair(dir.path(), tiny()).unwrap_err().kind(), ErrorKind::Locked);
}

#[test]
fn a_store_of_a_newer_version_is_refused_untouched() {
    for name in ["uringlog.state.1", "uringlog.catalog.0", "uringlog.tables.0"] {
        let mut files = filled().0;
        files.insert(
            name.into(),
            Envelope { version: VERSION + 1, sequence: 99, payload: b"unknown" }.encode(),
        );
        let dir = restore(&files);
        let errors = [
            Store::open(dir.path(), tiny()).err(),
            Store::open_read_only(dir.path(), tiny()).err(),
            Store::repair(dir.path(), tiny()).err(),
        ];
        assert!(errors.iter().all(|error| {
            error
                .as_ref()
                .is_some_and(|it| it.kind() == ErrorKind::Unsupported && it.to_string().contains("version 4"))
        }));
        assert!(snapshot(dir.path()) == files);
    }
}
