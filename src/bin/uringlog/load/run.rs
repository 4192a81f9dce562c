//! One run: open a store, warm up, measure, read back.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow};
use futures::channel::oneshot;
use indicatif::ProgressBar;
use uringlog::{IoBackend, Options, Store};

use super::consumer::Consumer;
use super::messages::Messages;
use super::producer::{Phase, Producer, Tally};
use super::report::{Outcome, Trace};
use super::{Interrupt, Place, Report, Workload, read_back, system};
use crate::units::show_count;
use crate::{invalid_is_usage, terminal};

const WATCH_EVERY: Duration = Duration::from_millis(50);

/// The longest body that a store with these options takes, with the rest of a generated message.
pub fn max_body(options: &Options) -> u64 {
    // Options that leave no room at all are for the store to refuse.
    Some(options.get_max_message_size().min(options.get_segment_size().saturating_sub(256)))
        .filter(|&limit| limit > 0)
        .unwrap_or(4 << 20)
}

pub fn run(
    label: &str,
    workload: &Workload,
    messages: &Messages,
    place: &Place,
    mut options: Options,
    interrupt: &Interrupt,
) -> Result<Report> {
    if place.is_scratch() && !options.has_retention() {
        options = options.retention_bytes(place.budget);
    }
    let store = Store::open(&place.dir, options.clone()).map_err(invalid_is_usage)?;
    let mut run = Run {
        producers: (0..workload.producers)
            .map(|id| Producer::new(id, messages.clone(), options.get_flush().is_durable()))
            .collect(),
        consumers: (0..workload.consumers)
            .map(|id| Consumer::new(&store, messages, id, workload.consumers))
            .collect::<Result<_, _>>()?,
        bar: terminal::progress(label, (workload.warmup + workload.duration).as_millis() as u64),
        store: &store,
        workload,
        interrupt,
    };

    let (warmup, _) = run.phase(workload.warmup)?;
    let (before, disk_before, began) =
        (store.stats(), system::device_bytes_written(&place.dir), Instant::now());
    let (mut tally, mut trace) = run.phase(workload.duration)?;
    let (seconds, after) = (began.elapsed().as_secs_f64(), store.stats());
    let disk_bytes_written = system::device_bytes_written(&place.dir).saturating_sub(disk_before);
    tally.first_error = warmup.first_error.or(tally.first_error);

    run.bar.set_message("reading back");
    let sent: Vec<u64> = run.producers.iter().map(|producer| producer.sent).collect();
    let checked = read_back::read_back(&store, messages.clone(), &sent);
    run.bar.finish_and_clear();
    let closed = store.close();

    let groups = after.group_sizes.buckets().zip(before.group_sizes.buckets());
    trace.group_sizes =
        groups.map(|((up_to, now), (_, then))| (up_to, now - then)).filter(|group| group.1 > 0).collect();
    tally.first_error = tally.first_error.or(closed.err().map(Into::into));
    Ok(Report {
        io: after.io.map_or("none", IoBackend::name),
        flush: options.get_flush().name(),
        write_path: options.get_write_path().name(),
        warm: options.get_warm().name(),
        syncs: after.syncs - before.syncs,
        direct_syncs: after.direct_syncs - before.direct_syncs,
        stalls: after.stalls - before.stalls,
        append_us: tally.append.percentiles(),
        disk_bytes_written,
        log_bytes: after.written.0 - before.written.0,
        outcome: Outcome::new(workload, tally, seconds, checked, interrupt),
        trace,
    })
}

struct Run<'a> {
    store: &'a Store,
    workload: &'a Workload,
    interrupt: &'a Interrupt,
    producers: Vec<Producer>,
    consumers: Vec<Consumer>,
    bar: ProgressBar,
}

impl Run<'_> {
    /// Runs the producers for a time, and returns once all that they wrote is durable, dispatched and consumed.
    fn phase(&mut self, length: Duration) -> Result<(Tally, Trace)> {
        let Self { store, workload, interrupt, producers, consumers, bar } = self;
        let (phase, began, before) = (Phase::begin(length, interrupt), SystemTime::now(), store.stats());
        let start = phase.start;
        let (interval, mut rolls) = (phase.timeline.interval, Vec::new());
        let (shown, consumed) = (bar.position(), &AtomicU64::new(0));
        let tally = thread::scope(|scope| -> Result<Tally> {
            let (mut reading, mut dones, mut writing) = (Vec::new(), Vec::new(), Vec::new());
            for consumer in consumers {
                let (done, is_done) = oneshot::channel();
                dones.push(done);
                reading
                    .push(spawn(scope, "consumer", &phase, move || consumer.run(start, consumed, is_done))?);
            }
            for producer in producers {
                writing.push(spawn(scope, "producer", &phase, || producer.run(store, workload, &phase))?);
            }
            while Instant::now() < phase.end && !phase.stop.load(Ordering::Relaxed) {
                thread::sleep(
                    WATCH_EVERY.min(interval).min(phase.end.saturating_duration_since(Instant::now())),
                );
                let (stats, seconds) = (store.stats(), start.elapsed().as_secs_f64());
                let rolled = stats.written.0 / stats.segment_size - before.written.0 / stats.segment_size;
                rolls.resize(rolled as usize, seconds);
                let rate = (stats.appended - before.appended) as f64 / seconds;
                bar.set_position(shown + start.elapsed().as_millis() as u64);
                bar.set_message(format!("{}/s", show_count(rate)));
                phase.stop.fetch_or(interrupt.happened(), Ordering::Relaxed);
            }

            let mut tally = Tally::default();
            for thread in writing {
                tally.add(thread.join().map_err(|_| anyhow!("a producer panicked"))?);
            }
            tally.first_error =
                tally.first_error.or(store.flush().and_then(|()| store.queues()).err().map(Into::into));
            // A consumer ends early only if it fails.
            let is_behind = || consumed.load(Ordering::Relaxed) < tally.ack.count();
            while !reading.is_empty() && is_behind() && !reading.iter().any(ScopedJoinHandle::is_finished) {
                thread::sleep(Duration::from_millis(1));
            }
            drop(dones);
            for thread in reading {
                match thread.join().map_err(|_| anyhow!("a consumer panicked"))? {
                    Ok(latencies) => tally.end_to_end.add(&latencies),
                    Err(error) => tally.note_error(error.into()),
                }
            }
            Ok(tally)
        })?;
        let (ack, intervals) = (tally.ack.clone(), phase.timeline.into_intervals());
        Ok((tally, Trace { began, ack, interval, intervals, rolls, group_sizes: Vec::new() }))
    }
}

pub fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: &str,
    phase: &Phase,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    let spawned = thread::Builder::new().name(name.into()).spawn_scoped(scope, || {
        system::sleep_precisely();
        work()
    });
    spawned
        .inspect_err(|_| phase.stop.store(true, Ordering::Relaxed))
        .with_context(|| format!("cannot start a {name}"))
}
