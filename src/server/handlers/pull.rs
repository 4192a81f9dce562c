//! Pulls, which wait at a queue's end for the next message: RocketMQ's PullMessageProcessor.
//!
//! A pull's tag filter is its own, or that of the consumer's last heartbeat. A position that it carries goes to
//! `positions`. Before it reads, it takes its turn: it waits until no other request of the connection is building a large
//! response, and unsent responses take at most a quarter of the connection's limit. A long poll gives the turn up. It
//! reads once more when its time is over, the connection is closing, others need its memory or its account is denied.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::request::Request;
use super::response::{ErrorResponse, Reply};
use super::{groups, positions};
use crate::rocketmq::remoting::codes::{pull, status};
use crate::rocketmq::remoting::frame::Frame;
use crate::rocketmq::topics::{Access, RETRY_PREFIX};
use crate::server::shared::access::{Account, Right};
use crate::server::shared::groups::{GroupQueue, parse_filter};
use crate::server::shared::{Shared, Work};
use crate::{Filter, QueueOffset, Reader, Record, Result, Start, Store};

/// The most messages in one response.
pub(super) const MAX_COUNT: usize = 1024;
/// The most bytes of records in one response. A longer message is still returned, alone.
pub(super) const MAX_BYTES: usize = 1 << 20;
/// A pull whose filter has skipped this many messages returns, and says how far it has got.
const MAX_SCAN: u64 = 16 << 10;
/// The memory that a parsed tag takes beyond its text.
const TAG_OVERHEAD: usize = 128;
/// The longest that a pull waits for a message, whatever it asks for.
const MAX_WAIT: Duration = Duration::from_secs(60);
/// The same for a pull that another node has passed on. That may be about to stop, and the next pull takes the new route.
const MAX_RELAYED_WAIT: Duration = Duration::from_secs(1);
/// The group in which `mqadmin` and the dashboard look at messages. It consumes none, and never moves a position on.
const TOOLS_GROUP: &str = "TOOLS_CONSUMER";

/// What a pull asks for.
#[derive(Clone, Debug)]
struct Query {
    topic: String,
    queue: u32,
    /// Signed, since a client may send a negative offset.
    from: i64,
    filter: Filter,
    max_count: usize,
    max_bytes: usize,
}

/// What one read of the queue gave.
#[derive(Debug)]
struct Fetched {
    status: i32,
    records: Vec<Record>,
    /// Where the next read begins.
    next: QueueOffset,
    bounds: Range<QueueOffset>,
    reader: Reader,
}

