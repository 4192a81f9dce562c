//! The pipeline of the examples, killed and restarted.

#[path = "../examples/pipeline.rs"]
#[allow(dead_code, reason = "the example's own `main` is not needed")]
mod pipeline;

use std::process::{Command, Stdio};
use std::{env, thread};

use uringlog::{Flush, Message, Options, Start, Store};

const STORE: &str = "URINGLOG_PIPELINE_STORE";
const WORDS: u64 = 4000;

fn shouts(store: &Store) -> u64 {
    store.reader("shouts", 0, Start::Latest).unwrap().position().0
}

#[test]
fn fifteen_kills_neither_repeat_nor_lose_an_output() {
    let options = Options::default().segment_size(64 << 10);
    // The test runs itself as the process to kill. A sync for each append keeps that from finishing first.
    if let Some(dir) = env::var_os(STORE) {
        return pipeline::process(&Store::open(dir, options.flush(Flush::PerAppend)).unwrap()).unwrap();
    }
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path(), options.clone()).unwrap();
    for number in 0..WORDS {
        drop(store.append(Message::new("words", &format!("w{number}")).queue(number as u32 % 3)).unwrap());
    }
    store.close().unwrap();

    let beside = || Store::open_read_only(dir.path(), options.clone()).unwrap();
    for _ in 0..15 {
        let watched = beside();
        let target = WORDS.min(shouts(&watched) + fastrand::u64(1..200));
        let mut child = Command::new(env::current_exe().unwrap());
        let mut child = child.env(STORE, dir.path()).stdout(Stdio::null()).spawn().unwrap();
        while shouts(&watched) < target && child.try_wait().unwrap().is_none() {
            thread::yield_now();
        }
        child.kill().unwrap();
        child.wait().unwrap();
    }
    assert!(shouts(&beside()) >= 15);

    let store = Store::open(dir.path(), options.clone()).unwrap();
    pipeline::process(&store).unwrap();
    let found =
        store.reader("shouts", 0, Start::Earliest).unwrap().next_batch(usize::MAX, usize::MAX).unwrap();
    let mut numbers: Vec<u64> =
        found.iter().map(|it| str::from_utf8(&it.body()[1..]).unwrap().parse().unwrap()).collect();
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..WORDS));
}
