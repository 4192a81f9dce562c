//! A producer's decision on a prepared message: RocketMQ's EndTransactionProcessor.

use super::request::Request;
use super::response::{ErrorResponse, Reply, success};
use crate::LogOffset;
use crate::format::properties::UNIQ_KEY;
use crate::rocketmq::transactions;
use crate::server::shared::access::Right;
use crate::server::shared::{Shared, Work};
use crate::store::{commit_message, roll_back_message};

const UNDECIDED: u32 = 0;
const COMMIT: u32 = 8;
const ROLL_BACK: u32 = 12;

pub async fn end(shared: &Shared, request: &Request) -> Reply {
    let offset = LogOffset(request.field("commitLogOffset")?);
    let commits = match request.field("commitOrRollback")? {
        COMMIT => true,
        ROLL_BACK => false,
        UNDECIDED => return Ok(success()),
        other => return Err(ErrorResponse::system(format_args!("{other} is no decision"))),
    };
    let record = shared.store.run(Work::Read, move |store| store.read(offset)).await?;
    request.check_topic(record.topic(), Right::Publish)?;
    // If a power cut lost the prepared message, as some flush strategies allow, another may have its offset now.
    let is_another_message = match (record.property(UNIQ_KEY), request.frame.text("msgId")) {
        (Some(stored), Some(named)) => stored != named,
        _ => false,
    };
    if is_another_message
        || record.property(transactions::GROUP) != Some(&request.field::<String>("producerGroup")?)
    {
        return Err(ErrorResponse::system(format_args!(
            "the record at {offset} is not this producer's transaction"
        )));
    }
    // `Store::commit` and `Store::roll_back` would block this thread under back-pressure.
    let ticket = if !commits {
        shared.appender.append(&[roll_back_message(&record)]).await?
    } else if record.property(transactions::IS_PREPARED).is_some() {
        request.permit.reserve(record.as_bytes().len()).await;
        shared.appender.append_batch(&transactions::committed_copy(&record)).await?
    } else {
        // The library has prepared it, so it has no property to lose and needs no copy.
        shared.topics.uncover(record.topic(), record.queue());
        shared.appender.append(&[commit_message(&record)]).await?
    };
    shared.store.acknowledged(ticket).await?;
    Ok(success())
}
