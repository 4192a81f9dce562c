//! Asks producers about transactions that stay undecided, and gives up on those that nobody decides.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::net::{Pacer, Peers};
use super::shared::{ServeError, ServeResult, Shared, Work};
use super::tasks::sleep_while_running;
use crate::format::origin::REAL_TOPIC;
use crate::format::properties::UNIQ_KEY;
use crate::rocketmq::remoting::codes::request::CHECK_TRANSACTION;
use crate::rocketmq::remoting::frame::Frame;
use crate::rocketmq::topics::{ABANDONED, Access};
use crate::rocketmq::{OwnedBatch, transactions};
use crate::{ErrorKind, LogOffset, Record};

/// Unless the settings say otherwise, a producer has this long to decide by itself.
const FIRST_CHECK: Duration = Duration::from_secs(6);
/// At this age, or after the last check, an undecided message moves to a topic of its own.
const MAX_AGE_MS: i64 = 72 * 3600 * 1000;

#[derive(Debug)]
pub struct TransactionChecker {
    pub shared: Rc<Shared>,
    pub peers: Rc<Peers>,
    pub pacer: Rc<Pacer>,
    /// The time between two rounds.
    pub interval: Duration,
    pub stopping: CancellationToken,
}

impl TransactionChecker {
    pub async fn run(self) {
        let started = Instant::now();
        let mut checks = HashMap::new();
        while sleep_while_running(&self.stopping, self.interval).await {
            if let Err(error) = self.check_all(&mut checks, started).await {
                self.shared.warnings.warn(format_args!("cannot settle undecided transactions: {error}"));
            }
        }
    }

    /// One round. `checks` counts how often a producer has been asked about each transaction.
    async fn check_all(&self, checks: &mut HashMap<LogOffset, u32>, started: Instant) -> ServeResult<()> {
        let undecided = self.shared.store.run(Work::List, |store| store.undecided()).await?;
        let max_checks = self.shared.config.transaction_max_checks;
        checks.retain(|offset, _| undecided.binary_search_by_key(offset, Record::offset).is_ok());
        for record in &undecided {
            // Finding a producer looks at every connection.
            self.pacer.admit(2 + self.peers.count() / 16).await;
            if self.stopping.is_cancelled() {
                break;
            }
            // A message without a group was prepared through the library, and that program must decide it.
            let Some(group) = record.property(transactions::GROUP) else { continue };
            let offset = record.offset();
            let count = checks.entry(offset).or_default();
            let age_ms = self.shared.now_ms() - record.store_ms();
            // Just after a start, producers have not reconnected yet, so age alone is no reason to give up.
            let is_too_old =
                age_ms > MAX_AGE_MS && started.elapsed() > self.interval.saturating_mul(max_checks);
            let is_due = age_ms.max(0) as u128 >= self.time_to_first_check(record).as_millis();
            if (is_due && *count >= max_checks) || is_too_old {
                if let Err(error) = self.abandon(record).await {
                    let warning = format!("the transaction at log offset {offset} stays undecided: {error}");
                    self.shared.warnings.warn(warning);
                }
            } else if is_due && self.ask_producer(group, record) {
                *count += 1;
            }
        }
        Ok(())
    }

    fn time_to_first_check(&self, record: &Record) -> Duration {
        match record.property(transactions::IMMUNITY).map(str::parse) {
            Some(Ok(seconds)) => Duration::from_secs(seconds),
            _ => self.shared.config.transaction_timeout.unwrap_or(FIRST_CHECK.min(self.interval)),
        }
    }

    /// Sends the check to a random producer of the group. Returns whether there was one that took it.
    fn ask_producer(&self, group: &str, record: &Record) -> bool {
        let groups = &self.shared.groups;
        let mut producers = groups.producers(group);
        // Anyone can claim a producer group, and the check carries the message.
        producers.retain(|&connection| groups.may_publish(connection, record.topic()));
        let connection = fastrand::choice(producers);
        let Some(producer) = connection.and_then(|connection| self.peers.get(connection)) else {
            return false;
        };
        let id = record.property(UNIQ_KEY).map_or_else(|| record.id().to_string(), str::to_owned);
        let check = Frame::new(CHECK_TRANSACTION)
            .with("topic", record.topic())
            .with("bname", &self.shared.identity.name)
            .with("commitLogOffset", record.offset())
            .with("tranStateTableOffset", 0)
            .with("offsetMsgId", record.id())
            .with("msgId", &id)
            .with("transactionId", &id)
            .with_body(record.as_bytes());
        producer.try_send(check.one_way())
    }

    /// Commits the message into [`ABANDONED`]. So one record both decides the transaction and keeps the message.
    async fn abandon(&self, record: &Record) -> ServeResult<()> {
        let Shared { topics, appender, store, .. } = &*self.shared;
        topics.check(ABANDONED, 0, Access::Write)?;
        let mut with_origin = abandoned_copy(record);
        for message in &mut with_origin.messages {
            message.set_property_if_absent(REAL_TOPIC, record.topic());
        }
        let ticket = match appender.append_batch(&with_origin).await {
            // Its properties have no room for one more.
            Err(ServeError::Store(error)) if error.kind() == ErrorKind::InvalidInput => {
                appender.append_batch(&abandoned_copy(record)).await?
            }
            appended => appended?,
        };
        store.acknowledged(ticket).await?;
        self.shared.warnings.warn(format_args!(
            "nobody decided the transaction at log offset {}; its message is now in {ABANDONED}",
            record.offset()
        ));
        Ok(())
    }
}

fn abandoned_copy(record: &Record) -> OwnedBatch {
    let mut copy = OwnedBatch { topic: ABANDONED.into(), queue: 0, ..transactions::committed_copy(record) };
    for message in &mut copy.messages {
        message.remove_properties(|name| name == REAL_TOPIC);
    }
    copy
}