/// Reads the queue until there is something to answer with, or the pull may wait no longer.
pub async fn pull(shared: &Shared, request: &Request) -> Reply {
    let flags: u32 = request.field("sysFlag")?;
    let mut query = parse_query(shared, request, flags)?;
    let mut deadline = Instant::now() + wait_time(request, flags)?;
    let group = request.frame.text("consumerGroup").unwrap_or_default();
    check_group(shared, request, group, &query.topic)?;
    shared.topics.create_if_absent(&query.topic, 0, None);
    let key = GroupQueue { group: group.to_owned(), topic: query.topic.clone(), queue: query.queue };
    if flags & pull::COMMITS != 0 {
        // The pull goes on after an error, since its response is how a consumer learns where the queue ends.
        if let Err(error) = positions::update(shared, request).await {
            shared.warnings.warn(format_args!("a position is not kept: {}", error.remark));
        }
    }
    hold_retention_back(shared, &key, query.from).await;

    let closing = &request.peer().closing;
    let first_offset = query.from;
    loop {
        let turn = request.take_turn().await?;
        let attempt = query.clone();
        let began = Instant::now();
        let mut fetched = shared.store.run(Work::Read, move |store| attempt.fetch(store)).await?;
        shared.traffic.add_read(!fetched.records.is_empty(), began.elapsed());
        shared.positions.note_queue_end(&query.topic, query.queue, fetched.bounds.end);
        // The accounts may have changed while the pull waited.
        let account = request.account_that(
            |account| may_pull(account, &key),
            format_args!("read topic {} in group {group}", key.topic),
        )?;
        if let Some(position) = shared.positions.take_reset(&key).filter(|at| at.0 as i64 != first_offset) {
            let moved =
                Fetched { status: status::PULL_OFFSET_MOVED, records: Vec::new(), next: position, ..fetched };
            return Ok(moved.into_response(request, first_offset).await);
        }
        let is_moved = fetched.status == status::PULL_OFFSET_MOVED;
        let next = if is_moved { fetched.next } else { fetched.bounds.start };
        if (is_moved
            || (query.from < next.0 as i64 && !shared.store.direct().settings_now(&key.topic).compact))
            && shared.positions.get(&key).map_or(query.from, |at| at.0 as i64) < next.0 as i64
        {
            let (topic, queue) = (&key.topic, key.queue);
            shared.warnings.warn(format_args!(
                "group {group} was at {first_offset}, which queue {topic}/{queue} no longer has; it goes on at {next}"
            ));
        }
        if let Some(account) = account {
            withhold_denied(shared, &account, &key, &mut fetched)?;
        }
        let is_ending = closing.is_cancelled() || shared.stopping.is_cancelled();
        if fetched.status != status::PULL_NOT_FOUND || Instant::now() >= deadline || is_ending {
            if !fetched.records.is_empty() {
                shared.traffic.add_pulled(&query.topic, group, fetched.records.iter());
                shared.positions.note_pulled(key, fetched.next);
            }
            return Ok(fetched.into_response(request, first_offset).await);
        }
        drop(turn);

        // The long poll, which holds no thread and reads nothing. However it ends, the queue is read once more.
        query.from = fetched.next.0 as i64;
        tokio::select! {
            biased;
            arrived = fetched.reader.arrival() => arrived.map_err(|error| shared.store.report(error))?,
            () = sleep_until(deadline) => {}
            () = closing.cancelled() => {}
            () = shared.stopping.cancelled(), if shared.identity.leadership.is_some() => {}
            () = request.peer().in_the_way.notified() => deadline = Instant::now(),
            () = until_denied(request, &key) => {}
        }
        check_group(shared, request, group, &query.topic)?;
    }
}

/// Retention by consumption knows a group only by its positions, and a client sends its first after seconds. So a
/// group's first pull saves one.
async fn hold_retention_back(shared: &Shared, key: &GroupQueue, from: i64) {
    let is_needed = shared.store.direct().options().retention_consumed
        && shared.positions.get(key).is_none()
        && key.group != TOOLS_GROUP;
    if !is_needed {
        return;
    }
    let save = async {
        shared.positions.update(key.clone(), QueueOffset(from.max(0) as u64)).await?;
        shared.positions.save().await
    };
    if let Err(error) = save.await {
        shared.warnings.warn(format_args!("a position is not kept: {error}"));
    }
}

pub(super) fn may_pull(account: &Account, key: &GroupQueue) -> bool {
    account.may_use_topic(&key.topic, Right::Subscribe) && account.may_use_group(&key.group)
}

/// Returns when new accounts deny the pull.
pub(super) async fn until_denied(request: &Request, key: &GroupQueue) {
    let Some(signer) = &request.signer else { return std::future::pending().await };
    signer.until_denied(|account| may_pull(account, key)).await;
}

