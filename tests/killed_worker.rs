//! The worker of the examples, killed and restarted.

#[path = "../examples/worker.rs"]
#[allow(dead_code, reason = "the example's own `main` is not needed")]
mod worker;

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use uringlog::{Message, Options, Start, Store};

const STORE: &str = "URINGLOG_WORKER_STORE";
const WORDS: u64 = 3000;

fn shouts(store: &Store) -> u64 {
    store.reader("shouts", 0, Start::Latest).unwrap().position().0
}

#[test]
fn fifteen_kills_of_four_workers_neither_repeat_nor_lose_a_job() {
    let options = Options::default().segment_size(64 << 10);
    // The test runs itself as the process to kill.
    if let Some(dir) = env::var_os(STORE) {
        let store = Store::open(dir, options).unwrap();
        return thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| worker::work(&store)))));
    }
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path(), options.clone()).unwrap();
    for number in 0..WORDS {
        drop(store.append(Message::new("words", &format!("w{number}"))).unwrap());
    }
    store.close().unwrap();

    let beside = || Store::open_read_only(dir.path(), options.clone()).unwrap();
    let mut were_in_hand = 0;
    for round in 0..=15 {
        let watched = beside();
        let target = if round == 15 { WORDS } else { WORDS.min(shouts(&watched) + fastrand::u64(1..150)) };
        let mut child = Command::new(env::current_exe().unwrap());
        let mut child = child.env(STORE, dir.path()).stdout(Stdio::null()).spawn().unwrap();
        let began = Instant::now();
        while shouts(&watched) < target && began.elapsed() < Duration::from_secs(60) {
            thread::sleep(Duration::from_millis(1));
        }
        child.kill().unwrap();
        child.wait().unwrap();
        were_in_hand += beside().work_queues().unwrap()[0].claimed;
    }
    assert!(were_in_hand > 0, "no kill has met a job in hand");

    let store = Store::open(dir.path(), options).unwrap();
    let found =
        store.reader("shouts", 0, Start::Earliest).unwrap().next_batch(usize::MAX, usize::MAX).unwrap();
    let mut numbers: Vec<u64> =
        found.iter().map(|it| str::from_utf8(&it.body()[1..]).unwrap().parse().unwrap()).collect();
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..WORDS));
    let left = &store.work_queues().unwrap()[0];
    assert_eq!((left.ready, left.claimed, left.delayed, left.dead), (0, 0, 0, 0));
}
