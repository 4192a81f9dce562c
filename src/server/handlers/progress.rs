//! A group's progress as operators see it, and moving a group.

use std::collections::BTreeSet;

use serde_json::json;

use super::queues::{self, by_queue, examine};
use super::request::Request;
use super::response::{ErrorResponse, Reply, success};
use crate::rocketmq::remoting::codes::request::RESET_CLIENT;
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::frame::{Frame, Language};
use crate::server::shared::access::Right;
use crate::server::shared::groups::GroupQueue;
use crate::server::shared::traffic::{Flow, Measure, Period};
use crate::server::shared::{Shared, Work};
use crate::{QueueOffset, Start, Store};

/// For each queue of the group's topics: its end, the group's position, and how far the group has pulled.
pub async fn stats(shared: &Shared, request: &Request) -> Reply {
    let group: String = request.field("consumerGroup")?;
    let given = ["topicList", "topic"]
        .into_iter()
        .find_map(|name| request.frame.text(name).filter(|it| !it.is_empty()));
    let mut topics: BTreeSet<String> = match given {
        Some(list) => list.split(';').map(str::to_owned).collect(),
        None => {
            shared.positions.topics_of(&group).into_iter().chain(shared.groups.topics_of(&group)).collect()
        }
    };
    topics.retain(|topic| request.check_topic(topic, Right::Subscribe).is_ok());
    let _reserved = request.reserve_large_response().await?;
    Ok(success().with_body(describe(shared, &group, &topics).await?.text))
}

