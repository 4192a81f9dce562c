//! The server's own metrics, which follow the store's.

use std::sync::atomic::{AtomicU64, Ordering};

use super::shared::Shared;
use crate::certificates::Expiries;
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

    /// `shared` is `None` on a node that does not lead.
    pub fn add_to(
        &self,
        text: String,
        connections: usize,
        shared: Option<&Shared>,
        expiries: &Expiries,
    ) -> String {
        let mut page = Page { text, labels: &[] };
        page.family(
            "certificate_expiry_timestamp_seconds",
            "When a certificate in use expires, in Unix seconds.",
            "gauge",
        );
        for ((file, subject), end) in &expiries.0 {
            page.sample("certificate_expiry_timestamp_seconds", &[("file", file), ("subject", subject)], end);
        }
        page.family("group_members", "The consumers that are connected in a group.", "gauge");
        if let Some(shared) = shared {
            let mut groups = shared.positions.groups(|_| true);
            groups.extend(shared.groups.consumer_groups(|_| true));
            for group in &groups {
                page.sample("group_members", &[("group", group)], shared.groups.members().count(group));
            }
        }
        page.values(&[("server_connections", "Open connections.", connections as u64)]);
        if let Some(shared) = shared {
            page.values(&[("server_topics", "Topics.", shared.topics.settings().topics.len() as u64)]);
        }
        page.values(&[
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
