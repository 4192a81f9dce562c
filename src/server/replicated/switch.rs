//! Taking each connection, and each of its requests, to whichever node leads.
//!
//! A plain connection stays open when the lead moves, so its client sees a pause and no error. One with TLS ends at the
//! node that led when it began, and is closed when that no longer does.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::replication::{Lead, Local, Node};
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::frame::Frame;
use crate::server::handlers::{self, ErrorResponse};
use crate::server::net::listener::{Connections, accept_any};
use crate::server::net::relay;
use crate::server::net::upstream::Upstream;
use crate::server::net::{ConnectionId, Peer, Permit, Service, Transport};
use crate::server::router::Router;

/// How often whoever waits for a leader looks for one.
pub const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// During an election, a connection or a request waits for this many election timeouts.
const PATIENCE: u32 = 4;

pub struct Switch {
    node: Node,
    transport: Rc<Transport>,
    /// Set while this node serves its store.
    pub router: RefCell<Option<Rc<Router>>>,
    /// The connections that are passed on byte for byte, or wait for a leader.
    passing: Cell<usize>,
}

#[derive(Default)]
pub struct Session {
    served: Rc<handlers::Session>,
    was_served: Cell<bool>,
    /// Set once the connection's requests go to another node, with that node's id.
    upstream: Cell<Option<(u64, Upstream)>>,
}

enum Leader {
    Here(Rc<Router>),
    There(u64, TcpStream),
    Nowhere,
}

impl Switch {
    pub fn new(node: Node, transport: Rc<Transport>) -> Self {
        Self { node, transport, router: RefCell::default(), passing: Cell::new(0) }
    }

    pub fn connections(&self) -> usize {
        self.transport.peers.count() + self.passing.get()
    }

    /// Returns when the transport has stopped, and the connections have ended.
    pub async fn accept(self: &Rc<Self>, listeners: Vec<TcpListener>) {
        let served = Rc::new(Connections::new(Rc::clone(&self.transport), Rc::clone(self)));
        let mut tasks = JoinSet::new();
        while let Some((stream, address)) = accept_any(&listeners, &self.transport).await {
            while tasks.try_join_next().is_some() {}
            let limit = self.transport.max_connections;
            if self.connections() >= limit {
                self.transport
                    .warnings
                    .warn(format_args!("refusing {address}: there are {limit} connections already"));
                continue;
            }
            self.passing.update(|count| count + 1);
            let this = Rc::clone(self);
            let served = Rc::clone(&served);
            tasks.spawn_local(async move {
                this.direct(stream, address, &served).await;
                this.passing.update(|count| count - 1);
            });
        }
        drop(listeners);
        tasks.shutdown().await;
        served.join().await;
    }

    /// Serves a new connection, or passes it on byte for byte.
    async fn direct(&self, mut stream: TcpStream, address: SocketAddr, served: &Connections<Self>) {
        let first_bytes =
            async { io::Result::Ok((relay::origin(&mut stream).await?, relay::starts_tls(&stream).await?)) };
        let Ok(Ok((origin, is_encrypted))) = timeout(self.transport.idle_timeout, first_bytes).await else {
            return;
        };
        let address = origin.unwrap_or(address);
        // Without this, clients only take longer to notice a crash.
        let _ = relay::reset_when_dropped(&stream);
        let leader = if is_encrypted { self.find_leader(origin.is_none()).await } else { Leader::Nowhere };
        let Leader::There(node, server) = leader else {
            return served.add(stream, address, origin.is_some());
        };
        tokio::select! {
            _ = relay::relay(stream, address, server, self.transport.memory.buffer) => {}
            () = until_lost(self.node.local(), node) => {}
        }
    }

