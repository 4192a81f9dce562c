//! The server's own metrics, and the page that serves them after the store's.

use std::sync::atomic::{AtomicU64, Ordering};

use super::shared::{Shared, Work};
use crate::format::prometheus::Page;

/// The counters guard no other data, so `Relaxed` is enough.
#[derive(Debug, Default)]
pub struct Metrics {
    requests: AtomicU64,
    refusals: AtomicU64,
}

impl Metrics {
    pub fn count_request(&self) {
        self.requests.fetch_add(1, Ordering::Relaxed);
    }

    pub fn count_refusal(&self) {
        self.refusals.fetch_add(1, Ordering::Relaxed);
    }

    /// The page in Prometheus's text format, or else the text of an error.
    pub async fn render(&self, shared: &Shared) -> Result<String, String> {
        let of_store = shared.store.run(Work::List, |store| store.to_prometheus(&[])).await;
        let page = of_store.map_err(|error| error.to_string())?;
        Ok(self.add_to(page, shared.peers.count(), shared.topics.settings().topics.len()))
    }

    pub fn add_to(&self, text: String, connections: usize, topics: usize) -> String {
        let mut page = Page { text, labels: &[] };
        page.values(&[
            ("server_connections", "Open connections.", connections as u64),
            ("server_topics", "Topics.", topics as u64),
            ("server_requests_total", "Requests taken.", self.requests.load(Ordering::Relaxed)),
            (
                "server_refusals_total",
                "Requests that ended in an error.",
                self.refusals.load(Ordering::Relaxed),
            ),
        ]);
        page.text
    }
}
