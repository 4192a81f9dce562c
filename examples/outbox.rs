//! A transactional outbox: an event is delivered if, and only if, its database change was made.
//! Run it with `cargo run --example outbox`.

use std::collections::HashSet;
use std::error::Error;

use uringlog::{Message, Options, Start, Store};

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    let options = Options::default().segment_size(1 << 20);
    // Stands in for the orders in your database.
    let mut database: HashSet<&str> = HashSet::new();

    // First prepare the event, then change the database, then commit the event.
    // This program ends early: after the database has order 1, and before it has order 2.
    let store = Store::open(dir.path(), options.clone())?;
    store.prepare(Message::new("events", "order 1 was placed").key("1"))?.wait()?;
    database.insert("1");
    store.prepare(Message::new("events", "order 2 was placed").key("2"))?.wait()?;
    drop(store);

    // At the next start, the database settles what was left undecided.
    let store = Store::open(dir.path(), options)?;
    for event in store.undecided()? {
        let happened = event.keys().any(|order| database.contains(order));
        if happened { store.commit(event.offset()) } else { store.roll_back(event.offset()) }?.wait()?;
    }

    let delivered = store.reader("events", 0, Start::Earliest)?.next_batch(10, 1 << 20)?;
    let bodies: Vec<_> = delivered.iter().map(|event| String::from_utf8_lossy(event.body())).collect();
    println!("delivered: {bodies:?}");
    assert_eq!(bodies, ["order 1 was placed"]);
    Ok(store.close()?)
}
