//! Blocking threads: four produce, and one tails the queue. Run it with `cargo run --example threads`.

use std::error::Error;
use std::thread;

use uringlog::{Message, Options, Start, Store};

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    let store = Store::open(dir.path(), Options::default().segment_size(1 << 20))?;

    let producers = [0, 1, 2, 3].map(|id: u32| {
        let store = store.clone();
        thread::spawn(move || -> uringlog::Result<()> {
            for number in 0..25 {
                // Threads that wait at the same time share one sync.
                store.append(Message::new("orders", &format!("order {number} from {id}")))?.wait()?;
            }
            Ok(())
        })
    });

    let mut reader = store.reader("orders", 0, Start::Earliest)?;
    for _ in 0..100 {
        let record = reader.next_blocking()?;
        println!("{}: {}", record.queue_offset(), String::from_utf8_lossy(record.body()));
    }
    for producer in producers {
        producer.join().map_err(|_| "a producer panicked")??;
    }
    Ok(store.close()?)
}
