//! The server's own figures and settings, as operators' tools ask for them.

use serde_json::{Map, Value, json};

use super::request::Request;
use super::response::{ErrorResponse, Reply, success};
use crate::rocketmq::remoting::frame::Frame;
use crate::server::shared::traffic::{Flow, Measure, Period, SEND_TIMES};
use crate::server::shared::{Shared, Work};
use crate::{Flush, Result, Store};

/// The exporter needs a number for these. Nothing here corresponds to them, since only memory bounds what may wait.
const NOT_APPLICABLE: [&str; 5] = [
    "sendThreadPoolQueueCapacity",
    "pullThreadPoolQueueCapacity",
    "queryThreadPoolQueueCapacity",
    "dispatchMaxBuffer",
    "remainTransientStoreBufferNumbs",
];
/// The periods of a broker's rates.
const RATE_PERIODS: [Period; 3] = [Period::TenSeconds, Period::Minute, Period::TenMinutes];

/// The server's figures, under the names of a broker's.
pub async fn runtime(shared: &Shared) -> Reply {
    let mut table = shared.store.run(Work::List, store_figures).await?;
    table.extend(traffic_figures(shared));
    table.extend([
        ("brokerVersion", Frame::new(0).version.to_string()),
        ("brokerVersionDesc", format!("uringlog-{}", env!("CARGO_PKG_VERSION"))),
        ("brokerActive", true.to_string()),
        ("bootTimestamp", shared.started_ms.to_string()),
        ("runtime", show_uptime(shared.now_ms() - shared.started_ms)),
        ("startAcceptSendRequestTimeStamp", shared.started_ms.to_string()),
        ("connections", shared.peers.count().to_string()),
    ]);
    table.extend(NOT_APPLICABLE.map(|name| (name, "-1".to_owned())));
    let mut table: Map<_, _> =
        table.into_iter().map(|(name, value)| (name.to_owned(), value.into())).collect();
    let lines = [
        ("send", &shared.appender.line),
        ("pull", shared.store.line(Work::Read)),
        ("query", shared.store.line(Work::Lookup)),
    ];
    for (name, line) in lines {
        let (count, waited) = line.look();
        table.insert(format!("{name}ThreadPoolQueueSize"), count.to_string().into());
        table
            .insert(format!("{name}ThreadPoolQueueHeadWaitTimeMills"), waited.as_millis().to_string().into());
    }
    Ok(success().with_body(json!({ "table": table }).to_string()))
}

fn show_uptime(ms: i64) -> String {
    let [days, hours, minutes, seconds] = [86_400, 3600, 60, 1].map(|unit| ms.max(0) / 1000 / unit);
    format!("[ {days} days, {} hours, {} minutes, {} seconds ]", hours % 24, minutes % 60, seconds % 60)
}

fn store_figures(store: &Store) -> Result<Vec<(&'static str, String)>> {
    let first = store.scan_all().next().transpose()?;
    let stats = store.stats();
    let of_log = store.disk().space(store.source().log().segments.dir())?;
    let of_queues = store.disk().space(store.disk().root())?;
    Ok(vec![
        ("commitLogMinOffset", stats.min_offset.to_string()),
        ("commitLogMaxOffset", stats.written.to_string()),
        ("commitLogDiskRatio", used_share(of_log.free, of_log.total)),
        ("consumeQueueDiskRatio", used_share(of_queues.free, of_queues.total)),
        ("commitLogDirCapacity", format!("Total : {} B, Free : {} B.", of_log.total, of_log.free)),
        ("dispatchBehindBytes", (stats.written.0 - stats.dispatched.0).to_string()),
        ("remainHowManyDataToFlush", format!("{} B", stats.written.0 - stats.durable.0)),
        ("pageCacheLockTimeMills", store.wait_for_append_lock()?.as_millis().to_string()),
        ("timerCongestNum", stats.waiting.to_string()),
        ("earliestMessageTimeStamp", first.map_or(-1, |record| record.store_ms()).to_string()),
    ])
}

fn used_share(free: u64, total: u64) -> String {
    format!("{:.4}", total.saturating_sub(free) as f64 / total.max(1) as f64)
}

fn traffic_figures(shared: &Shared) -> Vec<(&'static str, String)> {
    let traffic = &shared.traffic;
    let rates = |rate: &dyn Fn(Period) -> f64| RATE_PERIODS.map(|period| rate(period).to_string()).join(" ");
    let messages = |flow: Flow<'_>| rates(&|period| traffic.get(flow, Measure::Messages, period).per_second);
    let send_times = SEND_TIMES
        .iter()
        .zip(traffic.send_times())
        .map(|((class, _), count)| format!("[{class}]:{}", count.sum));
    let [sent, pulled] = traffic.totals();
    vec![
        ("msgPutTotalYesterdayMorning", sent.before_yesterday.to_string()),
        ("msgPutTotalTodayMorning", sent.before_today.to_string()),
        ("msgPutTotalTodayNow", sent.now.to_string()),
        ("msgGetTotalYesterdayMorning", pulled.before_yesterday.to_string()),
        ("msgGetTotalTodayMorning", pulled.before_today.to_string()),
        ("msgGetTotalTodayNow", pulled.now.to_string()),
        ("putTps", messages(Flow::AllIn)),
        ("getTransferredTps", messages(Flow::AllOut)),
        // Tools of 4.x know it under this spelling.
        ("getTransferedTps", messages(Flow::AllOut)),
        ("getFoundTps", rates(&|period| traffic.reads(period)[0].per_second)),
        ("getMissTps", rates(&|period| traffic.reads(period)[1].per_second)),
        ("getTotalTps", rates(&|period| traffic.reads(period).iter().map(|count| count.per_second).sum())),
        ("putMessageTimesTotal", shared.appender.appended().to_string()),
        ("putMessageSizeTotal", traffic.sent_bytes.get().to_string()),
        ("putMessageAverageSize", (traffic.sent_bytes.get() as f64 / sent.now.max(1) as f64).to_string()),
        ("putMessageDistributeTime", Vec::from_iter(send_times).join(" ")),
        ("putMessageEntireTimeMax", traffic.longest_send.get().as_millis().to_string()),
        ("getMessageEntireTimeMax", traffic.longest_read.get().as_millis().to_string()),
    ]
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
        ("transactionCheckMax", config.transaction_max_checks.to_string()),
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
    let (flow, measure) = match (name.as_str(), key.split_once('@')) {
        ("TOPIC_PUT_NUMS", _) => (Flow::Into(&key), Measure::Messages),
        ("TOPIC_PUT_SIZE", _) => (Flow::Into(&key), Measure::Bytes),
        ("GROUP_GET_NUMS", Some((topic, group))) => (Flow::OutOf(topic, group), Measure::Messages),
        ("GROUP_GET_SIZE", Some((topic, group))) => (Flow::OutOf(topic, group), Measure::Bytes),
        ("SNDBCK_PUT_NUMS", Some((topic, group))) => (Flow::OutOf(topic, group), Measure::SentBack),
        ("BROKER_PUT_NUMS", _) => (Flow::AllIn, Measure::Messages),
        ("BROKER_GET_NUMS", _) => (Flow::AllOut, Measure::Messages),
        _ => return Err(ErrorResponse::system(format_args!("there are no statistics {name} for {key}"))),
    };
    let item = |period: Period| -> Value {
        let count = shared.traffic.get(flow, measure, period);
        json!({ "sum": count.sum, "tps": count.per_second })
    };
    let body = json!({ "statsMinute": item(Period::Minute), "statsHour": item(Period::Hour), "statsDay": item(Period::Day) });
    Ok(success().with_body(body.to_string()))
}
