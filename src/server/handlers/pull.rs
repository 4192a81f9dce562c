//! Pulls, which wait at a queue's end for the next message: RocketMQ's PullMessageProcessor.

use std::ops::Range;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};
use uringlog::{Filter, QueueOffset, Reader, Start, Store};

use super::codes::{pull, status};
use super::frame::Frame;
use super::groups::parse_filter;
use super::node::now_ms;
use super::requests::{Refusal, Reply, Request};
use super::topics::Access;
use super::{positions, retry};

const MAX_COUNT: usize = 1024;
/// A longer message still goes, alone.
pub const MAX_BYTES: usize = 1 << 20;
/// A pull that has passed over so many messages says where it has got to.
const MAX_SCAN: u64 = 16 << 10;
const TAG_OVERHEAD: usize = 128;
const MAX_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
struct Wanted {
    topic: String,
    queue: u32,
    from: i64,
    filter: Filter,
    max_count: usize,
    max_bytes: usize,
    delay: Duration,
}

#[derive(Debug)]
struct Found {
    status: i32,
    body: Vec<u8>,
    next: QueueOffset,
    bounds: Range<QueueOffset>,
    /// How long until the next message falls due, if there is one.
    due_in: Option<Duration>,
    reader: Reader,
}

pub async fn pull(request: &Request) -> Reply {
    let (node, flags): (_, u32) = (&*request.node, request.field("sysFlag")?);
    let (topic, queue): (String, u32) = (request.field("topic")?, request.field("queueId")?);
    node.topics.check(&topic, queue, Access::Read)?;
    let at_most = |asked: Option<i64>, limit: usize| {
        asked.filter(|&asked| asked > 0).map_or(limit, |asked| limit.min(asked as usize))
    };
    let mut wanted = Wanted {
        from: request.field("queueOffset")?,
        filter: filter(request, &topic, flags)?,
        max_count: at_most(request.optional("maxMsgNums")?, MAX_COUNT),
        max_bytes: at_most(request.optional("maxMsgBytes")?, MAX_BYTES),
        delay: retry::delay(node, &topic, queue),
        topic,
        queue,
    };
    let patience =
        if flags & pull::WAITS == 0 { 0 } else { request.field::<i64>("suspendTimeoutMillis")?.max(0) };
    let deadline = Instant::now() + Duration::from_millis(patience as u64).min(MAX_WAIT);
    node.topics.create_if_absent(&wanted.topic);
    if flags & pull::COMMITS != 0 {
        // The pull goes on, since its response is what tells a consumer where the queue ends.
        if let Err(refusal) = positions::update(request).await {
            node.warn(format_args!("a position is not kept: {}", refusal.remark));
        }
    }

    let (closing, asked_from) = (&request.peer().closing, wanted.from);
    loop {
        let (turn, attempt) = (request.room().await?, wanted.clone());
        let Found { mut status, body, next, bounds, due_in, mut reader } =
            node.on_store(&node.pools.reads, move |store| attempt.read(store)).await?;
        node.positions.ends.advance(&wanted.topic, queue, bounds.end);
        if status != status::PULL_NOT_FOUND || Instant::now() >= deadline || closing.is_cancelled() {
            if status == status::PULL_NOT_FOUND && next.0 as i64 != asked_from {
                status = status::PULL_RETRY_IMMEDIATELY;
            }
            let offsets = Frame::new(status)
                .with("nextBeginOffset", next)
                .with("minOffset", bounds.start)
                .with("maxOffset", bounds.end);
            return Ok(offsets.with("suggestWhichBrokerId", 0).with_body(body));
        }
        drop(turn);
        wanted.from = next.0 as i64;
        let news = async {
            match due_in {
                Some(time) => sleep(time).await,
                None => reader.arrival().await.map_err(|error| node.refusal(&error))?,
            }
            Ok(())
        };
        closing
            .run_until_cancelled(timeout_at(deadline, news))
            .await
            .and_then(Result::ok)
            .unwrap_or(Ok::<(), Refusal>(()))?;
    }
}

fn filter(request: &Request, topic: &str, flags: u32) -> Reply<Filter> {
    if flags & pull::CLASS_FILTER != 0 {
        return Err(Refusal::unsupported(status::SUBSCRIPTION_PARSE_FAILED, "a class filter"));
    }
    // A waiting pull holds its tags twice.
    let charge = |expression: &str| {
        request.charge(2 * expression.len() + expression.matches("||").count() * TAG_OVERHEAD)
    };
    let expression = request.frame.text("subscription").unwrap_or_default();
    let given = parse_filter(request.frame.text("expressionType"), expression)?;
    if flags & pull::HAS_SUBSCRIPTION != 0 {
        charge(expression);
        return Ok(given);
    }
    let (group, roles) = (request.field::<String>("consumerGroup")?, request.peer().roles.borrow());
    let subscription = roles.subscription(&group, topic).ok_or_else(|| {
        Refusal::new(
            status::SUBSCRIPTION_NOT_EXIST,
            format_args!("no heartbeat has subscribed group {group} to {topic}"),
        )
    })?;
    // An older filter would skip messages that the consumer now wants.
    if subscription.sub_version < request.optional("subVersion")?.unwrap_or(0) {
        return Err(Refusal::new(
            status::SUBSCRIPTION_NOT_LATEST,
            "the last heartbeat had an older subscription",
        ));
    }
    subscription.filter().inspect(|_| charge(&subscription.sub_string))
}

impl Wanted {
    fn read(self, store: &Store) -> uringlog::Result<Found> {
        let mut reader = store.reader(&self.topic, self.queue, Start::Latest)?.with_filter(self.filter);
        let bounds = reader.bounds()?;
        let next = QueueOffset(self.from.max(0) as u64).clamp(bounds.start, bounds.end);
        let mut found =
            Found { status: status::PULL_OFFSET_MOVED, body: Vec::new(), next, bounds, due_in: None, reader };
        if next.0 as i64 != self.from {
            return Ok(found);
        }
        found.reader.seek(Start::At(next))?;
        let scan_end = QueueOffset(next.0 + MAX_SCAN);
        let records = found.reader.next_batch_before(scan_end, self.max_count, self.max_bytes)?;
        found.next = found.reader.position();
        found.bounds.end = found.bounds.end.max(found.next);
        let now = now_ms();
        for record in records {
            let early = (record.store_ms().saturating_add(self.delay.as_millis() as i64)).saturating_sub(now);
            if early > 0 && !self.delay.is_zero() {
                (found.next, found.due_in) =
                    (record.queue_offset(), Some(Duration::from_millis(early as u64)));
                break;
            }
            found.body.extend(record.as_bytes());
        }
        found.status = match found.body.is_empty() {
            false => status::SUCCESS,
            true if found.next >= scan_end => status::PULL_RETRY_IMMEDIATELY,
            true => status::PULL_NOT_FOUND,
        };
        Ok(found)
    }
}
