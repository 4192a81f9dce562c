//! The server's own metrics, and the page that serves them after the store's.

use prometheus::core::Collector;
use prometheus::{IntCounter, IntGauge, TextEncoder};

use super::state::{State, Work};

/// They are in no registry, so that several servers in one program each have their own.
#[derive(Debug)]
pub struct Metrics {
    connections: IntGauge,
    topics: IntGauge,
    pub requests: IntCounter,
    pub errors: IntCounter,
}

impl Metrics {
    pub fn new() -> Self {
        const LEGAL: &str = "the name is legal, and there is a help text";
        let gauge = |name: &str, help: &str| IntGauge::new(name, help).expect(LEGAL);
        let counter = |name: &str, help: &str| IntCounter::new(name, help).expect(LEGAL);
        Self {
            connections: gauge("uringlog_server_connections", "Open connections."),
            topics: gauge("uringlog_server_topics", "Topics."),
            requests: counter("uringlog_server_requests_total", "Requests taken."),
            errors: counter("uringlog_server_refusals_total", "Requests that ended in an error."),
        }
    }

    /// The page in Prometheus's text format, or else the text of an error.
    pub async fn render(&self, state: &State) -> Result<String, String> {
        let of_store = state.store.run(Work::List, |store| store.to_prometheus(&[])).await;
        let page = of_store.map_err(|error| error.to_string())?;
        self.add_to(page, state.peers.count(), state.topics.settings().topics.len())
    }

    pub fn add_to(&self, mut page: String, connections: usize, topics: usize) -> Result<String, String> {
        self.connections.set(connections as i64);
        self.topics.set(topics as i64);
        let collectors: [&dyn Collector; 4] = [&self.connections, &self.topics, &self.requests, &self.errors];
        let families: Vec<_> = collectors.into_iter().flat_map(Collector::collect).collect();
        TextEncoder::new().encode_utf8(&families, &mut page).map_err(|error| error.to_string())?;
        Ok(page)
    }
}
