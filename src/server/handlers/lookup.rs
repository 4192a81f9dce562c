//! Offsets by end or by time, and messages by key or by id.

use super::request::Request;
use super::response::{ErrorResponse, Reply, success};
use crate::rocketmq::remoting::codes::request::{MAX_OFFSET, MIN_OFFSET};
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::frame::Frame;
use crate::server::shared::{Shared, Work};
use crate::{LogOffset, QueueOffset, Record, Start, Store};

/// RocketMQ's `maxMsgsNumBatch`.
const MAX_MATCHES: usize = 64;
/// The bytes of messages in the response to a query by key. A longer message is still returned, alone.
const MAX_MATCH_BYTES: usize = 8 << 20;

/// A queue's first offset, its end, or its offset at a time.
pub async fn offset(shared: &Shared, request: &Request) -> Reply {
    let topic: String = request.field("topic")?;
    let queue: u32 = request.field("queueId")?;
    // The upper boundary is the last message at or before the time: the one before the first that is later.
    let is_upper =
        request.frame.text("boundaryType").is_some_and(|boundary| boundary.eq_ignore_ascii_case("upper"));
    let (start, work) = match request.frame.code {
        MIN_OFFSET => (Start::Earliest, Work::Read),
        MAX_OFFSET => (Start::Latest, Work::Read),
        _ => {
            let time: i64 = request.field("timestamp")?;
            (Start::Time(time.saturating_add(is_upper.into())), Work::Lookup)
        }
    };
    let find = move |store: &Store| {
        let mut reader = store.reader(&topic, queue, start)?;
        let offset = QueueOffset(reader.position().0.saturating_sub(is_upper.into()));
        Ok(offset.max(reader.bounds()?.start))
    };
    let offset = shared.store.run(work, find).await?;
    Ok(success().with("offset", offset))
}

/// The store time of a queue's first message, or -1 if it has none.
pub async fn earliest_time(shared: &Shared, request: &Request) -> Reply {
    let topic: String = request.field("topic")?;
    let queue: u32 = request.field("queueId")?;
    let read_first = move |store: &Store| store.reader(&topic, queue, Start::Earliest)?.try_next();
    let first = shared.store.run(Work::Lookup, read_first).await?;
    Ok(success().with("timestamp", first.map_or(-1, |record| record.store_ms())))
}

/// The newest matches. A committed message is stored twice, and only its second copy is for consumers.
pub async fn by_key(shared: &Shared, request: &Request) -> Reply {
    let given = |name: &str| request.frame.text(name).filter(|value| !value.is_empty());
    // `K` stands for a key, and `U` for the unique key.
    if given("indexType").is_some_and(|kind| kind != "K" && kind != "U") || given("lastKey").is_some() {
        return Err(ErrorResponse::unsupported(status::NOT_SUPPORTED, "a query by tag, or in pages,"));
    }
    let topic: String = request.field("topic")?;
    let key: String = request.field("key")?;
    let times = request.field::<i64>("beginTimestamp")?..=request.field("endTimestamp")?;
    let limit = request.field::<usize>("maxNum")?.clamp(1, MAX_MATCHES);
    let _turn = request.take_turn().await?;
    let find = move |store: &Store| {
        Ok((store.find_delivered(&topic, &key, times, limit)?, store.stats().dispatched))
    };
    let (records, indexed) = shared.store.run(Work::Lookup, find).await?;
    let mut matches: Vec<Record> = Vec::new();
    let mut len = 0;
    for record in records.into_iter().filter(|record| request.denied_topic(record).is_none()) {
        len += record.as_bytes().len();
        if !matches.is_empty() && len > MAX_MATCH_BYTES {
            break;
        }
        matches.push(record);
    }
    // As a broker's, they are in the order of the log.
    matches.reverse();
    let body = request.body_of(&matches).await;
    let code = if body.is_empty() { status::QUERY_NOT_FOUND } else { status::SUCCESS };
    Ok(Frame::new(code)
        .with("indexLastUpdateTimestamp", shared.now_ms())
        .with("indexLastUpdatePhyoffset", indexed)
        .with_body(body))
}

/// The client has taken the log offset out of the message's id.
pub async fn by_id(shared: &Shared, request: &Request) -> Reply {
    let offset = LogOffset(request.field("offset")?);
    let _turn = request.take_turn().await?;
    let record = shared.store.run(Work::Lookup, move |store| store.read(offset)).await?;
    request.check_record(&record)?;
    if request.frame.text("topic").is_some_and(|topic| !topic.is_empty() && topic != record.topic()) {
        return Err(ErrorResponse::system(format_args!("the message at {offset} is of another topic")));
    }
    Ok(success().with_body(request.body_of(&[record]).await))
}
