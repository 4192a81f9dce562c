//! A consumer group that goes on where it stopped. Run it with `cargo run --example consumer_group`.

use std::error::Error;
use std::path::Path;

use uringlog::{Message, Options, Start, Store};

/// One life of the consumer: it handles four messages, saves its position, and ends.
fn consume(dir: &Path) -> uringlog::Result<Vec<u64>> {
    let store = Store::open_read_only(dir, Options::default())?;
    let mut reader = store.group_reader("billing", "orders", 0, Start::Earliest)?;
    let handled = reader.next_batch(4, 1 << 20)?.iter().map(|record| record.queue_offset().0).collect();
    // Saving after the work means that a crash repeats messages, and skips none.
    store.save_position("billing", "orders", 0, reader.position())?;
    Ok(handled)
}

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    let store = Store::open(dir.path(), Options::default().segment_size(1 << 20))?;
    store.append_batch(&vec![Message::new("orders", "an order"); 6])?.wait()?;

    let lives = [consume(dir.path())?, consume(dir.path())?];
    println!("the first life handled {:?}, and the second {:?}", lives[0], lives[1]);
    assert_eq!(lives, [vec![0, 1, 2, 3], vec![4, 5]]);
    Ok(store.close()?)
}
