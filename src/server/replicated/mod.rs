//! Serving one node of a cluster.
//!
//! While the node leads, it serves its store as a lone server does. Otherwise `switch` passes each connection on to the
//! leader. So only the leader has consumers, hands out queue locks and checks transactions.
//!
//! Clients keep a route for 30 s, and no request of a server makes them ask sooner. So a node that stops first hands over
//! the lead, and then passes on the requests of those who still have a route to it.

mod switch;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::net::Transport;
use super::net::http::{self, Page};
use super::running::StopHandle;
use super::serving::{Host, Serving};
use super::shared::{Identity, Leadership, Pool, save_name, saved_name};
use super::tasks::sleep_while_running;
use super::wiring::Listeners;
use super::{background, handover, health};
use crate::replication::{Lead, Node};
use crate::rocketmq::handover::has_brokers_files;
use crate::rocketmq::topics::storage;
use crate::sync::lock;
use crate::{ErrorKind, Result};
use switch::{POLL_INTERVAL, Switch};

/// By this time every client has asked for a new route, and the pulls that it had sent by the old one have ended.
const ROUTE_LIFE: Duration = Duration::from_secs(33);

struct Front {
    host: Host,
    node: Node,
    transport: Rc<Transport>,
    switch: Rc<Switch>,
    /// Until when clients may have a route that names this node.
    in_routes_until: Cell<Instant>,
}

/// As [`serve_alone`](super::wiring::serve_alone).
pub async fn serve_node(
    host: Host,
    listeners: Listeners,
    node: Node,
    stop: StopHandle,
    on_ready: impl FnOnce(bool),
) -> Result<()> {
    let closing = CancellationToken::new();
    let transport = host.transport(closing.clone());
    let switch = Rc::new(Switch::new(node.clone(), Rc::clone(&transport)));
    let front = Rc::new(Front { host, node, transport, switch, in_routes_until: Cell::new(Instant::now()) });
    let listings = Pool::start("metrics", 1)?;
    let scrapes = async {
        let Some(listener) = listeners.metrics else { return };
        let shared = Rc::clone(&front);
        let render = async move |page: Page| match page {
            Page::Health => health::to_page(shared.check_health()),
            Page::Ready => health::to_page(shared.check_ready()),
            Page::Metrics => shared.render_metrics(&listings).await,
        };
        http::serve_pages(listener, Rc::clone(&front.transport), render).await;
    };
    let leading = async {
        let led = front.lead_when_elected().await;
        closing.cancel();
        led
    };
    let leaving = async {
        closing.run_until_cancelled(front.leave_when_told(&stop)).await;
        closing.cancel();
    };
    on_ready(front.host.on_ring);
    let sharing = closing.run_until_cancelled(front.share_settings());
    let (led, ..) = tokio::join!(leading, leaving, sharing, front.switch.accept(listeners.clients), scrapes);
    front.node.local().is_leaving.store(false, Ordering::Relaxed);
    led
}