    /// Waits through an election, so that the client sees a pause and no error.
    ///
    /// A connection that has been passed on is not passed on again unless it has been served here. So two nodes that
    /// disagree cannot send it round and round.
    async fn find_leader(&self, may_pass_on: bool) -> Leader {
        let local = self.node.local();
        let deadline = Instant::now() + local.election_timeout() * PATIENCE;
        loop {
            if let Some(router) = self.router.borrow().clone() {
                return Leader::Here(router);
            }
            let lead = local.lead.borrow().clone();
            if let Lead::There { node } = lead
                && let Some(leader) = local.server_of(node).filter(|_| may_pass_on)
                && let Ok(Ok(server)) =
                    timeout(local.election_timeout() / 2, TcpStream::connect(leader)).await
            {
                return Leader::There(node, server);
            }
            if Instant::now() >= deadline {
                return Leader::Nowhere;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// As [`find_leader`](Self::find_leader), for a request on a connection that ends here.
    async fn find_leader_for(&self, session: &Session, peer: &Peer) -> Leader {
        if let Some(router) = self.router.borrow().clone() {
            return Leader::Here(router);
        }
        if peer.is_encrypted.get() {
            return Leader::Nowhere;
        }
        let found = self.find_leader(!peer.is_relayed || session.was_served.get());
        peer.closing.run_until_cancelled(found).await.unwrap_or(Leader::Nowhere)
    }

    /// A way through a node that no longer leads is ended first, so that requests keep their order and take one hop.
    async fn usable_upstream(&self, session: &Session) -> Option<(u64, Upstream)> {
        let (node, upstream) = session.upstream.take()?;
        let local = self.node.local();
        let is_current = *local.lead.borrow() == Lead::There { node };
        if is_current && !upstream.is_lost() {
            return Some((node, upstream));
        }
        upstream.finish(local.election_timeout() * PATIENCE).await;
        None
    }

    /// Tells a client why no node can serve it, and closes its connection, so that it tries another address.
    fn refuse(&self, frame: &Frame, peer: &Peer) {
        let problem = match self.node.local().lead.borrow().clone() {
            Lead::Nowhere(problem) => problem,
            Lead::There { node } => {
                format!("this node cannot pass the request on to node {node}, which leads")
            }
            Lead::Here { .. } => "this node is taking over the lead, or handing it over".to_owned(),
        };
        if !frame.is_response() && !frame.is_one_way() {
            let response = ErrorResponse::new(status::SERVICE_NOT_AVAILABLE, problem).into_frame();
            peer.send(response.answering(frame));
        }
        peer.closing.cancel();
    }
}

impl Service for Switch {
    type Session = Session;

    async fn begin(self: &Rc<Self>, session: &Rc<Session>, frame: Frame, permit: Permit) {
        let mut upstream = self.usable_upstream(session).await;
        if upstream.is_none() {
            match self.find_leader_for(session, permit.peer()).await {
                Leader::Here(router) => {
                    session.was_served.set(true);
                    return router.begin(&session.served, frame, permit).await;
                }
                Leader::There(node, server) => {
                    let this = Rc::clone(self);
                    let is_lost = async move { until_lost(this.node.local(), node).await };
                    upstream = Upstream::start(server, permit.peer(), is_lost)
                        .await
                        .ok()
                        .map(|upstream| (node, upstream));
                }
                Leader::Nowhere => {}
            }
        }
        let Some((node, mut upstream)) = upstream else { return self.refuse(&frame, permit.peer()) };
        let closing = permit.peer().closing.clone();
        closing.run_until_cancelled(upstream.send(&frame, permit)).await;
        session.upstream.set(Some((node, upstream)));
    }

    async fn disconnect(&self, connection: ConnectionId) {
        let router = self.router.borrow().clone();
        if let Some(router) = router {
            router.disconnect(connection).await;
        }
    }
}

/// Returns when a node neither leads nor answers. While it answers, it passes its connections on in turn.
async fn until_lost(local: &Local, node: u64) {
    let mut lead = local.lead.subscribe();
    loop {
        drop(lead.wait_for(|lead| *lead != Lead::There { node }).await);
        if !local.answers(node) {
            return;
        }
        sleep(local.election_timeout() / 2).await;
    }
}
