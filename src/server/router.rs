//! Takes each request from the transport to its handler, and sends the handler's response.

use std::rc::Rc;
use std::time::Instant;

use tokio::task::spawn_local;

use super::handlers::{
    ErrorResponse, Reply, Request, Session, access, acks, consumers, group_admin, groups, locks, lookup,
    node, pop, positions, progress, pull, recall, retry, routes, send, topics, transactions,
};
use super::metrics::Metrics;
use super::net::{ConnectionId, Pacer, Permit, Service, catch_panic};
use super::shared::Shared;
use crate::rocketmq::remoting::codes::request::*;
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::frame::Frame;

/// The [`Service`] that answers the requests of all connections.
#[derive(Debug)]
pub struct Router {
    pub shared: Rc<Shared>,
    pub metrics: Rc<Metrics>,
    /// Paces work that grows with the number of connections or groups.
    pub group_pacer: Rc<Pacer>,
}

/// The handler of every request but a send.
async fn handle(shared: &Shared, request: &Request) -> Reply {
    match request.frame.code {
        END_TRANSACTION => transactions::end(shared, request).await,
        PULL | LITE_PULL => pull::pull(shared, request).await,
        POP => pop::pop(shared, request).await,
        ACK => acks::ack(shared, request).await,
        BATCH_ACK => acks::ack_batch(shared, request).await,
        CHANGE_INVISIBLE_TIME => acks::change_invisible_time(shared, request).await,
        RECALL => recall::recall(shared, request).await,
        SEND_BACK => retry::send_back(shared, request).await,
        QUERY_POSITION => positions::query(shared, request).await,
        UPDATE_POSITION => positions::update(shared, request).await,
        MIN_OFFSET | MAX_OFFSET | SEARCH_BY_TIME => lookup::offset(shared, request).await,
        EARLIEST_TIME => lookup::earliest_time(shared, request).await,
        QUERY_BY_KEY => lookup::by_key(shared, request).await,
        VIEW_BY_ID => lookup::by_id(shared, request).await,
        HEARTBEAT => groups::heartbeat(shared, request),
        UNREGISTER_CLIENT => groups::unregister(shared, request),
        LIST_CONSUMERS => groups::list_consumers(shared, request).await,
        CHECK_SUBSCRIPTION => groups::check_subscription(request),
        LOCK_QUEUES | UNLOCK_QUEUES => locks::lock_or_unlock(shared, request).await,
        CREATE_TOPIC => topics::create(shared, request).await,
        DELETE_TOPIC => topics::delete(shared, request).await,
        TOPIC_CONFIG => topics::config(shared, request),
        ALL_TOPIC_CONFIGS => topics::all_configs(shared, request).await,
        TOPIC_STATS => topics::stats(shared, request).await,
        ROUTE | CLUSTER_INFO | LIST_TOPICS | SYSTEM_NAMES | DELETE_ROUTE | DELETE_KEY => {
            routes::answer(shared, request).await
        }
        SET_GROUP => group_admin::set(shared, request).await,
        DELETE_GROUP => group_admin::delete(shared, request).await,
        GROUP_CONFIG => group_admin::config(shared, request),
        LIST_GROUPS => group_admin::list(shared, request).await,
        GROUP_FORBIDDEN => group_admin::forbid(shared, request).await,
        TOPIC_CONSUMERS => group_admin::of_topic(shared, request).await,
        CONSUMER_CONNECTIONS => group_admin::consumers(shared, request).await,
        PRODUCER_CONNECTIONS => group_admin::producers(shared, request).await,
        CONSUME_STATS => progress::stats(shared, request).await,
        ALL_PRODUCERS => group_admin::all_producers(shared, request).await,
        SYSTEM_TOPICS => Ok(routes::system_topics()),
        CONSUMER_STATUS => consumers::status(shared, request).await,
        CONSUME_DIRECTLY => consumers::deliver(shared, request).await,
        ALL_CONSUME_STATS => progress::all_stats(shared, request).await,
        TIME_SPANS => progress::time_spans(shared, request).await,
        RESET_GROUP => progress::reset(shared, request).await,
        RUNTIME_INFO => node::runtime(shared).await,
        BROKER_CONFIG => node::config(shared),
        TRAFFIC => node::traffic(shared, request),
        code => {
            let feature = match code {
                SEND_REPLY | SEND_REPLY_V2 => "request and reply, ",
                QUERY_ASSIGNMENT | SET_REQUEST_MODE => "assigning queues to a classic client in pop mode, ",
                UPDATE_BROKER_CONFIG => "changing a setting while the server runs, ",
                REPLICATION_STATUS => {
                    "a broker's view of its slaves, in whose place there is `uringlog cluster status`, "
                }
                _ => "",
            };
            Err(ErrorResponse::unsupported(
                status::NOT_SUPPORTED,
                format_args!("{feature}request code {code}"),
            ))
        }
    }
}

