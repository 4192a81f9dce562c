//! A tokio service: many tasks append, and one follows the topic. Run it with `cargo run --example tokio`.

use std::error::Error;

use futures_lite::StreamExt;
use tokio::task::JoinSet;
use uringlog::{Message, Options, Receipt, Start, Store};

/// The first `await` is for room in the log, and the second for the acknowledgement.
async fn send(store: Store, number: u32) -> uringlog::Result<Receipt> {
    let body = format!("order {number}");
    store.append_async(Message::new("orders", &body).queue(number % 4)).await?.await
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let dir = tempfile::tempdir()?;
    let store = Store::open(dir.path(), Options::default())?;

    let producers: JoinSet<_> = (0..100).map(|number| send(store.clone(), number)).collect();
    let mut orders = store.subscribe_group("billing", "orders", Start::Earliest)?;
    for _ in 0..100 {
        let Some(record) = orders.next().await.transpose()? else { break };
        println!("queue {}: {}", record.queue(), String::from_utf8_lossy(record.body()));
    }
    store.append_atomic_async(&[], &orders.positions("billing")).await?.await?;

    producers.join_all().await.into_iter().try_for_each(|receipt| receipt.map(drop))?;
    println!("100 messages took {} syncs", store.stats().syncs);
    Ok(store.close_async().await?)
}
