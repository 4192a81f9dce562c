//! Keeps the server registered with a NameServer, from which clients then get their routes.

use std::net::{SocketAddr, ToSocketAddrs};
use std::rc::Rc;
use std::time::Duration;

use serde_json::{Map, json};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::shared::topics::{Topics, Version};
use super::shared::{Identity, Pool};
use super::tasks::sleep_while_running;
use crate::Result;
use crate::rocketmq::remoting::client::{AsyncClient, ClientError};
use crate::rocketmq::remoting::codes::request::{REGISTER_BROKER, UNREGISTER_BROKER};
use crate::rocketmq::remoting::frame::Frame;
use crate::rocketmq::topics::{TEMPLATE, Topic};

/// A NameServer forgets a broker after 120 s of silence, or at once when its connection closes.
const RENEW_INTERVAL: Duration = Duration::from_secs(30);
/// The least time between two registrations, so that many new topics make only one.
const MIN_INTERVAL: Duration = Duration::from_millis(200);
const RECONNECT_DELAY: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub struct Registration {
    /// As `HOST:PORT`.
    name_server: String,
    identity: Identity,
    topics: Rc<Topics>,
    stopping: CancellationToken,
    /// Resolves the host's name, for which tokio would start a new thread each time.
    resolver: Pool,
    /// An outage is logged once, not at each attempt.
    has_warned: bool,
}

impl Registration {
    pub fn new(
        name_server: &str,
        identity: Identity,
        topics: Rc<Topics>,
        stopping: CancellationToken,
    ) -> Result<Self> {
        let resolver = Pool::start("resolve", 1)?;
        Ok(Self {
            name_server: name_server.to_owned(),
            identity,
            topics,
            stopping,
            resolver,
            has_warned: false,
        })
    }

    /// Returns when the server stops.
    pub async fn run(mut self) {
        while let Err(error) = self.stay_registered().await {
            if !self.has_warned {
                self.has_warned = true;
                let cause = match error {
                    ClientError::Io(cause) => cause.to_string(),
                    other => other.describe("it"),
                };
                tracing::warn!(
                    "not registered with the NameServer {}, and trying again: {cause}",
                    self.name_server
                );
            }
            if !sleep_while_running(&self.stopping, RECONNECT_DELAY).await {
                return;
            }
        }
    }

    /// Uses one connection to register, to renew that, and to unregister when the server stops.
    async fn stay_registered(&mut self) -> Result<(), ClientError> {
        let connected = timeout(TIMEOUT, self.connect()).await;
        let mut client = connected.map_err(|_| ClientError::TimedOut(TIMEOUT))??;
        let mut changes = self.topics.subscribe();
        while !self.stopping.is_cancelled() {
            let version = *changes.borrow_and_update();
            client.call(self.register_request(version), TIMEOUT).await?;
            self.has_warned = false;
            sleep_while_running(&self.stopping, MIN_INTERVAL).await;
            tokio::select! {
                () = sleep(RENEW_INTERVAL) => {}
                () = self.stopping.cancelled() => {}
                _ = changes.changed() => {}
                () = client.broken() => return Err(ClientError::Closed),
            }
        }
        // A NameServer of 4.9 would remove the group's next leader. Closing the connection removes only this one.
        if self.identity.leadership.is_none() {
            client.call(self.request(UNREGISTER_BROKER), TIMEOUT).await?;
        }
        Ok(())
    }

    async fn connect(&self) -> Result<AsyncClient, ClientError> {
        let address = self.name_server.clone();
        let resolved: Vec<SocketAddr> = self.resolver.run(move || address.to_socket_addrs()).await?.collect();
        Ok(AsyncClient::new(TcpStream::connect(&resolved[..]).await?))
    }

    fn register_request(&self, version: Version) -> Frame {
        let mut table = Map::new();
        let mut add = |name: &str, topic: &Topic| {
            table.insert(name.to_owned(), topic.to_config(name));
        };
        if let Some(template) = self.topics.template() {
            add(TEMPLATE, &template);
        }
        // A NameServer rejects a new broker that has only one topic. So, as a broker does, list two that have our own
        // names. Tools look the cluster's up to find its nodes.
        for name in [&self.identity.name, &self.identity.cluster] {
            add(name, &Topic { perm: 0, ..Topic::with_queues(1) });
        }
        for (name, topic) in &self.topics.settings().topics {
            add(name, topic);
        }
        // A NameServer of 5.x ignores a broker whose state is older than that of another with the same name.
        let term = self.identity.leadership.as_ref().map_or(0, |group| group.term);
        let body = json!({
            "filterServerList": [],
            "topicConfigSerializeWrapper": {
                "dataVersion": { "counter": version.counter, "timestamp": version.time_ms, "stateVersion": term },
                "topicConfigTable": table,
            },
        });
        self.request(REGISTER_BROKER)
            .with("haServerAddr", self.identity.address)
            .with("compressed", false)
            .with_body(body.to_string())
    }

    /// A request with the fields that name this server. Id 0 makes it a master.
    fn request(&self, code: i32) -> Frame {
        Frame::new(code)
            .with("brokerName", &self.identity.name)
            .with("clusterName", &self.identity.cluster)
            .with("brokerAddr", self.identity.address)
            .with("brokerId", 0)
    }
}