impl Service for Router {
    type Session = Session;

    async fn begin(self: &Rc<Self>, session: &Rc<Session>, frame: Frame, permit: Permit) {
        // One read can bring thousands of frames, and other connections must get the thread in between.
        tokio::task::coop::consume_budget().await;
        if frame.is_response() {
            return self.shared.calls.answer(permit.peer().id, frame);
        }
        self.metrics.count_request();
        let mut request = Request { frame, session: Rc::clone(session), permit, signer: None };
        if let Err(denied) = access::admit(&self.shared, &mut request) {
            let address = request.peer().address;
            self.shared.warnings.warn(format_args!("a request from {address} was denied: {}", denied.remark));
            return self.respond(&request, Err(denied));
        }
        if matches!(request.frame.code, SEND | SEND_V2 | SEND_BATCH) {
            return self.begin_send(request).await;
        }
        // A fleet of consumers sends these all at once. Waiting here also keeps a connection from starting many.
        if let Some(cost) = groups::cost(&self.shared, &request) {
            self.group_pacer.admit(cost).await;
        }
        let router = Rc::clone(self);
        spawn_local(async move {
            let reply = panic_to_error(handle(&router.shared, &request)).await;
            router.respond(&request, reply);
        });
    }

    async fn disconnect(&self, connection: ConnectionId) {
        let groups = self.shared.groups.consumer_group_count(connection);
        if groups > 0 {
            self.group_pacer.admit(groups).await;
        }
        self.shared.groups.leave_all(connection);
    }
}

impl Router {
    /// Returns once the send has its place in the log, so that pipelined sends keep their order.
    async fn begin_send(self: &Rc<Self>, mut request: Request) {
        let began = Instant::now();
        let appended = match panic_to_error(send::append(&self.shared, &mut request)).await {
            Ok(appended) => appended,
            Err(error) => return self.respond(&request, Err(error)),
        };
        let router = Rc::clone(self);
        spawn_local(async move {
            let reply = panic_to_error(appended.acknowledge(&router.shared)).await;
            router.shared.traffic.add_send_time(began.elapsed());
            router.respond(&request, reply);
        });
    }

    fn respond(&self, request: &Request, reply: Reply) {
        if reply.is_err() {
            self.metrics.count_refusal();
        }
        if !request.frame.is_one_way() {
            let response = reply.unwrap_or_else(ErrorResponse::into_frame);
            request.peer().send(response.answering(&request.frame));
        } else if let Err(ErrorResponse { remark, .. }) = reply {
            let address = request.peer().address;
            self.shared.warnings.warn(format_args!("a one-way request from {address} was refused: {remark}"));
        }
    }
}

/// A panic fails only its own request.
async fn panic_to_error<T>(handler: impl Future<Output = Reply<T>>) -> Reply<T> {
    match catch_panic(handler).await {
        Ok(reply) => reply,
        Err(panic) => Err(ErrorResponse::system(format_args!("the request's handler {panic}"))),
    }
}

#[cfg(test)]
#[tokio::test]
async fn a_request_whose_handler_panics_is_answered_with_an_error() {
    let error = panic_to_error::<()>(async { panic!("on purpose") }).await.unwrap_err();
    assert_eq!(error.code, status::SYSTEM_ERROR);
    assert_eq!(error.remark, "the request's handler panicked: on purpose");
}
