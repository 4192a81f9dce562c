//! Serving one node of a cluster.
//!
//! While the node leads, it serves its store as a lone server does. Otherwise it passes each connection on to the leader.
//! So only the leader has consumers, hands out queue locks and checks transactions. When the lead changes, all
//! connections are closed, and clients connect again as they do after a restart.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::handlers::ErrorResponse;
use super::net::listener::{Connections, accept_any};
use super::net::{ConnectionId, Permit, Service, Transport, http, relay};
use super::serving::{Host, Serving};
use super::shared::{Identity, Leadership, Pool};
use super::tasks::sleep_while_running;
use super::wiring::Listeners;
use super::{background, handover};
use crate::replication::{Lead, Node};
use crate::rocketmq::handover::has_brokers_files;
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::frame::Frame;
use crate::rocketmq::topics::storage;
use crate::sync::lock;
use crate::{ErrorKind, Result};

/// How often a connection that waits for a leader looks for one.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

struct Front {
    host: Host,
    node: Node,
    /// For what does not end with the lead.
    transport: Rc<Transport>,
    serving: RefCell<Option<Rc<Serving>>>,
    refused: Connections<Refuser>,
    /// The connections that are passed on, or wait for a leader.
    passing: Cell<usize>,
}

/// As [`serve_alone`](super::wiring::serve_alone).
pub async fn serve_node(
    host: Host,
    listeners: Listeners,
    node: Node,
    stopping: CancellationToken,
    on_ready: impl FnOnce(bool),
) -> Result<()> {
    let transport = host.transport(stopping.clone());
    let refused = Connections::new(Rc::clone(&transport), Rc::new(Refuser(node.clone())));
    let front =
        Rc::new(Front { host, node, transport, serving: RefCell::default(), refused, passing: Cell::new(0) });
    let listings = Pool::start("metrics", 1)?;
    let scrapes = async {
        let Some(listener) = listeners.metrics else { return };
        let shared = Rc::clone(&front);
        let render = async move || shared.render_metrics(&listings).await;
        http::serve_metrics(listener, Rc::clone(&front.transport), render).await;
    };
    let leading = async {
        let led = front.lead_when_elected().await;
        stopping.cancel();
        led
    };
    on_ready(front.host.on_ring);
    tokio::join!(leading, front.accept(listeners.clients), scrapes).0
}

impl Front {
    async fn lead_when_elected(&self) -> Result<()> {
        let mut lead = self.node.watch_lead();
        while sleep_while_running(&self.transport.stopping, POLL_INTERVAL).await {
            self.node.store().check_writable()?;
            let current = lead.borrow_and_update().clone();
            let Lead::Here { term } = current else {
                let changed = timeout(self.node.election_timeout(), lead.changed());
                self.transport.stopping.run_until_cancelled(changed).await;
                continue;
            };
            match self.lead(term).await {
                // The lead was lost at once.
                Err(error) if matches!(error.kind(), ErrorKind::NotLeader | ErrorKind::OutcomeUnknown) => {}
                led => led?,
            }
        }
        Ok(())
    }

    /// Serves the store until the lead is lost, or the server stops.
    async fn lead(&self, term: u64) -> Result<()> {
        let Host { config, identity, .. } = &self.host;
        let store = self.node.store();
        if !storage::is_in_log(store)? || has_brokers_files(store) {
            // The cluster's founder has what a lone store or a broker has left in its directory.
            handover::prepare(store, config)?;
            storage::write(store, storage::read(store)?.settings)?;
        }
        let cluster_id = self.node.status_async().await.group.unwrap_or_default();
        let name = config.name.clone().unwrap_or_else(|| format!("uringlog-{cluster_id:016x}"));
        let leadership = Leadership { term, ..Leadership::default() };
        self.find_others(&leadership).await;
        let identity = Identity { name, leadership: Some(leadership.clone()), ..identity.clone() };
        let stopping = self.transport.stopping.child_token();
        let (serving, tasks) = Serving::start(&self.host, identity, store, &stopping)?;
        let serving = Rc::new(serving);
        self.serving.replace(Some(Rc::clone(&serving)));

        let mut lead = self.node.watch_lead();
        let keep_routes_fresh = async {
            while sleep_while_running(&stopping, self.node.election_timeout() / 2).await {
                self.find_others(&leadership).await;
            }
        };
        tokio::select! {
            _ = lead.wait_for(|lead| *lead != Lead::Here { term }) => stopping.cancel(),
            () = keep_routes_fresh => {}
        }
        self.serving.take();
        serving.join(tasks).await?;
        if self.transport.stopping.is_cancelled()
            && let Err(error) = background::save_before_exit(&serving.shared).await
        {
            tracing::warn!("the last second's positions and new topics are not saved: {error}");
        }
        Ok(())
    }

