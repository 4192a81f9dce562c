//! Statistics in Prometheus's text format.

use std::collections::{BTreeMap, BTreeSet};

use super::read::{first_record_from, live_offsets};
use super::{Stats, Store};
use crate::format::broker_topics::TAKE_OVER_GROUP;
use crate::format::prometheus::Page;
use crate::log::Cursor;
use crate::mapped::FreeSpace;
use crate::{Histogram, Result, WorkStats};

impl Stats {
    /// These statistics in Prometheus's text format. Every name starts with `uringlog_`. A read-only store leaves out
    /// what only the writer knows, such as the counts of appends and syncs.
    ///
    /// Each sample carries `labels`, which can tell several stores apart. A value may be any text. In a name,
    /// a character that Prometheus does not allow becomes `_`.
    pub fn to_prometheus(&self, labels: &[(&str, &str)]) -> String {
        let mut page = Page { text: String::new(), labels };
        page.values(&[
            ("min_offset_bytes", "The first offset that the log holds.", self.min_offset.0),
            ("written_offset_bytes", "The end of the last append.", self.written.0),
            ("durable_offset_bytes", "The end of what survives a power cut.", self.durable.0),
            ("waiting_messages", "Timed messages that wait to be delivered.", self.waiting),
            ("pending_erasures", "Erasures of topics that are not finished here.", self.pending_erasures),
        ]);
        if self.io.is_none() {
            return page.text;
        }
        page.values(&[
            ("unsynced_bytes", "Log that is not yet durable.", self.written.0.saturating_sub(self.durable.0)),
            (
                "dispatch_lag_bytes",
                "Log that is not yet in the queues.",
                self.written.0.saturating_sub(self.dispatched.0),
            ),
            ("appends_refused", "It is 1 while the log cannot grow.", self.refusal.is_some().into()),
            ("mapped_files", "Segments that are mapped.", self.mapped_files),
            ("mapped_bytes", "The address space that they take.", self.mapped_bytes),
            ("appended_messages_total", "Messages appended.", self.appended),
            ("append_stalls_total", "Appends that had to wait.", self.stalls),
            (
                "direct_syncs_total",
                "Syncs that blocked producers made on their own threads.",
                self.direct_syncs,
            ),
            ("synced_bytes_total", "The log that syncs covered.", self.synced_bytes),
        ]);
        add_histogram(
            &mut page,
            "sync_seconds",
            "The time that each sync of the log took.",
            &self.sync_micros,
            1e6,
        );
        add_histogram(
            &mut page,
            "sync_group_appends",
            "The appends that each sync covered.",
            &self.group_sizes,
            1.0,
        );
        page.text
    }
}

impl Store {
    /// [`Stats::to_prometheus`], and also the free space, each queue's end, each consumer group's lag and the counts of jobs, for
    /// which it reads files.
    ///
    /// # Errors
    /// As [`queues`](Self::queues) and [`positions`](Self::positions).
    pub fn to_prometheus(&self, labels: &[(&str, &str)]) -> Result<String> {
        self.to_prometheus_with(labels, BTreeSet::new())
    }

