//! Reading and updating a consumer group's position in a queue.

use super::request::Request;
use super::response::{Reply, success};
use crate::QueueOffset;
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::frame::Frame;
use crate::server::shared::Shared;
use crate::server::shared::groups::GroupQueue;

pub async fn query(shared: &Shared, request: &Request) -> Reply {
    let key = group_queue(request)?;
    let starts_if_young = request.optional("setZeroIfNotFound").unwrap_or(true);
    // Only the updates that came earlier must be done. Later ones need not wait for the disk.
    drop(request.session.position_order.lock().await);
    let position = shared.positions.look_up(key, starts_if_young).await?;
    Ok(match position {
        Some(position) => success().with("offset", position),
        None => Frame::new(status::QUERY_NOT_FOUND),
    })
}

/// A pull that carries a position has the same fields, and calls this too.
pub async fn update(shared: &Shared, request: &Request) -> Reply {
    let key = group_queue(request)?;
    let position = QueueOffset(request.field("commitOffset")?);
    let _in_order = request.session.position_order.lock().await;
    shared.positions.update(key, position).await?;
    Ok(success())
}

fn group_queue(request: &Request) -> Reply<GroupQueue> {
    Ok(GroupQueue {
        group: request.field("consumerGroup")?,
        topic: request.field("topic")?,
        queue: request.field("queueId")?,
    })
}
