//! Storing a file's lines from a tokio-uring runtime. Run it with `cargo run --example tokio_uring`.
//!
//! The store has rings and threads of its own, so a busy task here delays no sync.

use std::error::Error;

use tokio_uring::Runtime;
use tokio_uring::fs::File;
use uringlog::{Message, Options, Store};

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    std::fs::write(dir.path().join("orders.txt"), "two coffees\none tea\n")?;
    let store = Store::open(dir.path().join("store"), Options::default().segment_size(1 << 20))?;

    // Unlike `tokio_uring::start`, this gives an error where io_uring is blocked.
    let receipt = Runtime::new(&tokio_uring::builder())?.block_on(async {
        let file = File::open(dir.path().join("orders.txt")).await?;
        let (read, buffer) = file.read_at(Vec::with_capacity(4096), 0).await;
        let lines = str::from_utf8(&buffer[..read?])?.lines();
        let batch: Vec<Message<'_>> = lines.map(|line| Message::new("orders", line)).collect();
        // This blocks only under back-pressure. examples/tokio.rs shows how never to block.
        Ok::<_, Box<dyn Error>>(store.append_batch(&batch)?.await?)
    })?;
    println!("durable up to log offset {}", receipt.end);
    assert_eq!(store.read(receipt.offset)?.body(), b"two coffees");
    Ok(store.close()?)
}
