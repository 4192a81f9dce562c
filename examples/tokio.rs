//! Producers and a consumer as tokio tasks. Run it with `cargo run --example tokio`.

use std::error::Error;

use tokio::task::{JoinSet, spawn_blocking};
use uringlog::{Message, Options, Receipt, Start, Store};

/// The first `await` is for room in the log, and the second for the acknowledgement.
async fn send(store: Store, body: String) -> uringlog::Result<Receipt> {
    store.append_async(Message::new("orders", &body)).await?.await
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let dir = tempfile::tempdir()?;
    let store = Store::open(dir.path(), Options::default().segment_size(1 << 20))?;

    let producers: JoinSet<_> =
        (0..100).map(|number| send(store.clone(), format!("order {number}"))).collect();
    let mut reader = store.reader("orders", 0, Start::Earliest)?;
    for _ in 0..100 {
        let record = reader.next_async().await?;
        println!("{}: {}", record.queue_offset(), String::from_utf8_lossy(record.body()));
    }
    producers.join_all().await.into_iter().try_for_each(|receipt| receipt.map(drop))?;
    println!("100 messages took {} syncs", store.stats().syncs);
    // Closing waits for the disk.
    Ok(spawn_blocking(move || store.close()).await??)
}
