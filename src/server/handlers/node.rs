//! The server's own figures and settings, as operators' tools ask for them.

use serde_json::{Map, Value, json};

use super::request::Request;
use super::response::{ErrorResponse, Reply, success};
use crate::server::shared::traffic::{Flow, Period};
use crate::server::shared::{Shared, Work};
use crate::{Flush, Store};

/// `clusterList` prints these whether or not a broker has them. It writes `N` itself for others that are missing.
const NOT_MEASURED: [&str; 5] = [
    "sendThreadPoolQueueSize",
    "pullThreadPoolQueueSize",
    "sendThreadPoolQueueHeadWaitTimeMills",
    "pullThreadPoolQueueHeadWaitTimeMills",
    "pageCacheLockTimeMills",
];

/// It has only the figures that mean something here.
pub async fn runtime(shared: &Shared) -> Reply {
    let look = |store: &Store| {
        let first = store.scan_all().next().transpose()?;
        Ok((store.stats(), first.map(|record| record.store_ms()), store.disk().space(store.disk().root())?))
    };
    let (stats, earliest_ms, space) = shared.store.run(Work::List, look).await?;
    let rates = |flow: Flow<'_>| {
        let rate = |period: Period| shared.traffic.get(flow, period).per_second.to_string();
        [Period::Minute, Period::Hour, Period::Day].map(rate).join(" ")
    };
    let used = space.total.saturating_sub(space.free) as f64 / space.total.max(1) as f64;
    let [sent, pulled] = shared.traffic.totals();
    let mut table = vec![
        ("msgPutTotalYesterdayMorning", sent.before_yesterday.to_string()),
        ("msgPutTotalTodayMorning", sent.before_today.to_string()),
        ("msgPutTotalTodayNow", sent.now.to_string()),
        ("msgGetTotalYesterdayMorning", pulled.before_yesterday.to_string()),
        ("msgGetTotalTodayMorning", pulled.before_today.to_string()),
        ("msgGetTotalTodayNow", pulled.now.to_string()),
        ("brokerVersionDesc", format!("uringlog-{}", env!("CARGO_PKG_VERSION"))),
        ("brokerActive", true.to_string()),
        ("bootTimestamp", shared.started_ms.to_string()),
        ("putTps", rates(Flow::AllIn)),
        ("getTransferredTps", rates(Flow::AllOut)),
        // Tools of 4.x know it under this spelling.
        ("getTransferedTps", rates(Flow::AllOut)),
        ("putMessageTimesTotal", shared.appender.appended().to_string()),
        ("commitLogMinOffset", stats.min_offset.to_string()),
        ("commitLogMaxOffset", stats.written.to_string()),
        ("commitLogDiskRatio", format!("{used:.4}")),
        ("dispatchBehindBytes", (stats.written.0 - stats.dispatched.0).to_string()),
        ("remainHowManyDataToFlush", format!("{} B", stats.written.0 - stats.durable.0)),
        ("timerCongestNum", stats.waiting.to_string()),
        ("connections", shared.peers.count().to_string()),
    ];
    table.extend(NOT_MEASURED.map(|name| (name, "N".to_owned())));
    table.extend(earliest_ms.map(|time_ms| ("earliestMessageTimeStamp", time_ms.to_string())));
    let table: Map<_, _> = table.into_iter().map(|(name, value)| (name.to_owned(), value.into())).collect();
    Ok(success().with_body(json!({ "table": table }).to_string()))
}

/// The settings that a broker has too, under its names. It names no file, and holds no secret.
pub fn config(shared: &Shared) -> Reply {
    let config = &shared.config;
    let store = shared.store.direct();
    let options = store.options();
    let levels: Vec<String> =
        config.delay_levels.iter().map(|delay| format!("{}s", delay.as_secs_f64())).collect();
    let flush =
        if matches!(options.flush, Flush::Interval | Flush::None) { "ASYNC_FLUSH" } else { "SYNC_FLUSH" };
    let mut settings = vec![
        ("brokerName", shared.identity.name.clone()),
        ("brokerClusterName", shared.identity.cluster.clone()),
        ("brokerId", "0".to_owned()),
        ("brokerIP1", shared.identity.address.ip().to_string()),
        ("listenPort", shared.identity.address.port().to_string()),
        ("namesrvAddr", config.name_servers.join(";")),
        ("aclEnable", shared.accounts.is_some().to_string()),
        ("autoCreateTopicEnable", config.auto_create.to_string()),
        ("autoCreateSubscriptionGroup", config.auto_create_groups.to_string()),
        ("defaultTopicQueueNums", config.queues.to_string()),
        ("messageDelayLevel", levels.join(" ")),
        ("transactionCheckInterval", config.transaction_check.as_millis().to_string()),
        ("flushDiskType", flush.to_owned()),
        ("mappedFileSizeCommitLog", store.stats().segment_size.to_string()),
        ("maxMessageSize", options.max_message_size.to_string()),
    ];
    settings.extend(
        options.retention_age.map(|age| ("fileReservedTime", (age.as_secs_f64() / 3600.0).to_string())),
    );
    let lines: String = settings.into_iter().map(|(name, value)| format!("{name}={value}\n")).collect();
    Ok(success().with("version", "{}").with_body(lines))
}

/// The messages that have gone into a topic, or from it to a group.
pub fn traffic(shared: &Shared, request: &Request) -> Reply {
    let name: String = request.field("statsName")?;
    let key: String = request.field("statsKey")?;
    let flow = match (name.as_str(), key.split_once('@')) {
        ("TOPIC_PUT_NUMS", _) => Flow::Into(&key),
        ("GROUP_GET_NUMS", Some((topic, group))) => Flow::OutOf(topic, group),
        ("BROKER_PUT_NUMS", _) => Flow::AllIn,
        ("BROKER_GET_NUMS", _) => Flow::AllOut,
        _ => return Err(ErrorResponse::system(format_args!("there are no statistics {name} for {key}"))),
    };
    let item = |period: Period| -> Value {
        let count = shared.traffic.get(flow, period);
        json!({ "sum": count.sum, "tps": count.per_second })
    };
    let body = json!({ "statsMinute": item(Period::Minute), "statsHour": item(Period::Hour), "statsDay": item(Period::Day) });
    Ok(success().with_body(body.to_string()))
}
