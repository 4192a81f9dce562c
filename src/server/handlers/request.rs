//! A request as its handler gets it.

use std::rc::Rc;
use std::sync::Arc;

use serde_json::Value;
use tokio::sync::{Mutex, MutexGuard};

use super::response::{ErrorResponse, Reply};
use crate::Record;
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::frame::Frame;
use crate::rocketmq::remoting::lenient::{self, FromField};
use crate::server::net::{Peer, Permit};
use crate::server::shared::access::{Account, Right, Signer};

/// JSON takes several times its length once it is parsed.
const MAX_JSON_BODY: usize = 1 << 20;

/// What is reserved for a response of unknown length.
const LARGE_RESPONSE: usize = 1 << 20;

/// The locks that the requests of one connection share.
#[derive(Debug, Default)]
pub struct Session {
    /// Held by a request that reads or updates a position, so that those take effect in the order they came.
    pub position_order: Mutex<()>,
    /// Held by a request while it has a copy of a stored message, so that there is one such copy at most.
    pub message_copy: Mutex<()>,
}

/// A frame, with its connection's session and the permit that counts its memory.
#[derive(Debug)]
pub struct Request {
    pub frame: Frame,
    pub session: Rc<Session>,
    pub permit: Permit,
    /// Who has signed it. `None` if the server has no accounts.
    pub signer: Option<Signer>,
}

impl Request {
    /// The connection that it came on.
    pub fn peer(&self) -> &Peer {
        self.permit.peer()
    }

    /// Call this before building a response that can be large, and whose length cannot be told beforehand.
    pub async fn reserve_large_response(&self) -> Reply<MutexGuard<'_, ()>> {
        let turn = self.take_turn().await?;
        self.permit.reserve(LARGE_RESPONSE).await;
        Ok(turn)
    }

    /// Call this before finding the messages for a response. See [`Peer::take_turn`].
    pub async fn take_turn(&self) -> Reply<MutexGuard<'_, ()>> {
        self.peer().take_turn().await.ok_or_else(|| ErrorResponse::system("the connection is closed"))
    }

    /// The records as they are in the log, once there is room for that in a response.
    pub async fn body_of(&self, records: &[Record]) -> Vec<u8> {
        let parts = Vec::from_iter(records.iter().map(Record::as_bytes));
        if !parts.is_empty() {
            self.permit.reserve(parts.iter().map(|part| part.len()).sum()).await;
        }
        parts.concat()
    }

    /// Fails unless the request's account has this right in the topic.
    pub fn check_topic(&self, topic: &str, right: Right) -> Reply<()> {
        let verb = if right == Right::Publish { "send to" } else { "read" };
        self.check_account(
            |account| account.may_use_topic(topic, right),
            format_args!("{verb} topic {topic}"),
        )
    }

    /// Fails unless the request's account may consume in the group.
    pub fn check_group(&self, group: &str) -> Reply<()> {
        self.check_account(|account| account.may_use_group(group), format_args!("consume in group {group}"))
    }

    /// Fails unless the request's account may read the record's topic, and those that its message has come from.
    pub fn check_record(&self, record: &Record) -> Reply<()> {
        match self.denied_topic(record) {
            Some(topic) => self.check_account(|_| false, format_args!("read topic {topic}")),
            None => Ok(()),
        }
    }

    /// The topic for which [`check_record`](Self::check_record) fails.
    pub fn denied_topic<'a>(&self, record: &'a Record) -> Option<&'a str> {
        self.signer.as_ref()?.account().map_or(Some(record.topic()), |account| account.denied_topic(record))
    }

    /// `action` completes the sentence "the account may not …".
    pub fn check_account(
        &self,
        may: impl Fn(&Account) -> bool,
        action: std::fmt::Arguments<'_>,
    ) -> Reply<()> {
        self.account_that(may, action).map(drop)
    }

    /// As [`check_account`](Self::check_account), and gives the account that has passed, which no reload changes.
    /// `None` if the server has no accounts.
    pub fn account_that(
        &self,
        may: impl Fn(&Account) -> bool,
        action: std::fmt::Arguments<'_>,
    ) -> Reply<Option<Arc<Account>>> {
        let Some(signer) = &self.signer else { return Ok(None) };
        match signer.account().filter(|account| may(account)) {
            None => Err(ErrorResponse::new(
                status::NO_PERMISSION,
                format_args!("account {} may not {action}", signer.name()),
            )),
            account => Ok(account),
        }
    }

    /// A field that the header must have.
    pub fn field<T: FromField>(&self, name: &str) -> Reply<T> {
        self.optional(name).ok_or_else(|| match self.frame.text(name) {
            Some(text) => ErrorResponse::system(format_args!("the field {name} cannot be {text:?}")),
            None => ErrorResponse::system(format_args!("the header lacks the field {name}")),
        })
    }

    /// A field that the header may have. As in a broker, one that makes no sense counts as missing.
    pub fn optional<T: FromField>(&self, name: &str) -> Option<T> {
        self.frame.text(name).and_then(T::from_field)
    }

    pub fn json_body(&self) -> Reply<Value> {
        if self.frame.body.len() > MAX_JSON_BODY {
            return Err(ErrorResponse::system(format_args!(
                "the body of this request may have {MAX_JSON_BODY} bytes"
            )));
        }
        lenient::parse(&self.frame.body)
            .map_err(|cause| ErrorResponse::system(format_args!("the body is malformed: {cause}")))
    }
}
