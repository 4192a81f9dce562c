//! One run: open a store, warm up, append any backlog, measure, read back.

use std::sync::atomic::Ordering;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow};
use futures::channel::oneshot;
use indicatif::ProgressBar;
use uringlog::{ErrorKind, IoBackend, Options, Store};

use super::backlog::{self, CatchUp};
use super::consumer::{Consumer, Progress};
use super::messages::Messages;
use super::producer::{Phase, Producer, Tally};
use super::report::{Outcome, Trace};
use super::{Interrupt, Report, StoreDir, Workload, read_back, system};
use crate::units::show_count;
use crate::{invalid_is_usage, terminal};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);

pub fn run(
    label: &str,
    workload: &Workload,
    messages: &Messages,
    store_dir: &StoreDir,
    mut options: Options,
    interrupt: &Interrupt,
) -> Result<Report> {
    if store_dir.is_scratch() && !options.has_retention() {
        options = options.retention_bytes(store_dir.budget);
    }
    let store = Store::open(&store_dir.path, options.clone()).map_err(invalid_is_usage)?;
    let mut run = Run {
        producers: (0..workload.producers)
            .map(|id| Producer::new(id, messages, workload.batch, options.flush.is_durable()))
            .collect(),
        consumers: (0..workload.consumers)
            .map(|id| Consumer::new(&store, messages, id, workload.consumers))
            .collect::<Result<_, _>>()?,
        bar: terminal::progress(label, (workload.warmup + workload.duration).as_millis() as u64),
        store: &store,
        workload,
        interrupt,
    };

    let warmup = run.phase(workload.warmup, None)?.tally;
    let backlog = if workload.backlog > 0 { Some(run.append_backlog()?) } else { None };
    let before = store.stats();
    let disk_before = system::device_bytes_written(&store_dir.path);
    let processor_before = system::processor_time();
    let began = Instant::now();
    let Measured { mut tally, mut trace, catch_up } = run.phase(workload.duration, backlog)?;
    let seconds = began.elapsed().as_secs_f64();
    let processor_micros = (system::processor_time() - processor_before).as_secs_f64() * 1e6;
    let acknowledged = tally.ack.count();
    let after = store.stats();
    let disk_bytes_written = system::device_bytes_written(&store_dir.path).saturating_sub(disk_before);
    tally.first_error = warmup.first_error.or(tally.first_error);

    run.bar.set_message("reading back");
    let sent: Vec<u64> = run.producers.iter().map(|producer| producer.sent).collect();
    let checked = read_back::check(&store, messages.clone(), &sent);
    run.bar.finish_and_clear();
    let closed = store.close();

    let groups = after.group_sizes.buckets().zip(before.group_sizes.buckets());
    trace.group_sizes =
        groups.map(|((up_to, now), (_, then))| (up_to, now - then)).filter(|group| group.1 > 0).collect();
    if let Err(error) = closed {
        tally.first_error.get_or_insert(error.into());
    }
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

/// What one phase gave.
struct Measured {
    tally: Tally,
    trace: Trace,
    catch_up: Option<CatchUp>,
}

impl Run<'_> {
    /// Appends messages while the consumers stand still, and returns how many.
    fn append_backlog(&mut self) -> Result<u64> {
        self.bar.set_message("appending the backlog");
        let appended = backlog::append(self.store, &mut self.producers, self.workload, self.interrupt)?;
        for consumer in &mut self.consumers {
            consumer.mark_backlog()?;
        }
        Ok(appended)
    }

    /// Runs the producers for a time, and returns once all that they wrote is durable, dispatched and consumed.
    ///
    /// It does not wait for consumers that have not caught up with a `backlog`, since that time would count
    /// against the producers.
    fn phase(&mut self, length: Duration, backlog: Option<u64>) -> Result<Measured> {
        let Self { store, workload, interrupt, producers, consumers, bar } = self;
        let phase = Phase::begin(length, interrupt);
        let began = SystemTime::now();
        let before = store.stats();
        let start = phase.start;
        let interval = phase.timeline.interval;
        let mut rolls = Vec::new();
        let shown = bar.position();
        let progress = &Progress::new(start, consumers);
        let mut catch_up = None;
        let tally = thread::scope(|scope| -> Result<Tally> {
            let mut consumer_threads = Vec::new();
            let mut stop_senders = Vec::new();
            let mut producer_threads = Vec::new();
            for consumer in consumers {
                let (stop_sender, stop_receiver) = oneshot::channel();
                stop_senders.push(stop_sender);
                consumer_threads
                    .push(spawn(scope, "consumer", &phase, move || consumer.run(progress, stop_receiver))?);
            }
            for producer in producers {
                producer_threads
                    .push(spawn(scope, "producer", &phase, || producer.run(store, workload, &phase))?);
            }
            while Instant::now() < phase.end && !phase.stop.load(Ordering::Relaxed) {
                thread::sleep(
                    PROGRESS_INTERVAL.min(interval).min(phase.end.saturating_duration_since(Instant::now())),
                );
                let stats = store.stats();
                let seconds = start.elapsed().as_secs_f64();
                let rolled = stats.written.0 / stats.segment_size - before.written.0 / stats.segment_size;
                // Each roll since the last check is noted with the present time.
                rolls.resize(rolled as usize, seconds);
                let rate = (stats.appended - before.appended) as f64 / seconds;
                bar.set_position(shown + start.elapsed().as_millis() as u64);
                bar.set_message(format!("{}/s", show_count(rate)));
                phase.stop.fetch_or(interrupt.happened(), Ordering::Relaxed);
            }
            catch_up = backlog
                .map(|backlog| CatchUp::new(backlog, store.stats().appended - before.appended, progress));

            let mut tally = Tally::default();
            for thread in producer_threads {
                tally.add(thread.join().map_err(|_| anyhow!("a producer panicked"))?);
            }
            // `queues` waits until the dispatcher has caught up.
            if let Err(error) = store.flush().and_then(|()| store.queues()) {
                tally.first_error.get_or_insert(error.into());
            }
            let waits_for_consumers = !consumer_threads.is_empty() && catch_up.is_none_or(|it| it.caught_up);
            let is_behind = || progress.now().consumed < backlog.unwrap_or(0) + tally.ack.count();
            // A consumer ends early only if it fails.
            while waits_for_consumers
                && is_behind()
                && !consumer_threads.iter().any(ScopedJoinHandle::is_finished)
            {
                thread::sleep(Duration::from_millis(1));
            }
            drop(stop_senders);
            for thread in consumer_threads {
                match thread.join().map_err(|_| anyhow!("a consumer panicked"))? {
                    Ok(latencies) => tally.end_to_end.add(&latencies),
                    Err(error) if error.kind() == ErrorKind::OutOfRange => {
                        tally.note_error(anyhow!(error).context("retention overtook a consumer"));
                    }
                    Err(error) => tally.note_error(error.into()),
                }
            }
            Ok(tally)
        })?;
        let ack = tally.ack.clone();
        let intervals = phase.timeline.into_intervals();
        let trace = Trace { began, ack, interval, intervals, rolls, group_sizes: Vec::new() };
        Ok(Measured { tally, trace, catch_up })
    }
}

/// Starts a thread of the load. If that fails, it stops the phase, so that the threads already started end.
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
    if spawned.is_err() {
        phase.stop.store(true, Ordering::Relaxed);
    }
    spawned.with_context(|| format!("cannot start a {name}"))
}
