//! Serving a store: what the handlers share, the background tasks and the router.

use std::rc::Rc;

use tokio_util::sync::CancellationToken;

use super::background;
use super::config::Config;
use super::health::Health;
use super::metrics::Metrics;
use super::net::{Memory, Pacer, TlsAcceptor, Transport, Warnings};
use super::notify::Notifier;
use super::registration::Registration;
use super::router::Router;
use super::shared::access::Accounts;
use super::shared::{Identity, Network, Shared};
use super::tasks::BackgroundTasks;
use super::transaction_checks::TransactionChecker;
use crate::certificates::Watched;
use crate::{Result, Store};

/// What a server keeps for as long as it runs. A node of a cluster serves its store anew each time that it leads.
pub struct Host {
    pub config: Config,
    pub identity: Identity,
    pub tls: TlsAcceptor,
    pub accounts: Option<Watched<Accounts>>,
    pub memory_limit: usize,
    pub on_ring: bool,
    pub metrics: Rc<Metrics>,
    pub health: Rc<Health>,
    pub warnings: Warnings,
}

impl Host {
    pub fn transport(&self, stopping: CancellationToken) -> Rc<Transport> {
        let max_connections = self.config.max_connections as usize;
        Rc::new(Transport {
            max_connections,
            memory: Memory::new(self.memory_limit, max_connections),
            max_frame_size: self.config.max_frame_size as usize,
            max_in_flight: self.config.max_in_flight as usize,
            idle_timeout: self.config.idle_timeout,
            tls: self.tls.clone(),
            on_ring: self.on_ring,
            peers: Rc::default(),
            input_pacer: Rc::new(Pacer::new(self.on_ring)),
            stopping,
            warnings: self.warnings.clone(),
        })
    }
}

pub struct Serving {
    pub shared: Rc<Shared>,
    pub router: Rc<Router>,
    pub tasks: BackgroundTasks,
}

impl Serving {
    /// It goes on until `stopping` is cancelled, which it also does itself if it cannot go on.
    pub fn start(
        host: &Host,
        identity: Identity,
        store: &Store,
        transport: &Transport,
        stopping: &CancellationToken,
    ) -> Result<Self> {
        let Host { config, accounts, .. } = host;
        let peers = &transport.peers;
        let group_pacer = Rc::new(Pacer::new(host.on_ring));
        let input_pacer = Rc::clone(&transport.input_pacer);
        let network =
            Network { identity, peers: Rc::clone(peers), input_pacer, warnings: host.warnings.clone() };
        let shared = Rc::new(Shared::load(config, accounts.clone(), network, store, stopping.clone())?);

        let mut tasks = BackgroundTasks::new(stopping.clone());
        background::start(&mut tasks, &shared, stopping);
        let notifier =
            Notifier { shared: Rc::clone(&shared), peers: Rc::clone(peers), pacer: Rc::clone(&group_pacer) };
        tasks.spawn("notifies consumers", notifier.run(stopping.clone()));
        let checker = TransactionChecker {
            shared: Rc::clone(&shared),
            peers: Rc::clone(peers),
            pacer: Rc::clone(&group_pacer),
            interval: config.transaction_check,
            stopping: stopping.clone(),
        };
        tasks.spawn("checks transactions", checker.run());
        for name_server in &config.name_servers {
            let topics = Rc::clone(&shared.topics);
            let registration =
                Registration::new(name_server, shared.identity.clone(), topics, stopping.clone())?;
            tasks.spawn("registers with a NameServer", registration.run());
        }

        let router = Router { shared: Rc::clone(&shared), metrics: Rc::clone(&host.metrics), group_pacer };
        Ok(Self { shared, router: Rc::new(router), tasks })
    }

    /// Waits for the tasks, which must have been told to stop. Says why they were, if by a failure.
    pub async fn join(self) -> Result<()> {
        debug_assert!(self.shared.stopping.is_cancelled(), "nothing else ends the tasks");
        let ran = self.tasks.join().await;
        self.shared.store.check().and(ran)
    }
}
