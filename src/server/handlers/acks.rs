//! What a client does with a popped message: acknowledging it, and changing how long it stays invisible.
//!
//! Invariant: a handle changes something only if its group, queue, offset, token and end are those of the present lease.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::pop::{invisible_time, lease_fields};
use super::request::Request;
use super::response::{ErrorResponse, Reply, success};
use crate::ErrorKind;
use crate::format::broker_topics::RETRY_PREFIX;
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::lenient::Lenient;
use crate::server::shared::access::Right;
use crate::server::shared::{ServeError, Shared};
use crate::store::jobs::{Handle, own_topic};

/// The most messages that one request may acknowledge.
const MAX_BATCH: usize = 4096;

pub async fn ack(shared: &Shared, request: &Request) -> Reply {
    settle(shared, request, vec![parse_handle(request)?], None).await?;
    Ok(success())
}

/// The response has the parts of a new handle, and the old one is stale from then on.
pub async fn change_invisible_time(shared: &Shared, request: &Request) -> Reply {
    let (group, handle) = parse_handle(request)?;
    let (token, invisible_ms) = (handle.token, invisible_time(request, 0)?);
    let until_ms = shared.now_ms() + invisible_ms;
    settle(shared, request, vec![(group, handle)], Some(until_ms)).await?;
    Ok(lease_fields(success(), until_ms, invisible_ms, token))
}

/// If some handles are stale, it gives an error, and the others count all the same.
pub async fn ack_batch(shared: &Shared, request: &Request) -> Reply {
    let body = request.json_body()?;
    let mut handles = Vec::new();
    for ack in body.member("acks").as_array().into_iter().flatten() {
        add_handles(ack, &mut handles).ok_or_else(|| {
            ErrorResponse::system(format_args!(
                "an acknowledgement is malformed, or there are more than {MAX_BATCH}"
            ))
        })?;
    }
    if handles.is_empty() {
        return Err(ErrorResponse::new(status::NO_MESSAGE, "the batch acknowledges nothing"));
    }
    settle(shared, request, handles, None).await?;
    Ok(success())
}

async fn settle(
    shared: &Shared,
    request: &Request,
    handles: Vec<(String, Handle)>,
    until_ms: Option<i64>,
) -> Reply<()> {
    for (group, handle) in &handles {
        request.check_group(group)?;
        request.check_topic(own_topic(group, &handle.topic), Right::Subscribe)?;
    }
    shared.jobs.settle(handles, until_ms).await.map_err(|error| match &error {
        ServeError::Store(cause) if cause.kind() == ErrorKind::Conflict => {
            ErrorResponse::new(status::NO_MESSAGE, error)
        }
        _ => error.into(),
    })
}

/// The group and the handle in a request's header.
fn parse_handle(request: &Request) -> Reply<(String, Handle)> {
    let extra: String = request.field("extraInfo")?;
    // It begins with an offset, the pop time, the invisible time and the token.
    let number = |at: usize| extra.split(' ').nth(at)?.parse::<i64>().ok();
    let lease = || Some((number(1)?.checked_add(number(2)?)?, u32::try_from(number(3)?).ok()?));
    let (until_ms, token) =
        lease().ok_or_else(|| ErrorResponse::system("the field extraInfo is no handle"))?;
    let (topic, queue, offset) =
        (request.field("topic")?, request.field("queueId")?, request.field("offset")?);
    Ok((request.field("consumerGroup")?, Handle { topic, queue, offset, token, until_ms }))
}

/// Adds the handles of one entry in a batch, which has a bit for each offset from its first on.
fn add_handles(ack: &Value, handles: &mut Vec<(String, Handle)>) -> Option<()> {
    let (group, topic): (String, String) = (ack.field("c")?, ack.field("t")?);
    let topic = match ack.field::<String>("r")?.as_str() {
        "0" => topic,
        "1" => format!("{RETRY_PREFIX}{group}_{topic}"),
        "2" => format!("{RETRY_PREFIX}{group}+{topic}"),
        _ => return None,
    };
    let until_ms = ack.field::<i64>("pt")?.checked_add(ack.field("it")?)?;
    let first =
        Handle { topic, queue: ack.field("q")?, offset: ack.field("so")?, token: ack.field("rq")?, until_ms };
    // Each version of fastjson has its own way of writing bytes.
    let bits: Vec<u8> = match ack.member("b") {
        Value::Array(bytes) => bytes.iter().map(|byte| Some(byte.as_i64()? as u8)).collect::<Option<_>>()?,
        text => BASE64_STANDARD.decode(text.as_str()?).ok()?,
    };
    for bit in (0..8 * bits.len()).filter(|bit| bits[bit / 8] >> (bit % 8) & 1 == 1) {
        if handles.len() == MAX_BATCH
            || group.len() + first.topic.len() > 2 * crate::format::names::MAX_RETRY_TOPIC
        {
            return None;
        }
        handles
            .push((group.clone(), Handle { offset: first.offset.checked_add(bit as u64)?, ..first.clone() }));
    }
    Some(())
}
