//! Pops, which claim jobs from a group's work queue: RocketMQ's PopMessageProcessor.
//!
//! A pop is served from all queues of the topic, whichever it names. The client makes each message's handle from the
//! response's `popTime`, `invisibleTime` and `reviveQid`, which here are the lease's start, its length and its token.
//!
//! Invariant: messages are sent only once their claim is acknowledged. Until then, a pop that ends gives them back.

use std::time::Duration;

use futures::FutureExt;
use tokio::time::{Instant, sleep_until};

use super::pull::{self, MAX_BYTES, MAX_COUNT};
use super::request::Request;
use super::response::{ErrorResponse, Reply, success};
use crate::format::origin;
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::frame::Frame;
use crate::rocketmq::topics::Access;
use crate::server::shared::access::Right;
use crate::server::shared::groups::{GroupQueue, check_consumer_group, parse_filter};
use crate::server::shared::{Shared, Work};
use crate::store::jobs::Look;
use crate::{Job, Record, WorkOptions};

const MAX_INVISIBLE_MS: i64 = 366 * 24 * 3600 * 1000;
/// A pop that is still passing over messages ends this long after its time.
const MAX_OVERRUN: Duration = Duration::from_millis(500);
/// The `initMode` by which a new group asks to begin at the end.
const FROM_LATEST: i32 = 1;

/// Claims jobs, and waits for some as long as the pop allows.
pub async fn pop(shared: &Shared, request: &Request) -> Reply {
    let key = GroupQueue { group: request.field("consumerGroup")?, topic: request.field("topic")?, queue: 0 };
    let GroupQueue { group, topic, .. } = &key;
    check_consumer_group(group)?;
    shared.topics.check(topic, 0, Access::Read)?;
    pull::check_group(shared, request, group, topic)?;
    let invisible_ms = invisible_time(request, 1)?;
    let options = parse_options(request, invisible_ms)?;
    let count = pull::at_most(request.optional("maxMsgNums"), MAX_COUNT);
    let mut deadline = Instant::now() + pull::limit_wait(request, request.optional("pollTime").unwrap_or(0));
    shared.topics.create_if_absent(topic, 0, None);
    shared.positions.check_room(&key)?;
    let popped = shared.jobs.open(group, topic, request.optional("initMode") == Some(FROM_LATEST)).await?;
    let queue = popped.with_options(options)?;

    let closing = &request.peer().closing;
    let mut watch = None;
    loop {
        let mut turn = Box::pin(request.take_turn());
        let turn = match (&mut turn).now_or_never() {
            Some(turn) => turn?,
            None => {
                // A slow connection must not keep the others from their jobs.
                watch = None;
                turn.await?
            }
        };
        // The accounts and the group's settings may have changed while the pop waited.
        request.check_account(
            |account| pull::may_pull(account, &key),
            format_args!("read topic {topic} in group {group}"),
        )?;
        pull::check_group(shared, request, group, topic)?;
        if closing.is_cancelled() {
            return Ok(no_jobs(status::POLLING_TIMEOUT, invisible_ms));
        }
        let looking = queue.clone();
        let idle = match shared.store.run(Work::Jobs, move |_| looking.look(count, MAX_BYTES)).await? {
            Look::Again if Instant::now() < deadline + MAX_OVERRUN && !shared.stopping.is_cancelled() => {
                continue;
            }
            Look::Again => return Ok(no_jobs(status::POLLING_TIMEOUT, invisible_ms)),
            Look::None(idle) => idle,
            Look::Jobs(jobs, ticket) => {
                drop(watch);
                let response = to_response(shared, request, &key, &jobs, invisible_ms).await;
                drop(turn);
                let acknowledged = shared.store.acknowledged(ticket).await;
                if acknowledged.is_err() || request.peer().is_gone() {
                    shared.jobs.give_back(jobs).await;
                    return acknowledged
                        .map(|_| no_jobs(status::POLLING_TIMEOUT, invisible_ms))
                        .map_err(Into::into);
                }
                shared.traffic.add_pulled(topic, group, jobs.iter().map(Job::record));
                jobs.into_iter().for_each(Job::forget);
                return Ok(response);
            }
        };
        drop(turn);
        if Instant::now() >= deadline || shared.stopping.is_cancelled() {
            let code = if idle.refusal.is_some() { status::POLLING_FULL } else { status::POLLING_TIMEOUT };
            let remark =
                idle.refusal.inspect(|limit| shared.warnings.warn(limit)).map(|limit| limit.to_string());
            return Ok(Frame { remark, ..no_jobs(code, invisible_ms) });
        }

        // The long poll. One pop at a time watches the work queue, so that a new message does not wake them all.
        let wait = async {
            if watch.is_none() {
                watch = Some(popped.watch.lock().await);
            }
            queue.wait_async(&idle).await
        };
        tokio::select! {
            biased;
            waited = wait => waited.map_err(|error| shared.store.report(error))?,
            () = sleep_until(deadline) => {}
            () = closing.cancelled() => {}
            () = shared.stopping.cancelled(), if shared.identity.leadership.is_some() => {}
            () = request.peer().in_the_way.notified() => deadline = Instant::now(),
            () = pull::until_denied(request, &key) => {}
        }
    }
}

