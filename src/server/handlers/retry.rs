//! Send-backs, by which a consumer returns a message that it has failed on.

use super::request::Request;
use super::response::{ErrorResponse, Reply, success};
use crate::format::origin;
use crate::format::properties::{ORIGIN_ID, RETRY_TOPIC};
use crate::rocketmq::OwnedBatch;
use crate::rocketmq::topics::is_system;
use crate::server::shared::{Shared, Work, retries};
use crate::{LogOffset, Transaction};

/// Copies the message to the group's retry or dead-letter topic. The consumer moves on only if this succeeds.
pub async fn send_back(shared: &Shared, request: &Request) -> Reply {
    let group: String = request.field("group")?;
    let offset = LogOffset(request.field("offset")?);
    let copy_guard = request.session.message_copy.lock().await;
    if request.peer().is_gone() {
        return Err(ErrorResponse::system("the connection is closed"));
    }
    let record = shared.store.run(Work::Read, move |store| store.read(offset)).await?;
    let is_for_consumers = matches!(record.transaction(), Transaction::None | Transaction::Committed(_));
    if !is_for_consumers || is_system(record.topic()) {
        return Err(ErrorResponse::system(format_args!("the record at {offset} was never delivered")));
    }
    request.check_record(&record)?;
    request.permit.reserve(record.as_bytes().len()).await;
    let mut copy = OwnedBatch::copy_of(record.view());
    for message in &mut copy.messages {
        if !origin::holds_failures(record.topic()) {
            // If it has these, they tell of an earlier life, from which a consumer has forwarded it.
            message.remove_properties(|name| [RETRY_TOPIC, ORIGIN_ID].contains(&name));
        }
        message.set_property_if_absent(RETRY_TOPIC, record.topic());
        message.set_property_if_absent(ORIGIN_ID, record.id());
    }
    copy.redeliveries = copy.redeliveries.saturating_add(1);
    let level = request.field("delayLevel")?;
    let max_retries = request.optional("maxReconsumeTimes");
    retries::redirect(
        &shared.topics,
        &shared.retry_delays,
        &mut copy,
        &group,
        level,
        max_retries,
        shared.now_ms(),
    )?;
    let ticket = shared.appender.append_batch(&copy).await?;
    drop(copy);
    drop(copy_guard);
    shared.store.acknowledged(ticket).await?;
    shared.traffic.add_sent_back(record.property(RETRY_TOPIC).unwrap_or(record.topic()), &group);
    Ok(success())
}
