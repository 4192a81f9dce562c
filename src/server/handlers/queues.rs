//! What the responses share that have a row for each queue.

use serde_json::{Value, json};

use super::response::Reply;
use crate::server::shared::{Shared, Work};
use crate::{QueueOffset, Start, Store};

/// One queue as the store has it.
#[derive(Debug)]
pub struct Examined {
    pub topic: String,
    pub queue: u32,
    pub start: u64,
    pub end: u64,
    /// The store time of the message before the offset that was asked about, or 0 if that is not there.
    pub store_ms: i64,
}

/// Examines queues, each at an offset or else at its end.
pub async fn examine(
    shared: &Shared,
    queues: Vec<(String, u32, Option<QueueOffset>)>,
) -> Reply<Vec<Examined>> {
    let examine_one = |store: &Store, (topic, queue, offset): (String, u32, Option<QueueOffset>)| {
        let mut reader = store.reader(&topic, queue, Start::Latest)?;
        let bounds = reader.bounds()?;
        let before = offset.unwrap_or(bounds.end).0.checked_sub(1).map(QueueOffset);
        let record =
            before.and_then(|at| reader.seek(Start::At(at)).and_then(|()| reader.try_next()).ok().flatten());
        let store_ms = record.map_or(0, |record| record.store_ms());
        Ok(Examined { topic, queue, start: bounds.start.0, end: bounds.end.0, store_ms })
    };
    let examine_all =
        move |store: &Store| queues.into_iter().map(|queue| examine_one(store, queue)).collect();
    Ok(shared.store.run(Work::Lookup, examine_all).await?)
}

/// A queue's full name.
pub fn name(shared: &Shared, topic: &str, queue: u32) -> Value {
    json!({ "brokerName": shared.identity.name, "queueId": queue, "topic": topic })
}

/// A table by topic and queue. RocketMQ writes one as an object whose keys are objects, which is no JSON.
pub fn by_queue(shared: &Shared, rows: impl Iterator<Item = (String, u32, Value)>) -> String {
    let rows: Vec<String> =
        rows.map(|(topic, queue, value)| format!("{}:{value}", name(shared, &topic, queue))).collect();
    format!("{{{}}}", rows.join(","))
}