/// The same for every group, and each of its topics.
pub async fn all_stats(shared: &Shared, request: &Request) -> Reply {
    let only_ordered = request.optional("isOrder").unwrap_or(false);
    let _reserved = request.reserve_large_response().await?;
    let mut groups = Vec::new();
    let [mut lag, mut in_flight] = [0, 0];
    for group in shared.positions.groups(|_| true) {
        let mut texts = Vec::new();
        for topic in shared.positions.topics_of(&group) {
            if shared.topics.get(&topic).is_ok_and(|it| it.order || !only_ordered) {
                let progress = describe(shared, &group, &[topic].into()).await?;
                lag += progress.lag;
                in_flight += progress.in_flight;
                texts.push(progress.text);
            }
        }
        groups.push(format!("{{{}:[{}]}}", json!(group), texts.join(",")));
    }
    let totals = format!(r#""totalDiff":{lag},"totalInflightDiff":{in_flight}"#);
    let address = json!(shared.identity.address);
    Ok(success().with_body(format!(
        r#"{{"brokerAddr":{address},{totals},"consumeStatsList":[{}]}}"#,
        groups.join(",")
    )))
}

/// For each queue of a topic: when its first and last message were stored, and the last that a group has read.
pub async fn time_spans(shared: &Shared, request: &Request) -> Reply {
    let group: String = request.field("group")?;
    let topic: String = request.field("topic")?;
    let _reserved = request.reserve_large_response().await?;
    let position =
        |queue: u32| shared.positions.get(&GroupQueue { group: group.clone(), topic: topic.clone(), queue });
    let positions: Vec<QueueOffset> = (0..shared.topics.get(&topic)?.read_queues)
        .map(|queue| position(queue).unwrap_or_default())
        .collect();
    let name = topic.clone();
    let times_of = move |store: &Store, queue: u32, position: QueueOffset| {
        let mut reader = store.reader(&name, queue, Start::Earliest)?;
        let bounds = reader.bounds()?;
        let [first, end, next] =
            [bounds.start, bounds.end, position.clamp(bounds.start, bounds.end)].map(|at| at.0);
        let stored_ms = |at: u64| {
            let record = reader.seek(Start::At(QueueOffset(at.max(first)))).and_then(|()| reader.try_next());
            record.ok().flatten().map(|record| record.store_ms())
        };
        Ok([first, end.saturating_sub(1), next.saturating_sub(1), next].map(stored_ms))
    };
    let all_times =
        move |store: &Store| (0..).zip(positions).map(|(queue, at)| times_of(store, queue, at)).collect();
    let times: Vec<[Option<i64>; 4]> = shared.store.run(Work::Lookup, all_times).await?;
    let spans = (0..).zip(times).map(|(queue, [first, last, read, unread])| {
        json!({
            "messageQueue": queues::name(shared, &topic, queue),
            "minTimeStamp": first.unwrap_or(-1),
            "maxTimeStamp": last.unwrap_or(-1),
            "consumeTimeStamp": read.unwrap_or(-1),
            "delayTime": unread.map_or(0, |stored_ms| shared.now_ms() - stored_ms),
        })
    });
    Ok(success().with_body(json!({ "consumeTimeSpanSet": Vec::from_iter(spans) }).to_string()))
}

/// A group's progress in some topics.
struct Progress {
    text: String,
    lag: u64,
    /// The messages that it has pulled beyond its positions.
    in_flight: u64,
}

async fn describe(shared: &Shared, group: &str, topics: &BTreeSet<String>) -> Reply<Progress> {
    let key =
        |topic: &str, queue: u32| GroupQueue { group: group.to_owned(), topic: topic.to_owned(), queue };
    let [mut lag, mut in_flight] = [0, 0];
    let mut asked = Vec::new();
    for name in topics {
        let count = shared.topics.get(name).map_or(0, |topic| topic.read_queues);
        let position = |queue: u32| Some(shared.positions.get(&key(name, queue)).unwrap_or_default());
        asked.extend((0..count).map(|queue| (name.clone(), queue, position(queue))));
    }
    let positions: Vec<QueueOffset> = asked.iter().filter_map(|(_, _, position)| *position).collect();
    let rows = examine(shared, asked).await?.into_iter().zip(positions).map(|(found, position)| {
        // What has expired is no part of the lag.
        let position = position.0.max(found.start);
        let pulled = shared.positions.pulled(&key(&found.topic, found.queue)).map_or(0, |pulled| pulled.0);
        let pulled = pulled.clamp(position, found.end.max(position));
        lag += found.end.saturating_sub(position);
        in_flight += pulled - position;
        let offsets = json!({
            "brokerOffset": found.end,
            "consumerOffset": position,
            "pullOffset": pulled,
            "lastTimestamp": found.store_ms,
        });
        (found.topic, found.queue, offsets)
    });
    let rates = topics.iter().map(|topic| {
        shared.traffic.get(Flow::OutOf(topic, group), Measure::Messages, Period::Minute).per_second
    });
    let rate = rates.fold(0.0, |sum, rate| sum + rate);
    let text = format!(r#"{{"consumeTps":{rate},"offsetTable":{}}}"#, by_queue(shared, rows));
    Ok(Progress { text, lag, in_flight })
}

/// Moves a group to a time, or with the time -1 to the end. The group may be running.
pub async fn reset(shared: &Shared, request: &Request) -> Reply {
    let group: String = request.field("group")?;
    let topic: String = request.field("topic")?;
    let time_ms: i64 = request.field("timestamp")?;
    let has_positions = shared.positions.topics_of(&group).contains(&topic);
    if !has_positions
        && shared.groups.members().count(&group) == 0
        && !shared.topics.settings().groups.contains_key(&group)
    {
        return Err(ErrorResponse::new(
            status::GROUP_NOT_EXIST,
            format_args!("group {group} does not read {topic}"),
        ));
    }
    let one_queue: Option<u32> = request.optional("queueId");
    let to = match request.optional("offset").filter(|_| one_queue.is_some()) {
        Some(offset) => Start::At(QueueOffset(offset)),
        None if time_ms == -1 => Start::Latest,
        None => Start::Time(time_ms),
    };
    let queues =
        one_queue.map_or(0..=shared.topics.get(&topic)?.read_queues.saturating_sub(1), |queue| queue..=queue);
    let name = topic.clone();
    let find = move |store: &Store| {
        queues.map(|queue| Ok((queue, store.reader(&name, queue, to)?.position()))).collect()
    };
    let mut targets: Vec<(u32, QueueOffset)> = shared.store.run(Work::Lookup, find).await?;

    let members = shared.groups.members().connections(&group);
    let pushes =
        |&member: &u64| shared.groups.consumer(member, &group).is_some_and(|consumer| consumer.is_push);
    // Only a push consumer takes the request to reset itself. Any other is moved by the response to its next pull.
    let moves_pulls = !members.iter().all(pushes);
    let may_skip = request.optional("isForce").unwrap_or(true) || one_queue.is_some();
    for (queue, target) in &mut targets {
        let key = GroupQueue { group: group.clone(), topic: topic.clone(), queue: *queue };
        if let Some(position) = shared.positions.get(&key).filter(|_| !may_skip) {
            *target = position.min(*target);
        }
        shared.positions.reset(key, *target, moves_pulls).await?;
    }
    shared.positions.save().await?;

    let rows = || targets.iter().map(|&(queue, offset)| (topic.clone(), queue, json!(offset.0)));
    let table = format!(r#"{{"offsetTable":{}}}"#, by_queue(shared, rows()));
    // The C++ client reads a list in place of the table.
    let list = rows().map(|(topic, queue, offset)| {
        let mut row = queues::name(shared, &topic, queue);
        row["offset"] = offset;
        row
    });
    let list = json!({ "offsetTable": Vec::from_iter(list) }).to_string();
    for member in members.into_iter().filter(pushes) {
        let is_cpp = shared.groups.client(member).is_some_and(|client| client.language == Language::CPP);
        let order = Frame::new(RESET_CLIENT).with("topic", &topic).with("group", &group);
        let order = order.with("timestamp", time_ms).with("isForce", true);
        if let Some(peer) = shared.peers.get(member) {
            peer.send(order.with_body(if is_cpp { list.clone() } else { table.clone() }).one_way());
        }
    }
    Ok(success().with_body(table))
}