impl Front {
    async fn lead_when_elected(&self) -> Result<()> {
        let local = self.node.local();
        let mut lead = local.lead.subscribe();
        while sleep_while_running(&self.transport.stopping, POLL_INTERVAL).await {
            self.node.store().check_writable()?;
            let current = lead.borrow_and_update().clone();
            let Lead::Here { term } = current else {
                let changed = timeout(local.election_timeout(), lead.changed());
                self.transport.stopping.run_until_cancelled(changed).await;
                continue;
            };
            let Some(_serving) = local.serving.try_lock().ok().filter(|_| !*local.is_handing_over.borrow())
            else {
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

    /// Serves the store until the lead is lost or about to be handed over, or the server stops.
    async fn lead(&self, term: u64) -> Result<()> {
        let local = self.node.local();
        let store = self.node.store();
        if !storage::is_in_log(store)? || has_brokers_files(store) {
            // The cluster's founder has what a lone store or a broker has left in its directory.
            handover::prepare(store, &self.host.config)?;
            storage::write(store, storage::read(store)?.settings)?;
        }
        let leadership = Leadership { term, ..Leadership::default() };
        self.find_others(&leadership);
        let name = self.settle_name()?;
        let identity = Identity { name, leadership: Some(leadership.clone()), ..self.host.identity.clone() };
        let stopping = self.transport.stopping.child_token();
        let serving = Serving::start(&self.host, identity, store, &self.transport, &stopping)?;
        self.switch.router.replace(Some(Rc::clone(&serving.router)));

        let mut lead = local.lead.subscribe();
        let mut is_handing_over = local.is_handing_over.subscribe();
        let keep_routes_fresh = async {
            while sleep_while_running(&stopping, local.election_timeout() / 2).await {
                self.find_others(&leadership);
            }
        };
        tokio::select! {
            _ = lead.wait_for(|lead| *lead != Lead::Here { term }) => {}
            _ = is_handing_over.wait_for(|is_handing_over| *is_handing_over) => {}
            () = keep_routes_fresh => {}
        }
        self.switch.router.take();
        stopping.cancel();
        self.transport.peers.close_encrypted();
        self.wind_down(serving, term).await
    }

    /// Lets the open requests end, and saves what the next leader needs.
    async fn wind_down(&self, serving: Serving, term: u64) -> Result<()> {
        let local = self.node.local();
        let shared = Rc::clone(&serving.shared);
        if shared.is_in_routes.get() {
            self.in_routes_until.set(Instant::now() + ROUTE_LIFE);
        }
        let deadline = Instant::now() + local.election_timeout() * 2;
        // Each open request holds the router.
        while Rc::strong_count(&serving.router) > 1 && Instant::now() < deadline {
            sleep(Duration::from_millis(1)).await;
        }
        let still_leads = *local.lead.borrow() == Lead::Here { term };
        if still_leads && let Err(error) = background::save_before_exit(&shared).await {
            tracing::warn!("the last second's positions and new topics are not saved: {error}");
        }
        serving.join().await
    }

    fn settle_name(&self) -> Result<String> {
        let store = self.node.store();
        let saved = saved_name(store)?;
        let made_up = || format!("uringlog-{:016x}", self.node.status().group.unwrap_or_default());
        let name = self.host.config.name.clone().or(saved.clone()).unwrap_or_else(made_up);
        if saved.as_ref() != Some(&name) {
            match save_name(store, &name) {
                // The next leader tries again.
                Err(error) if error.kind() == ErrorKind::NoSpace => {}
                other => other?,
            }
        }
        Ok(name)
    }

    fn find_others(&self, leadership: &Leadership) {
        let local = self.node.local();
        let status = self.node.status();
        let others = status.members.iter().filter(|member| member.id != status.node).map(|member| {
            let is_of_use = local.answers(member.id);
            local.server_of(member.id).filter(|_| is_of_use).unwrap_or(self.host.identity.address)
        });
        *lock(&leadership.others) = others.collect();
    }

    /// Returns when the server can close its connections.
    async fn leave_when_told(&self, stop: &StopHandle) {
        let local = self.node.local();
        stop.stopping.cancelled().await;
        local.is_leaving.store(true, Ordering::Relaxed);
        if let Err(error) = self.node.hand_over().await {
            return tracing::debug!("the lead is not handed over: {error}");
        }
        let is_needed = || Instant::now() < self.in_routes_until.get() && self.switch.connections() > 0;
        if is_needed() && !stop.hurrying.is_cancelled() {
            let seconds = self.in_routes_until.get().duration_since(Instant::now()).as_secs();
            tracing::info!("passing requests on for up to {seconds} s, until clients know of the new leader");
        }
        let mut leader_seen = Instant::now();
        while is_needed() && leader_seen.elapsed() < local.election_timeout() * 4 {
            if !sleep_while_running(&stop.hurrying, POLL_INTERVAL).await {
                return;
            }
            if matches!(*local.lead.borrow(), Lead::There { .. }) {
                leader_seen = Instant::now();
            }
        }
    }

    /// The leader's settings are the ones that count, so these should not differ. It never returns.
    async fn share_settings(&self) {
        let local = self.node.local();
        let Host { config, accounts, .. } = &self.host;
        local.share_setting("--name", &config.name);
        local.share_setting("--cluster", &config.cluster);
        local.share_setting("--namesrv", BTreeSet::from_iter(&config.name_servers));
        local.share_setting("--queues", config.queues);
        local.share_setting("--no-auto-create", config.auto_create);
        local.share_setting("autoCreateSubscriptionGroup", config.auto_create_groups);
        local.share_setting("--spread-sends", config.spread_sends);
        local.share_setting("--delay-levels", &config.delay_levels);
        local.share_setting("--retry-delays", &config.retry_delays);
        local.share_setting("--transaction-check", config.transaction_check);
        local.share_setting("transactionCheckMax", config.transaction_max_checks);
        local.share_setting("transactionTimeOut", config.transaction_timeout);
        local.share_setting("--max-topics", config.max_topics);
        local.share_setting("--tls-cert", config.tls.is_some());
        loop {
            let shared = accounts.as_ref().map(|accounts| accounts.get());
            local.share_setting("--accounts", shared.as_ref().map(|accounts| accounts.fingerprint()));
            let Some((accounts, shared)) = accounts.as_ref().zip(shared) else {
                return std::future::pending().await;
            };
            accounts.until(|latest| !Arc::ptr_eq(latest, &shared)).await;
        }
    }

    fn check_health(&self) -> Result<(), String> {
        if self.node.local().is_hung.load(Ordering::Relaxed) {
            return Err("this node's disk hangs".into());
        }
        self.host.health.check()
    }

    /// Says why a send to this node would fail, or why none should come.
    fn check_ready(&self) -> Result<(), String> {
        let local = self.node.local();
        self.check_health()?;
        let lead = local.lead.borrow().clone();
        match lead {
            _ if local.is_leaving.load(Ordering::Relaxed) => Err("this node is stopping".into()),
            Lead::Nowhere(problem) => Err(problem),
            Lead::Here { .. } if self.switch.router.borrow().is_none() => {
                Err("this node is taking over the lead, or handing it over".into())
            }
            Lead::Here { .. } => self.host.health.check_room(),
            Lead::There { node } => {
                match lock(&local.reports).get(&node).and_then(|(report, _)| report.refusal.as_ref()) {
                    Some(refusal) => Err(format!("node {node} leads, and refuses sends: {refusal}")),
                    None => Ok(()),
                }
            }
        }
    }

    async fn render_metrics(&self, listings: &Pool) -> Result<String, String> {
        let store = self.node.store().clone();
        let readers = self.switch.router.borrow().as_ref().map(|router| router.shared.groups.readers());
        let of_store = listings.run(move || store.to_prometheus_with(&[], readers.unwrap_or_default())).await;
        let text = of_store.map_err(|error| error.to_string())? + &self.node.status().to_prometheus();
        let mut expiries = self.host.tls.expiries();
        expiries.0.extend(self.node.local().dialer.sockets().expiries().0);
        let router = self.switch.router.borrow();
        let shared = router.as_ref().map(|router| &*router.shared);
        Ok(self.host.metrics.add_to(text, self.switch.connections(), shared, &expiries))
    }
}