    /// `readers` has groups, each with a topic that it reads, although it may have no position there.
    pub(crate) fn to_prometheus_with(
        &self,
        labels: &[(&str, &str)],
        mut readers: BTreeSet<(String, String)>,
    ) -> Result<String> {
        let positions = self.positions()?;
        let queues = self.queues()?;
        let mut page = Page { text: self.stats().to_prometheus(labels), labels };
        let space = self.disk().space(self.source().log().segments.dir())?;
        let reserve = FreeSpace::new(self.options()).reserve(space.total);
        page.values(&[
            ("disk_size_bytes", "The size of the log's filesystem.", space.total),
            ("disk_free_bytes", "The space that is left for the log.", space.free.saturating_sub(reserve)),
        ]);
        add_jobs(&mut page, &self.work_queues()?);
        page.family("queue_max_offset", "The offset that a queue's next message gets.", "gauge");
        for queue in &queues {
            let id = queue.queue.to_string();
            page.sample("queue_max_offset", &[("topic", &queue.topic), ("queue", &id)], queue.max_offset);
        }
        let of_users = positions.iter().filter(|saved| saved.group != TAKE_OVER_GROUP);
        readers.extend(of_users.map(|saved| (saved.group.clone(), saved.topic.clone())));
        let saved = BTreeMap::from_iter(
            positions.iter().map(|it| ((&*it.group, &*it.topic, it.queue), it.position.0)),
        );
        let name = "group_oldest_unread_age_seconds";
        page.family(
            name,
            "The age of the oldest message in a topic that a group has yet to read, or 0.",
            "gauge",
        );
        let now_ms = self.options().clock.now_ms();
        for (group, topic) in &readers {
            let position = |queue: u32| saved.get(&(group, topic, queue)).copied().unwrap_or(0);
            let age_ms = self
                .oldest_unread_ms(topic, position)?
                .map_or(0, |stored_ms| now_ms.saturating_sub(stored_ms).max(0));
            page.sample(name, &[("group", group), ("topic", topic)], age_ms as f64 / 1000.0);
        }
        page.family("group_lag_messages", "The messages after a group's saved position.", "gauge");
        for saved in &positions {
            let id = saved.queue.to_string();
            page.sample(
                "group_lag_messages",
                &[("group", &saved.group), ("topic", &saved.topic), ("queue", &id)],
                saved.lag,
            );
        }
        Ok(page.text)
    }

    /// When the oldest message of a topic was stored that lies at or after its queue's position.
    fn oldest_unread_ms(&self, topic: &str, position: impl Fn(u32) -> u64) -> Result<Option<i64>> {
        let state = self.source().state();
        let queues =
            state.topics().get(topic).map_or_else(Vec::new, |shared| state.queues_of(topic, &shared));
        let mut offsets = Vec::new();
        for queue in queues {
            let from = position(queue.id).max(live_offsets(state, &queue)?.start);
            offsets.extend(first_record_from(state, &queue, from)?);
        }
        // A record that is damaged, or has expired meanwhile, tells no time.
        let stored_ms =
            |offset: u64| Some(Cursor::default().at(&state.log().segments, offset).ok()?.view.store_ms());
        offsets.sort_unstable();
        Ok(offsets.into_iter().find_map(stored_ms))
    }
}

fn add_jobs(page: &mut Page<'_>, queues: &[WorkStats]) {
    let mut gauge = |name: &str, help: &str, value: fn(&WorkStats) -> f64| {
        page.family(name, help, "gauge");
        for stats in queues {
            page.sample(name, &[("group", &stats.group), ("topic", &stats.topic)], value(stats));
        }
    };
    gauge("jobs_ready", "Jobs that wait for a worker.", |stats| stats.ready as f64);
    gauge("jobs_claimed", "Jobs whose leases are running.", |stats| stats.claimed as f64);
    gauge("jobs_delayed", "Jobs that wait for their back-off to end.", |stats| stats.delayed as f64);
    gauge("oldest_job_age_seconds", "The age of the oldest unfinished job.", |stats| {
        stats.oldest_age.unwrap_or_default().as_secs_f64()
    });
    page.family("jobs_dead", "A group's dead letters that have not been dealt with.", "gauge");
    for of_group in queues.chunk_by(|a, b| a.group == b.group) {
        page.sample("jobs_dead", &[("group", &of_group[0].group)], of_group[0].dead);
    }
}

/// Adds a histogram whose values are divided by `per_unit`, as from microseconds to seconds.
fn add_histogram(page: &mut Page<'_>, name: &str, help: &str, histogram: &Histogram, per_unit: f64) {
    page.family(name, help, "histogram");
    let mut total = 0;
    for (bound, count) in histogram.buckets() {
        total += count;
        let bound = if bound == u64::MAX { "+Inf".into() } else { (bound as f64 / per_unit).to_string() };
        page.sample(&format!("{name}_bucket"), &[("le", &bound)], total);
    }
    page.sample(&format!("{name}_sum"), &[], histogram.sum() as f64 / per_unit);
    page.sample(&format!("{name}_count"), &[], total);
}
