//! Creating, changing, deleting and describing topics.

use serde_json::{Map, Value, json};

use super::queues::{by_queue, examine};
use super::request::Request;
use super::response::{ErrorResponse, Reply, success};
use crate::Store;
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::topics::attributes::{self, ERASE_ON_DELETE};
use crate::rocketmq::topics::{MAX_QUEUES, Topic};
use crate::server::shared::groups::GroupQueue;
use crate::server::shared::topics::{Edit, check_deletable};
use crate::server::shared::traffic::{Flow, Measure, Period};
use crate::server::shared::{Shared, Work};
use crate::store::check_settings;

pub async fn create(shared: &Shared, request: &Request) -> Reply {
    let name: String = request.field("topic")?;
    let mut topic = Topic {
        read_queues: request.field("readQueueNums")?,
        write_queues: request.field("writeQueueNums")?,
        perm: request.field("perm")?,
        sys_flag: request.optional("topicSysFlag").unwrap_or(0),
        order: request.optional("order").unwrap_or(false),
        ..Topic::default()
    };
    if topic.read_queues.max(topic.write_queues) > MAX_QUEUES || topic.perm > 7 {
        return Err(ErrorResponse::system(format_args!(
            "a topic has at most {MAX_QUEUES} queues, and a perm of at most 7"
        )));
    }
    // The field lists changes, as in `+message.type=FIFO,-cleanup.policy`.
    let mut attributes = shared.topics.get(&name).map(|old| old.attributes).unwrap_or_default();
    let mut of_store = Vec::new();
    for change in
        request.frame.text("attributes").unwrap_or_default().split(',').filter(|change| !change.is_empty())
    {
        let (key, value) = match (
            change.strip_prefix('+').and_then(|pair| pair.split_once('=')),
            change.strip_prefix('-'),
        ) {
            (Some((key, value)), _) => (key.to_owned(), Some(value.to_owned())),
            (None, Some(key)) => (key.to_owned(), None),
            (None, None) => {
                return Err(ErrorResponse::system(format_args!("{change:?} is no change of an attribute")));
            }
        };
        attributes.remove(&key);
        if attributes::is_setting(&key) {
            of_store.push((key, value));
        } else {
            topic.attributes.extend(value.map(|value| (key, value)));
        }
    }
    if let Some(attribute) = topic.unsupported_attribute() {
        return Err(ErrorResponse::unsupported(
            status::NOT_SUPPORTED,
            format_args!("a topic with {attribute}"),
        ));
    }
    let has_settings = !of_store.is_empty();
    let topic_name = name.clone();
    let new_settings = move |store: &Store| {
        let settings = attributes::change(store.settings_now(&topic_name), &of_store)?;
        check_settings(&topic_name, settings).map(|()| settings)
    };
    if has_settings {
        new_settings(shared.store.direct()).map(drop).map_err(ErrorResponse::system)?;
    }
    check_drained(shared, &name, topic.read_queues).await?;
    attributes.append(&mut topic.attributes);
    shared.topic_saver.edit(Edit::Topic(name.clone(), Some(Topic { attributes, ..topic }))).await?;
    if has_settings {
        shared.store.run(Work::Save, move |store| store.set_topic(&name, new_settings(store)?)).await?;
    }
    Ok(success())
}

/// Fails if the topic's queues from `kept` on, which are to leave its route, have a message that a group has yet to read.
async fn check_drained(shared: &Shared, name: &str, kept: u32) -> Reply<()> {
    let count = shared.topics.get(name).map_or(0, |old| old.read_queues);
    if kept >= count {
        return Ok(());
    }
    let mut groups = shared.positions.groups(|key| key.topic == name);
    groups.extend(shared.groups.consumer_groups(|consumer| consumer.subscribes_to(name)));
    let cut = (kept..count).map(|queue| (name.to_owned(), queue, None)).collect();
    for found in examine(shared, cut).await?.into_iter().filter(|found| found.start < found.end) {
        let is_behind = |group: &&String| {
            let key = GroupQueue { group: (*group).clone(), topic: name.to_owned(), queue: found.queue };
            shared.positions.get(&key).is_none_or(|position| position.0 < found.end)
        };
        let reader = match groups.iter().find(is_behind) {
            Some(group) => format!("group {group} has not"),
            None if groups.is_empty() => "no group has".to_owned(),
            None => continue,
        };
        return Err(ErrorResponse::system(format_args!(
            "queue {} of topic {name} has messages that {reader} read; lower only the write queues, and the read \
             queues once those are drained",
            found.queue
        )));
    }
    Ok(())
}

/// Deletes a topic with its messages and positions. As in a broker, one that does not exist is no error.
pub async fn delete(shared: &Shared, request: &Request) -> Reply {
    let name: String = request.field("topic")?;
    check_deletable(&name)?;
    let Ok(old) = shared.topics.get(&name) else { return Ok(success()) };
    let erases = old.attributes.get(ERASE_ON_DELETE).is_some_and(|value| value == "true");
    // The store comes first, so that a crash leaves an empty topic and not one that is made up from its queues.
    shared.positions.forget(|key| key.topic == name);
    let topic = name.clone();
    shared.store.run(Work::Save, move |store| store.delete_any_topic(&topic, erases)).await?;
    shared.topic_saver.edit(Edit::Topic(name.clone(), None)).await?;
    shared.positions.forget(|key| key.topic == name);
    shared.traffic.forget(|topic, _| topic == name);
    Ok(success())
}

pub fn config(shared: &Shared, request: &Request) -> Reply {
    let name: String = request.field("topic")?;
    Ok(success().with_body(describe(shared, &name, shared.topics.get(&name)?).to_string()))
}

fn describe(shared: &Shared, name: &str, mut topic: Topic) -> Value {
    attributes::show(shared.store.direct().settings_now(name), &mut topic.attributes);
    topic.to_config(name)
}

pub async fn all_configs(shared: &Shared, request: &Request) -> Reply {
    let _reserved = request.reserve_large_response().await?;
    let settings = shared.topics.settings();
    let table: Map<_, _> = settings
        .topics
        .iter()
        .map(|(name, topic)| (name.clone(), describe(shared, name, topic.clone())))
        .collect();
    Ok(success().with_body(json!({ "topicConfigTable": table }).to_string()))
}

/// Each queue's bounds, and the time of its last message.
pub async fn stats(shared: &Shared, request: &Request) -> Reply {
    let name: String = request.field("topic")?;
    let topic = shared.topics.get(&name)?;
    let _reserved = request.reserve_large_response().await?;
    let queues = (0..topic.read_queues.max(topic.write_queues)).map(|queue| (name.clone(), queue, None));
    let rows = examine(shared, queues.collect()).await?.into_iter().map(|found| {
        let offsets = json!({ "minOffset": found.start, "maxOffset": found.end, "lastUpdateTimestamp": found.store_ms });
        (found.topic, found.queue, offsets)
    });
    let rate = shared.traffic.get(Flow::Into(&name), Measure::Messages, Period::Minute).per_second;
    Ok(success().with_body(format!(r#"{{"offsetTable":{},"topicPutTps":{rate}}}"#, by_queue(shared, rows))))
}