/// The field `invisibleTime`, which must be `least` or more.
pub(super) fn invisible_time(request: &Request, least: i64) -> Reply<i64> {
    let millis: i64 = request.field("invisibleTime")?;
    if !(least..=MAX_INVISIBLE_MS).contains(&millis) {
        let text = format!("the invisible time must be from {least} ms to 366 days, not {millis} ms");
        return Err(ErrorResponse::system(text));
    }
    Ok(millis)
}

/// The proxy and the clients decide for themselves when a message is a dead letter, and send it back.
fn parse_options(request: &Request, invisible_ms: i64) -> Reply<WorkOptions> {
    let expression = request.frame.text("exp").unwrap_or_default();
    let filter = parse_filter(request.frame.text("expType"), expression)?;
    pull::count_filter(request, expression)?;
    let options = WorkOptions::default().max_attempts(u32::MAX).filter(filter);
    Ok(options
        .lease(Duration::from_millis(invisible_ms as u64))
        .ordered(request.optional("order").unwrap_or(false)))
}

async fn to_response(
    shared: &Shared,
    request: &Request,
    key: &GroupQueue,
    jobs: &[Job],
    invisible_ms: i64,
) -> Frame {
    let GroupQueue { group, topic, .. } = key;
    request.permit.reserve(jobs.iter().map(|job| job.record().as_bytes().len()).sum()).await;
    let mut body = Vec::new();
    for job in jobs {
        let record = job.record();
        // The topic may hold copies from others. One that is withheld comes again when its lease ends.
        if let Some(denied) = denied_topic(shared, request, topic, record) {
            let why = format!("its account may not read topic {denied}");
            shared
                .warnings
                .warn(format_args!("a message in {topic} is withheld from group {group}, since {why}"));
            continue;
        }
        let start = body.len();
        body.extend_from_slice(record.as_bytes());
        let earlier_attempts = (job.attempt() - 1).try_into().unwrap_or(i32::MAX);
        record
            .view()
            .set_redeliveries(&mut body[start..], record.redeliveries().saturating_add(earlier_attempts));
    }
    match jobs.first().filter(|_| !body.is_empty()) {
        Some(job) => lease_fields(success(), job.lease_until_ms(), invisible_ms, job.token()).with_body(body),
        None => no_jobs(status::POLLING_TIMEOUT, invisible_ms),
    }
}

/// The name of a broker's retry topic can be split in several ways, and only those count that give a topic which exists.
fn denied_topic<'a>(shared: &Shared, request: &Request, topic: &str, record: &'a Record) -> Option<&'a str> {
    if record.topic() == topic {
        return request.denied_topic(record);
    }
    let mut origins =
        origin::topics_of(record.view()).skip(1).filter(|origin| shared.topics.get(origin).is_ok());
    origins.find(|&origin| origin != record.topic() && request.check_topic(origin, Right::Subscribe).is_err())
}

fn no_jobs(code: i32, invisible_ms: i64) -> Frame {
    lease_fields(Frame::new(code), invisible_ms, invisible_ms, 0)
}

/// Clients need `restNum` to be there, and do nothing with it.
pub(super) fn lease_fields(response: Frame, until_ms: i64, invisible_ms: i64, token: u32) -> Frame {
    let response = response.with("popTime", until_ms - invisible_ms).with("invisibleTime", invisible_ms);
    response.with("reviveQid", token).with("restNum", 0)
}
