//! Read, process and write, exactly once. Run it with `cargo run --example pipeline`.

use std::error::Error;

use uringlog::{Message, Options, Start, Store};

const GROUP: &str = "shouters";

/// Turns each message of `words` into one of `shouts`, until there is none left. It can be killed at any instant.
pub fn process(store: &Store) -> uringlog::Result<()> {
    let mut words = store.subscribe_group(GROUP, "words", Start::Earliest)?;
    while let Some(word) = words.try_next()? {
        let shout = word.body().to_ascii_uppercase();
        // A crash keeps the output and the new positions together, or neither. So the ticket need not be waited for.
        drop(store.append_atomic(&[Message::new("shouts", &shout)], &words.positions(GROUP))?);
    }
    store.flush()
}

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    let store = Store::open(dir.path(), Options::default())?;
    for word in ["two", "coffees"] {
        store.append(Message::new("words", word))?.wait()?;
        process(&store)?;
    }
    let shouts = store.reader("shouts", 0, Start::Earliest)?.next_batch(10, 1 << 20)?;
    println!("2 words made {} shouts", shouts.len());
    assert_eq!(shouts.len(), 2);
    Ok(store.close()?)
}