/// Leaves out the copies that have come from a topic which the account may not read.
///
/// A group must not lose its own retries of a topic that it consumes. So the pull stops before one of those. Its
/// positions count too, since the heartbeat of a consumer that connects while it is denied is refused.
fn withhold_denied(shared: &Shared, account: &Account, key: &GroupQueue, fetched: &mut Fetched) -> Reply<()> {
    debug_assert!(may_pull(account, key), "no record is passed over for the topic that is pulled");
    if fetched.records.iter().all(|record| account.denied_topic(record).is_none()) {
        return Ok(());
    }
    let mut consumed = BTreeSet::new();
    if key.topic.strip_prefix(RETRY_PREFIX) == Some(&key.group) {
        consumed = &shared.groups.topics_of(&key.group) | &shared.positions.topics_of(&key.group);
    }
    for record in std::mem::take(&mut fetched.records) {
        match account.denied_topic(&record) {
            None => fetched.records.push(record),
            Some(topic) if consumed.contains(topic) => {
                if fetched.records.is_empty() {
                    let remark = format!("account {} may not read topic {topic}", account.name);
                    return Err(ErrorResponse::new(status::NO_PERMISSION, remark));
                }
                fetched.next = record.queue_offset();
                break;
            }
            Some(topic) => shared.warnings.warn(format_args!(
                "group {} passes over a message in {}, since its account may not read topic {topic}",
                key.group, key.topic
            )),
        }
    }
    if fetched.records.is_empty() {
        fetched.status = status::PULL_RETRY_IMMEDIATELY;
    }
    Ok(())
}

/// Fails if an operator has not let the group consume, or not in this way.
pub(super) fn check_group(shared: &Shared, request: &Request, group: &str, topic: &str) -> Reply<()> {
    if !shared.knows_group(group) {
        return Err(ErrorResponse::new(
            status::GROUP_NOT_EXIST,
            format_args!("group {group} does not exist"),
        ));
    }
    if !shared.topics.is_readable_by(group, topic) {
        let remark = format!("group {group} is forbidden to read topic {topic}");
        return Err(ErrorResponse::new(status::NO_PERMISSION, remark));
    }
    let broadcasts =
        || shared.groups.consumer(request.peer().id, group).is_some_and(|consumer| consumer.broadcasts);
    if shared.store.direct().options().retention_consumed && broadcasts() {
        groups::check_broadcasting(shared)?;
    }
    match shared.topics.settings().groups.get(group) {
        Some(settings) if !settings.may_consume() || (!settings.may_broadcast() && broadcasts()) => {
            Err(ErrorResponse::new(
                status::NO_PERMISSION,
                format_args!("the settings of group {group} forbid this"),
            ))
        }
        _ => Ok(()),
    }
}

fn parse_query(shared: &Shared, request: &Request, flags: u32) -> Reply<Query> {
    let topic: String = request.field("topic")?;
    let queue: u32 = request.field("queueId")?;
    shared.topics.check(&topic, queue, Access::Read)?;
    Ok(Query {
        from: request.field("queueOffset")?,
        filter: choose_filter(shared, request, &topic, flags)?,
        max_count: at_most(request.optional("maxMsgNums"), MAX_COUNT),
        max_bytes: at_most(request.optional("maxMsgBytes"), MAX_BYTES),
        topic,
        queue,
    })
}

/// The client's limit if it has one that is below ours.
pub(super) fn at_most(asked: Option<i64>, limit: usize) -> usize {
    match asked {
        Some(asked @ 1..) => limit.min(asked as usize),
        _ => limit,
    }
}

/// How long the pull may wait for a message.
fn wait_time(request: &Request, flags: u32) -> Reply<Duration> {
    if flags & pull::WAITS == 0 {
        return Ok(Duration::ZERO);
    }
    Ok(limit_wait(request, request.field("suspendTimeoutMillis")?))
}

pub(super) fn limit_wait(request: &Request, millis: i64) -> Duration {
    let longest = if request.peer().is_relayed { MAX_RELAYED_WAIT } else { MAX_WAIT };
    Duration::from_millis(millis.max(0) as u64).min(longest)
}

