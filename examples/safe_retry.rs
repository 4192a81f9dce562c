//! A retry that is stored once. Run it with `cargo run --example safe_retry`.

use std::error::Error;
use std::time::Duration;

use uringlog::{ErrorKind, Message, Options, Receipt, Store};

/// The number comes from the caller's own data, so it is the same after a restart.
fn send(store: &Store, payment: u64) -> uringlog::Result<Receipt> {
    let message = Message::new("payments", "12 euros").numbered("till-1", payment);
    loop {
        match store.append(message.clone())?.wait_timeout(Duration::from_micros(50)) {
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {}
            outcome => return outcome,
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    let store = Store::open(dir.path(), Options::default())?;
    let first = send(&store, 17)?;
    store.close()?;

    let store = Store::open(dir.path(), Options::default())?;
    assert_eq!(send(&store, 17)?, first);
    println!("the queue holds {} payment", store.queues()?[0].max_offset);
    Ok(store.close()?)
}
