//! Background jobs, shared among threads. Run it with `cargo run --example worker`.

use std::error::Error;
use std::thread;
use std::time::Duration;

use uringlog::{ErrorKind, Message, Options, Start, Store, WorkOptions};

/// Turns each job in `words` into a message in `shouts`, until the store is closed. It can be killed at any instant.
pub fn work(store: &Store) -> uringlog::Result<()> {
    let queue =
        store.work_queue("shouters", "words", WorkOptions::default().lease(Duration::from_secs(2)))?;
    loop {
        let job = queue.claim()?;
        let decided = match str::from_utf8(job.body()).map(str::to_uppercase) {
            Ok(shout) => job.ack_with(&[Message::new("shouts", &shout)]),
            Err(error) => job.fail(error),
        };
        // `Conflict` means that the lease has ended, and another worker has taken the job.
        if decided.as_ref().is_err_and(|error| error.kind() != ErrorKind::Conflict) {
            return decided.map(drop);
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    let store = Store::open(dir.path(), Options::default())?;
    let start = |store: Store| thread::spawn(move || work(&store));
    let workers: Vec<_> = (0..4).map(|_| start(store.clone())).collect();
    for word in ["two", "coffees", "please"] {
        store.append(Message::new("words", word))?.wait()?;
    }
    let shouts = store.subscribe("shouts", Start::Earliest)?.into_iter().take(3).count();
    store.close()?;
    for worker in workers {
        let ended = worker.join().map_err(|_| "a worker panicked")?;
        assert_eq!(ended.map_err(|error| error.kind()), Err(ErrorKind::Closed));
    }
    println!("4 workers made {shouts} shouts");
    Ok(())
}
