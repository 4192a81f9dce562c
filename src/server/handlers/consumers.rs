//! The requests that an operator's tool has the server pass on to one consumer.

use super::request::Request;
use super::response::{ErrorResponse, Reply};
use crate::MessageId;
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::frame::Frame;
use crate::server::net::ConnectionId;
use crate::server::shared::{Shared, Work};

/// Asks a consumer for its settings, its queues and its threads.
pub async fn status(shared: &Shared, request: &Request) -> Reply {
    let wants_threads: bool = request.optional("jstackEnable").unwrap_or(false);
    call(
        shared,
        request,
        find(shared, request)?,
        Frame::new(request.frame.code).with("jstackEnable", wants_threads),
    )
    .await
}

/// Has a consumer handle one message again, whatever its position.
pub async fn deliver(shared: &Shared, request: &Request) -> Reply {
    let connection = find(shared, request)?;
    let id: MessageId = request.field::<String>("msgId")?.parse().map_err(ErrorResponse::system)?;
    let _copy_guard = request.session.message_copy.lock().await;
    let record = shared.store.run(Work::Lookup, move |store| store.read(id.offset())).await?;
    request.check_record(&record)?;
    let group: String = request.field("consumerGroup")?;
    let signer = shared.groups.consumer(connection, &group).map(|consumer| consumer.signer.clone());
    if !signer.is_some_and(|signer| {
        signer.is_none_or(|it| it.may(|account| account.denied_topic(&record).is_none()))
    }) {
        let remark = format!("that consumer may not read this message of topic {}", record.topic());
        return Err(ErrorResponse::new(status::NO_PERMISSION, remark));
    }
    let order = Frame::new(request.frame.code).with("msgId", id).with("brokerName", &shared.identity.name);
    call(shared, request, connection, order.with("topic", record.topic()).with_body(record.as_bytes())).await
}

fn find(shared: &Shared, request: &Request) -> Reply<ConnectionId> {
    let group: String = request.field("consumerGroup")?;
    let client: String = request.field("clientId")?;
    let is_it =
        |&connection: &ConnectionId| shared.groups.client(connection).is_some_and(|it| it.id == client);
    let found = shared.groups.members().connections(&group).into_iter().rfind(is_it);
    found.ok_or_else(|| {
        ErrorResponse::system(format_args!("consumer {client} of group {group} is not online"))
    })
}

/// Only the fields that the consumer needs go along, and so no signature.
async fn call(shared: &Shared, request: &Request, connection: ConnectionId, order: Frame) -> Reply {
    let client: String = request.field("clientId")?;
    let order =
        order.with("consumerGroup", request.field::<String>("consumerGroup")?).with("clientId", &client);
    let called = async { shared.calls.call(&*shared.peers.get(connection)?, order).await };
    match shared.stopping.run_until_cancelled(called).await.flatten() {
        Some(Frame { code, remark, body, .. }) => Ok(Frame { remark, body, ..Frame::new(code) }),
        None => Err(ErrorResponse::new(
            status::CONSUMER_TIMEOUT,
            format_args!("consumer {client} has not answered"),
        )),
    }
}