/// The filter that the pull carries, or else the one from the connection's last heartbeat.
fn choose_filter(shared: &Shared, request: &Request, topic: &str, flags: u32) -> Reply<Filter> {
    if flags & pull::CLASS_FILTER != 0 {
        return Err(ErrorResponse::unsupported(status::SUBSCRIPTION_PARSE_FAILED, "a class filter"));
    }
    let expression = request.frame.text("subscription").unwrap_or_default();
    let carried = parse_filter(request.frame.text("expressionType"), expression)?;
    if flags & pull::HAS_SUBSCRIPTION != 0 {
        count_filter(request, expression)?;
        return Ok(carried);
    }
    let group: String = request.field("consumerGroup")?;
    // A cluster's new leader may not hear a heartbeat for 30 s. Clients filter by tag again, since a broker goes by hashes.
    if shared.identity.leadership.is_some() && shared.groups.consumer(request.peer().id, &group).is_none() {
        return parse_filter(None, "*").map_err(Into::into);
    }
    let Some(subscription) = shared.groups.subscription(request.peer().id, &group, topic) else {
        return Err(ErrorResponse::new(
            status::SUBSCRIPTION_NOT_EXIST,
            format_args!("no heartbeat has subscribed group {group} to {topic}"),
        ));
    };
    // An older filter would skip messages that the consumer now wants.
    if subscription.version < request.optional("subVersion").unwrap_or(0) {
        return Err(ErrorResponse::new(
            status::SUBSCRIPTION_NOT_LATEST,
            "the last heartbeat had an older subscription",
        ));
    }
    let filter = subscription.filter()?;
    count_filter(request, &subscription.expression)?;
    Ok(filter)
}

/// Counts the memory for the filter of a waiting pull, which has one copy in its query and one in its reader.
pub(super) fn count_filter(request: &Request, expression: &str) -> Reply<()> {
    let bytes = 2 * expression.len() + expression.matches("||").count() * TAG_OVERHEAD;
    let has_room = request.permit.try_grow(bytes);
    has_room
        .then_some(())
        .ok_or_else(|| ErrorResponse::new(status::SYSTEM_BUSY, "memory is short for so many tags"))
}

impl Query {
    /// Reads the queue once. It may wait for the disk, so it runs on a read thread.
    fn fetch(self, store: &Store) -> Result<Fetched> {
        let mut reader = store.reader(&self.topic, self.queue, Start::Latest)?.with_filter(self.filter);
        let mut bounds = reader.bounds()?;
        let start = QueueOffset(self.from.max(0) as u64).clamp(bounds.start, bounds.end);
        // Such a topic's start may have moved again by the time that a client comes back.
        let goes_on =
            (0..start.0 as i64).contains(&self.from) && store.settings_now(&self.topic).has_own_retention();
        if start.0 as i64 != self.from && !goes_on {
            return Ok(Fetched {
                status: status::PULL_OFFSET_MOVED,
                records: Vec::new(),
                next: start,
                bounds,
                reader,
            });
        }
        reader.seek(Start::At(start))?;
        let scan_end = QueueOffset(start.0 + MAX_SCAN);
        let records = reader.next_batch_before(scan_end, self.max_count, self.max_bytes)?;
        let next = reader.position();
        bounds.end = bounds.end.max(next);
        let status = if !records.is_empty() {
            status::SUCCESS
        } else if next >= scan_end {
            status::PULL_RETRY_IMMEDIATELY
        } else {
            status::PULL_NOT_FOUND
        };
        Ok(Fetched { status, records, next, bounds, reader })
    }
}

impl Fetched {
    /// The response to a pull that began at `first_offset`.
    async fn into_response(self, request: &Request, first_offset: i64) -> Frame {
        // If the filter has skipped messages, this code makes the consumer move its position past them.
        let only_skipped = self.status == status::PULL_NOT_FOUND && self.next.0 as i64 != first_offset;
        let code = if only_skipped { status::PULL_RETRY_IMMEDIATELY } else { self.status };
        Frame::new(code)
            .with("nextBeginOffset", self.next)
            .with("minOffset", self.bounds.start)
            .with("maxOffset", self.bounds.end)
            .with("suggestWhichBrokerId", 0)
            .with_body(request.body_of(&self.records).await)
    }
}
