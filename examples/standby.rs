//! A warm standby that copies a store's log, and then takes over. Run it with `cargo run --example standby`.
//!
//! The two would be on different machines, with your own transport between `read_raw` and `append_raw`.

use std::error::Error;

use uringlog::{Message, Options, QueueOffset, Replica, Start, Store};

/// Copies all that the standby lacks.
fn catch_up(primary: &Store, standby: &Replica) -> uringlog::Result<()> {
    loop {
        let raw = primary.read_raw(standby.end(), 1 << 20)?;
        if raw.bytes.is_empty() {
            // The primary gives only what it has acknowledged, so none of it will have to be truncated.
            return standby.acknowledge(standby.sync()?);
        }
        standby.append_raw(standby.end(), &raw.bytes)?;
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    let standby_dir = dir.path().join("standby");
    let primary = Store::open(dir.path().join("primary"), Options::default())?;
    primary.append(Message::new("orders", "one tea"))?.wait()?;

    // A backup starts the standby off, since retention may have deleted the start of the log.
    primary.backup(&standby_dir, |_, _| {})?;
    let standby = Replica::open(&standby_dir, Options::default())?;
    primary.append(Message::new("orders", "two coffees"))?.wait()?;
    primary.save_position("kitchen", "orders", 0, QueueOffset(1))?;
    catch_up(&primary, &standby)?;

    primary.close()?;
    standby.store().close()?;
    Replica::detach(&standby_dir, Options::default())?;
    let store = Store::open(&standby_dir, Options::default())?;
    let next = store.group_reader("kitchen", "orders", 0, Start::Earliest)?.next_blocking()?;
    println!("the kitchen goes on with {}", String::from_utf8_lossy(next.body()));
    Ok(store.close()?)
}
