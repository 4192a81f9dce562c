//! The table of processors, and what each is given.

use std::fmt::Display;
use std::rc::Rc;
use std::str::FromStr;

use serde::de::DeserializeOwned;
use tokio::sync::MutexGuard;
use tokio::task::spawn_local;

use super::codes::request::*;
use super::codes::status;
use super::frame::Frame;
use super::node::Node;
use super::peer::{Peer, Share};
use super::tasks::catch_panic;
use super::{groups, locks, lookup, positions, pull, retry, routes, send, transactions};

/// JSON takes several times its length once it is parsed.
const MAX_JSON_BODY: usize = 1 << 20;

pub type Reply<T = Frame> = Result<T, Refusal>;

#[derive(Clone, Debug)]
pub struct Refusal {
    pub code: i32,
    pub remark: String,
}

#[derive(Debug)]
pub struct Request {
    pub node: Rc<Node>,
    pub frame: Frame,
    share: Share,
}

/// Returns when the connection may go on to its next request. By then a send has its place in the log, so
/// pipelined sends keep their order.
pub async fn begin(node: &Rc<Node>, share: Share, frame: Frame) {
    tokio::task::coop::consume_budget().await;
    // We make only one-way requests, so no response is awaited.
    if frame.is_response() {
        return;
    }
    node.requests.update(|count| count + 1);
    let mut request = Request { node: Rc::clone(node), frame, share };
    if matches!(request.frame.code, SEND | SEND_V2 | SEND_BATCH) {
        match refuse_on_panic(send::append(&mut request)).await {
            Ok(sent) => {
                spawn_local(async move {
                    let reply = refuse_on_panic(sent.acknowledge(&request.node)).await;
                    request.answer(reply);
                });
            }
            Err(refusal) => request.answer(Err(refusal)),
        }
        return;
    }
    // A fleet of consumers sends these all at once. Waiting here also keeps a connection from starting many.
    if let Some(cost) = groups::cost(&request) {
        node.group_pacer.admit(cost).await;
    }
    spawn_local(async move { request.answer(refuse_on_panic(process(&request)).await) });
}

/// A panic fails only its own request. The panic hook has printed it already.
async fn refuse_on_panic<T>(work: impl Future<Output = Reply<T>>) -> Reply<T> {
    let outcome = catch_panic(work).await;
    outcome.unwrap_or_else(|panic| Err(Refusal::error(format_args!("the request's handler {panic}"))))
}

async fn process(request: &Request) -> Reply {
    match request.frame.code {
        END_TRANSACTION => transactions::end(request).await,
        PULL | LITE_PULL => pull::pull(request).await,
        SEND_BACK => retry::send_back(request).await,
        QUERY_POSITION => positions::query(request).await,
        UPDATE_POSITION => positions::update(request).await.map(|()| success()),
        MIN_OFFSET | MAX_OFFSET | SEARCH_BY_TIME => lookup::offset(request).await,
        EARLIEST_TIME => lookup::earliest_time(request).await,
        QUERY_BY_KEY => lookup::by_key(request).await,
        VIEW_BY_ID => lookup::by_id(request).await,
        HEARTBEAT => groups::heartbeat(request),
        UNREGISTER_CLIENT => groups::unregister(request),
        LIST_CONSUMERS => groups::list_consumers(request).await,
        CHECK_SUBSCRIPTION => groups::check_subscription(request),
        LOCK_QUEUES | UNLOCK_QUEUES => locks::lock_or_unlock(request),
        CREATE_TOPIC => routes::create_topic(request).await,
        ROUTE => routes::route(request),
        code => Err(Refusal::unsupported(status::NOT_SUPPORTED, format_args!("request code {code}"))),
    }
}

pub fn success() -> Frame {
    Frame::new(status::SUCCESS)
}

impl Refusal {
    pub fn new(code: i32, remark: impl Display) -> Self {
        // It may quote the request.
        Self { code, remark: format!("{:.500}", remark.to_string()) }
    }

    pub fn error(remark: impl Display) -> Self {
        Self::new(status::SYSTEM_ERROR, remark)
    }

    pub fn unsupported(code: i32, what: impl Display) -> Self {
        Self::new(code, format_args!("{what} is not supported by uringlog"))
    }
}

impl Request {
    pub fn peer(&self) -> &Rc<Peer> {
        &self.share.peer
    }

    /// Counts more memory against the connection, until this request is answered.
    pub fn charge(&self, bytes: usize) {
        self.share.grow(bytes);
    }

    /// See [`Peer::room`].
    pub async fn room(&self) -> Reply<MutexGuard<'_, ()>> {
        self.peer().room().await.ok_or_else(|| Refusal::error("the connection is closed"))
    }

    pub fn field<T: FromStr>(&self, name: &str) -> Reply<T> {
        self.optional(name)?.ok_or_else(|| Refusal::error(format_args!("the header lacks the field {name}")))
    }

    pub fn optional<T: FromStr>(&self, name: &str) -> Reply<Option<T>> {
        let parse = |text: &str| {
            text.parse().map_err(|_| Refusal::error(format_args!("the field {name} cannot be {text:?}")))
        };
        self.frame.text(name).map(parse).transpose()
    }

    pub fn json_body<T: DeserializeOwned>(&self) -> Reply<T> {
        if self.frame.body.len() > MAX_JSON_BODY {
            return Err(Refusal::error(format_args!(
                "the body of this request may have {MAX_JSON_BODY} bytes"
            )));
        }
        serde_json::from_slice(&self.frame.body)
            .map_err(|cause| Refusal::error(format_args!("the body is malformed: {cause}")))
    }

    fn answer(&self, reply: Reply) {
        let response = reply.unwrap_or_else(|Refusal { code, remark }| {
            self.node.refusals.update(|count| count + 1);
            if self.frame.is_one_way() {
                self.node.warn(format_args!(
                    "a one-way request from {} was refused: {remark}",
                    self.peer().address
                ));
            }
            Frame { remark: Some(remark), ..Frame::new(code) }
        });
        if !self.frame.is_one_way() {
            self.peer().send(&response.answering(&self.frame));
        }
    }
}

#[cfg(test)]
#[tokio::test]
async fn a_request_whose_handler_panics_is_answered_with_an_error() {
    let refusal = refuse_on_panic::<()>(async { panic!("on purpose") }).await.unwrap_err();
    assert_eq!(refusal.code, status::SYSTEM_ERROR);
    assert_eq!(refusal.remark, "the request's handler panicked: on purpose");
}
