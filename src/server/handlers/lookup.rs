//! Offsets by end or by time, and messages by key or by id.

use std::ops::RangeInclusive;

use uringlog::{LogOffset, QueueOffset, Record, Start, Store, Transaction};

use super::codes::{request, status};
use super::frame::Frame;
use super::pull::MAX_BYTES;
use super::requests::{Refusal, Reply, Request, success};

/// RocketMQ's `maxMsgsNumBatch`.
const MAX_MATCHES: usize = 64;

pub async fn offset(request: &Request) -> Reply {
    let (topic, queue): (String, u32) = (request.field("topic")?, request.field("queueId")?);
    // The upper boundary is the last message at or before the time.
    let upper =
        request.frame.text("boundaryType").is_some_and(|boundary| boundary.eq_ignore_ascii_case("upper"));
    let start = match request.frame.code {
        request::MIN_OFFSET => Start::Earliest,
        request::MAX_OFFSET => Start::Latest,
        _ => Start::Time(request.field::<i64>("timestamp")?.saturating_add(upper.into())),
    };
    let pools = &request.node.pools;
    let pool = if matches!(start, Start::Time(_)) { &pools.lookups } else { &pools.reads };
    let found = request.node.on_store(pool, move |store| {
        let mut reader = store.reader(&topic, queue, start)?;
        Ok(QueueOffset(reader.position().0.saturating_sub(upper.into())).max(reader.bounds()?.start))
    });
    Ok(success().with("offset", found.await?))
}

pub async fn earliest_time(request: &Request) -> Reply {
    let (topic, queue): (String, u32) = (request.field("topic")?, request.field("queueId")?);
    let read_first = move |store: &Store| store.reader(&topic, queue, Start::Earliest)?.try_next();
    let first = request.node.on_store(&request.node.pools.lookups, read_first).await?;
    Ok(success().with("timestamp", first.map_or(-1, |record| record.store_ms())))
}

pub async fn by_key(request: &Request) -> Reply {
    let is_given = |name: &str| request.frame.text(name).filter(|value| !value.is_empty());
    if is_given("indexType").is_some_and(|kind| kind != "K" && kind != "U") || is_given("lastKey").is_some() {
        return Err(Refusal::unsupported(status::NOT_SUPPORTED, "a query by tag, or in pages,"));
    }
    let (topic, key): (String, String) = (request.field("topic")?, request.field("key")?);
    let times = request.field::<i64>("beginTimestamp")?..=request.field("endTimestamp")?;
    let limit = request.field::<usize>("maxNum")?.clamp(1, MAX_MATCHES);
    let _turn = request.room().await?;
    let found = request.node.on_store(&request.node.pools.lookups, move |store| {
        let mut body = Vec::new();
        for record in find_delivered(store, &topic, &key, times, limit)? {
            if !body.is_empty() && body.len() + record.as_bytes().len() > 8 * MAX_BYTES {
                break;
            }
            body.extend(record.as_bytes());
        }
        Ok((body, store.stats().dispatched))
    });
    let (body, indexed) = found.await?;
    let response = Frame::new(if body.is_empty() { status::QUERY_NOT_FOUND } else { status::SUCCESS });
    Ok(response
        .with("indexLastUpdateTimestamp", super::node::now_ms())
        .with("indexLastUpdatePhyoffset", indexed)
        .with_body(body))
}

/// The first `limit` matches that are not prepared messages.
///
/// A committed message is stored twice, and only its second copy is for consumers. So the store is asked for more
/// than `limit` only when prepared messages turn up, and never for more than twice the largest limit.
fn find_delivered(
    store: &Store,
    topic: &str,
    key: &str,
    times: RangeInclusive<i64>,
    limit: usize,
) -> uringlog::Result<Vec<Record>> {
    let mut asked = limit;
    loop {
        let mut records = store.find(topic, key, times.clone(), asked)?;
        let may_ask_for_more = records.len() == asked && asked < 2 * MAX_MATCHES;
        records.retain(|record| record.transaction() != Transaction::Prepared);
        if records.len() >= limit || !may_ask_for_more {
            records.truncate(limit);
            return Ok(records);
        }
        asked = (2 * asked).min(2 * MAX_MATCHES);
    }
}

pub async fn by_id(request: &Request) -> Reply {
    let offset = LogOffset(request.field("offset")?);
    let _turn = request.room().await?;
    let record = request.node.on_store(&request.node.pools.lookups, move |store| store.read(offset)).await?;
    if request.frame.text("topic").is_some_and(|topic| !topic.is_empty() && topic != record.topic()) {
        return Err(Refusal::error(format_args!("the message at {offset} is of another topic")));
    }
    Ok(success().with_body(record.as_bytes()))
}
