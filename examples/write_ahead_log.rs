//! A write-ahead log for a counter. Run it with `cargo run --example write_ahead_log`.

use std::error::Error;

use uringlog::{LogOffset, Message, Options, Store};

/// What a real program would write to a file of its own from time to time.
#[derive(Clone, Copy, Default)]
struct Snapshot {
    total: i64,
    /// The end of the last change that `total` includes.
    applied: LogOffset,
}

fn add(store: &Store, state: &mut Snapshot, amount: i64) -> uringlog::Result<()> {
    // The change is durable before it is applied.
    state.applied = store.append(Message::new("changes", &amount.to_be_bytes()))?.wait()?.end;
    state.total += amount;
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    let store = Store::open(dir.path(), Options::default())?;
    let mut state = Snapshot::default();
    add(&store, &mut state, 40)?;
    let snapshot = state;
    store.trim_before(snapshot.applied)?;
    add(&store, &mut state, 2)?;
    store.close()?;

    // After a restart or a crash, replay what the snapshot lacks.
    let store = Store::open(dir.path(), Options::default())?;
    let mut total = snapshot.total;
    for record in store.scan(snapshot.applied) {
        total += i64::from_be_bytes(record?.body().try_into()?);
    }
    println!("the total after the replay is {total}");
    assert_eq!(total, 42);
    Ok(store.close()?)
}
