//! Deciding prepared messages, and asking producers about those that stay undecided.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use uringlog::{LogOffset, Message, Record, Transaction};

use super::codes::request::CHECK_TRANSACTION;
use super::codes::status;
use super::frame::Frame;
use super::node::{Node, now_ms};
use super::parcel::Parcel;
use super::requests::{Refusal, Reply, Request, success};
use super::topics::{ABANDONED, Access};

const COMMIT: u32 = 8;
const ROLL_BACK: u32 = 12;
/// A producer has this long to decide by itself.
const FIRST_CHECK: Duration = Duration::from_secs(6);
/// An undecided message holds retention back. So after this many questions, or at this age, it moves to a topic
/// of its own. The count is RocketMQ's.
const MAX_CHECKS: u32 = 15;
const MAX_AGE_MS: i64 = 72 * 3600 * 1000;

pub async fn end(request: &Request) -> Reply {
    let (node, offset) = (&*request.node, LogOffset(request.field("commitLogOffset")?));
    let commits = match request.field("commitOrRollback")? {
        COMMIT => true,
        ROLL_BACK => false,
        0 => return Ok(success()),
        other => return Err(Refusal::error(format_args!("{other} is no decision"))),
    };
    let record = node.on_store(&node.pools.reads, move |store| store.read(offset)).await?;
    // After a power cut, a flush strategy that can lose messages may have given the offset to another.
    let is_another = record
        .property("UNIQ_KEY")
        .zip(request.frame.text("msgId"))
        .is_some_and(|(stored, named)| stored != named);
    if is_another || record.property("PGROUP") != Some(&request.field::<String>("producerGroup")?) {
        return Err(Refusal::error(format_args!(
            "the record at {offset} is not this producer's transaction"
        )));
    }
    // `Store::commit` and `Store::roll_back` append the same records, but block under back-pressure.
    let decision = if commits {
        record.to_message().transaction(Transaction::Committed(offset))
    } else {
        Message::new(record.topic(), b"").queue(record.queue()).transaction(Transaction::RolledBack(offset))
    };
    let ticket = node.append(&[decision]).await?;
    ticket.await.map(|_| success()).map_err(|error| node.refusal(&error))
}

pub async fn keep_asking(node: Rc<Node>) {
    let mut asked = HashMap::new();
    while node.pause(node.args.transaction_check).await {
        if let Err(refusal) = ask_round(&node, &mut asked).await {
            node.warn(format_args!("cannot settle undecided transactions: {}", refusal.remark));
        }
    }
}

async fn ask_round(node: &Node, asked: &mut HashMap<LogOffset, u32>) -> Reply<()> {
    let undecided = node.on_store(&node.pools.listings, |store| store.undecided()).await?;
    asked.retain(|offset, _| undecided.binary_search_by_key(offset, Record::offset).is_ok());
    for record in &undecided {
        // Finding a producer looks at every connection.
        let cost = 2 + node.peers.borrow().len() / 16;
        node.group_pacer.admit(cost).await;
        if node.stopping.is_cancelled() {
            break;
        }
        // One without a group was prepared through the library, and is its owner's to decide.
        let Some(group) = record.property("PGROUP") else { continue };
        let immunity =
            record.property("CHECK_IMMUNITY_TIME_IN_SECONDS").and_then(|seconds| seconds.parse().ok());
        let first = immunity.map_or(FIRST_CHECK.min(node.args.transaction_check), Duration::from_secs);
        let (age_ms, count) = (now_ms() - record.store_ms(), asked.entry(record.offset()).or_default());
        // Age alone does not count just after a start, when producers have not yet come back.
        if *count >= MAX_CHECKS || age_ms > MAX_AGE_MS && has_run_for_long(node) {
            let warn = |refusal: Refusal| {
                node.warn(format_args!(
                    "the transaction at log offset {} stays undecided: {}",
                    record.offset(),
                    refusal.remark
                ))
            };
            abandon(node, record).await.unwrap_or_else(warn);
        } else if age_ms.max(0) as u128 >= first.as_millis() {
            *count += u32::from(ask(node, group, record));
        }
    }
    Ok(())
}

fn has_run_for_long(node: &Node) -> bool {
    node.started.elapsed() > node.args.transaction_check * MAX_CHECKS
}

/// Returns whether the group has a producer to ask.
fn ask(node: &Node, group: &str, record: &Record) -> bool {
    let peers = node.peers.borrow();
    let producers: Vec<_> = peers.values().filter(|peer| peer.roles.borrow().produces_for(group)).collect();
    let id = record.property("UNIQ_KEY").map_or_else(|| record.id().to_string(), str::to_owned);
    fastrand::choice(producers).is_some_and(|producer| {
        let question = Frame::new(CHECK_TRANSACTION)
            .with("topic", record.topic())
            .with("bname", &node.name)
            .with("commitLogOffset", record.offset())
            .with("tranStateTableOffset", 0)
            .with("offsetMsgId", record.id())
            .with("msgId", &id)
            .with("transactionId", &id);
        producer.tell(question.with_body(record.as_bytes()))
    })
}

/// One record both decides the transaction and keeps the message.
async fn abandon(node: &Node, record: &Record) -> Reply<()> {
    node.topics.check(ABANDONED, 0, Access::Write)?;
    let parcel = |names_topic: bool| {
        let transaction = Transaction::Committed(record.offset());
        let mut parcel = Parcel { topic: ABANDONED.into(), queue: 0, transaction, ..Parcel::of(record) };
        for item in &mut parcel.items {
            item.remove("TRAN_MSG");
            if names_topic {
                item.set_if_absent("REAL_TOPIC", record.topic());
            }
        }
        parcel
    };
    match parcel(true).store(node).await {
        // Its properties have no room for one more.
        Err(refusal) if refusal.code == status::MESSAGE_ILLEGAL => parcel(false).store(node).await?,
        stored => stored?,
    };
    tracing::warn!(
        "nobody decided the transaction at log offset {}; its message is now in {ABANDONED}",
        record.offset()
    );
    Ok(())
}