    async fn find_others(&self, leadership: &Leadership) {
        let status = self.node.status_async().await;
        let others = status.members.iter().filter(|member| member.id != status.node).map(|member| {
            let answers = member.silent_for.is_some_and(|silence| silence < self.node.election_timeout());
            self.node.serves_at(member.id).filter(|_| answers).unwrap_or(self.host.identity.address)
        });
        *lock(&leadership.others) = others.collect();
    }

    async fn accept(self: &Rc<Self>, listeners: Vec<TcpListener>) {
        let mut tasks = JoinSet::new();
        while let Some((stream, address)) = accept_any(&listeners, &self.transport).await {
            while tasks.try_join_next().is_some() {}
            let limit = self.transport.max_connections;
            if self.passing.get() >= limit {
                self.host
                    .warnings
                    .warn(format_args!("refusing {address}: there are {limit} connections already"));
                continue;
            }
            self.passing.update(|count| count + 1);
            let front = Rc::clone(self);
            tasks.spawn_local(async move {
                front.direct(stream, address).await;
                front.passing.update(|count| count - 1);
            });
        }
        drop(listeners);
        tasks.shutdown().await;
        self.refused.join().await;
    }

    /// Serves a connection or passes it on. During an election it waits, so that the client sees a pause and no error.
    async fn direct(&self, mut stream: TcpStream, address: SocketAddr) {
        let Ok(Ok(origin)) = timeout(self.transport.idle_timeout, relay::origin(&mut stream)).await else {
            return;
        };
        let address = origin.unwrap_or(address);
        let election_timeout = self.node.election_timeout();
        let deadline = Instant::now() + election_timeout * 4;
        let mut lead = self.node.watch_lead();
        while Instant::now() < deadline {
            if let Some(serving) = self.serving.borrow().as_ref() {
                return serving.connections.add(stream, address);
            }
            let current = lead.borrow_and_update().clone();
            // A connection is passed on only once, so that two nodes that disagree cannot send it round and round.
            if let Lead::There { node } = current
                && let Some(leader) = self.node.serves_at(node).filter(|_| origin.is_none())
                && let Ok(Ok(server)) = timeout(election_timeout / 2, TcpStream::connect(leader)).await
            {
                tokio::select! {
                    _ = relay::relay(stream, address, server, self.transport.memory.buffer) => return,
                    _ = lead.wait_for(|lead| *lead != current) => return,
                }
            }
            sleep(POLL_INTERVAL).await;
        }
        self.refused.add(stream, address);
    }

    async fn render_metrics(&self, listings: &Pool) -> Result<String, String> {
        let store = self.node.store().clone();
        let mut page =
            listings.run(move || store.to_prometheus(&[])).await.map_err(|error| error.to_string())?;
        page += &self.node.status_async().await.to_prometheus();
        let serving = self.serving.borrow();
        let served = serving.as_ref().map_or(0, |serving| serving.shared.peers.count());
        let topics = serving.as_ref().map_or(0, |serving| serving.shared.topics.settings().topics.len());
        Ok(self.host.metrics.add_to(page, served + self.passing.get(), topics))
    }
}

/// Tells a client why no node can serve it, and closes its connection, so that it tries another address.
struct Refuser(Node);

impl Service for Refuser {
    type Session = ();

    async fn begin(self: &Rc<Self>, _session: &Rc<()>, frame: Frame, permit: Permit) {
        let problem = match self.0.watch_lead().borrow().clone() {
            Lead::Nowhere(problem) => problem,
            Lead::There { node } => format!("this node cannot reach the server of node {node}, which leads"),
            Lead::Here { .. } => "this node is taking over the lead".to_owned(),
        };
        if !frame.is_response() && !frame.is_one_way() {
            let response = ErrorResponse::new(status::SERVICE_NOT_AVAILABLE, problem).into_frame();
            permit.peer().send(response.answering(&frame));
        }
        permit.peer().closing.cancel();
    }

    async fn disconnect(&self, _connection: ConnectionId) {}
}
