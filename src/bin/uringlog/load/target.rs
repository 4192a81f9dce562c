//! A local store under load: open it, measure it once or several times, and read it back.

use std::slice;
use std::time::Duration;

use anyhow::Result;
use uringlog::{IoBackend, Options, Store};

use super::consumer::Consumer;
use super::producer::Producer;
use super::run::{Measured, Run};
use super::{Interrupt, Messages, Outcome, Report, StoreDir, Workload, read_back, series, system};
use crate::{invalid_is_usage, terminal};

/// The warm-up of a store that has been measured before, and has been idle since.
const WAKE_UP: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub struct Target {
    store: Store,
    options: Options,
    workload: Workload,
    messages: Messages,
    producers: Vec<Producer>,
    consumers: Vec<Consumer>,
    /// The first warm-up goes on until this many bytes of log have been written, if that can be done soon.
    pub settle_at: u64,
    /// How often it has been measured.
    pub runs: usize,
    /// It comes last, so that the store is closed before a scratch directory is removed.
    pub dir: StoreDir,
}

impl Target {
    pub fn open(workload: Workload, messages: Messages, dir: StoreDir, mut options: Options) -> Result<Self> {
        if dir.is_scratch() && !options.has_retention() {
            options = options.retention_bytes(dir.budget);
        }
        let store = Store::open(&dir.path, options.clone()).map_err(invalid_is_usage)?;
        let producer = |id: u32| Producer::new(id, &messages, workload.batch, options.flush.is_durable());
        let producers = (0..workload.producers).map(producer).collect();
        let consumer = |id: u32| Consumer::new(&store, &messages, id, workload.consumers);
        let consumers = (0..workload.consumers).map(consumer).collect::<Result<_, _>>()?;
        Ok(Self { store, options, workload, messages, producers, consumers, settle_at: 0, runs: 0, dir })
    }

    pub fn measure_once(mut self, label: &str, interrupt: &Interrupt) -> Result<Report> {
        let mut report = self.measure(label, interrupt)?;
        self.close(slice::from_mut(&mut report));
        Ok(report)
    }

    /// Warms up, appends any backlog, and measures. The report is not verified until it is given to [`close`](Self::close).
    pub fn measure(&mut self, label: &str, interrupt: &Interrupt) -> Result<Report> {
        let Self { store, options, workload, producers, consumers, dir, .. } = self;
        let (warmup, settle_at) =
            if self.runs == 0 { (workload.warmup(), self.settle_at) } else { (WAKE_UP, 0) };
        self.runs += 1;
        let bar = terminal::progress(label, (warmup + workload.duration()).as_millis() as u64);
        let mut run = Run { store, workload, interrupt, producers, consumers, bar };

        let warmup = run.warm_up(warmup, settle_at)?;
        let backlog = if workload.backlog > 0 { Some(run.append_backlog()?) } else { None };
        let before = store.stats();
        let disk_before = system::device_bytes_written(&dir.path);
        let processor_before = system::processor_time();
        let Measured { mut tally, mut trace, intervals, catch_up } =
            run.phase(workload.duration(), backlog)?;
        let processor_micros = (system::processor_time() - processor_before).as_secs_f64() * 1e6;
        let after = store.stats();
        let disk_bytes_written = system::device_bytes_written(&dir.path).saturating_sub(disk_before);
        run.bar.finish_and_clear();

        let acknowledged = tally.ack.count();
        tally.first_error = warmup.first_error.or(tally.first_error);
        trace.group_sizes = series::growth(&before.group_sizes, &after.group_sizes);
        Ok(Report {
            io: after.io.map_or("none", IoBackend::name),
            flush: options.flush.name(),
            write_path: store.write_path().unwrap_or(options.write_path).name(),
            warm: options.warm.name(),
            syncs: after.syncs - before.syncs,
            direct_syncs: after.direct_syncs - before.direct_syncs,
            stalls: after.stalls - before.stalls,
            append_us: tally.append.percentiles(),
            cpu_us_per_message: (acknowledged > 0).then(|| processor_micros / acknowledged as f64),
            backlog: catch_up,
            disk_bytes_written,
            log_bytes: after.written.0 - before.written.0,
            steady_state: before.min_offset.0 > 0,
            waits_for_syncs: options.flush.is_durable(),
            outcome: Outcome::new(workload, tally, intervals, interrupt),
            trace,
        })
    }

    /// Reads the messages back, and notes the result in the reports of this store's runs.
    pub fn close(self, reports: &mut [Report]) {
        let spinner = terminal::spinner("reading back");
        let sent: Vec<u64> = self.producers.iter().map(|producer| producer.sent).collect();
        let checked = read_back::check(&self.store, self.messages.clone(), &sent);
        let closed = self.store.close();
        for report in reports {
            if let Err(error) = &closed {
                report.outcome.note_failure(error);
            }
            report.outcome.note_read_back(&checked);
        }
        spinner.finish_and_clear();
    }
}
