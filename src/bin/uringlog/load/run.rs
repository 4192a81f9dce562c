//! The phases of a run on a local store, and their threads.

use std::sync::atomic::Ordering;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow};
use futures::channel::oneshot;
use indicatif::ProgressBar;
use uringlog::{ErrorKind, Store};

use super::backlog::{self, CatchUp};
use super::consumer::{Consumer, Progress};
use super::producer::{Phase, Producer, Tally};
use super::report::Trace;
use super::series::Series;
use super::{Interrupt, Interval, Workload, system};
use crate::units::show_count;

/// A warm-up goes on for at most this much longer, in order to reach the steady state.
const MAX_SETTLING: Duration = Duration::from_secs(1);

pub struct Run<'a> {
    pub store: &'a Store,
    pub workload: &'a Workload,
    pub interrupt: &'a Interrupt,
    pub producers: &'a mut [Producer],
    pub consumers: &'a mut [Consumer],
    pub bar: ProgressBar,
}

/// What one phase gave.
pub struct Measured {
    pub tally: Tally,
    pub trace: Trace,
    pub intervals: Vec<Interval>,
    pub catch_up: Option<CatchUp>,
}

impl Run<'_> {
    /// Goes on after `length` until `settle_at` bytes of log have been written, if that can be done soon.
    pub fn warm_up(&mut self, length: Duration, settle_at: u64) -> Result<Tally> {
        let began = Instant::now();
        let mut tally = self.phase(length, None)?.tally;
        while tally.first_error.is_none() && !self.interrupt.happened() {
            let written = self.store.stats().written.0;
            let needed = began.elapsed().as_secs_f64() * settle_at as f64 / written as f64;
            if written >= settle_at || needed > (length + MAX_SETTLING).as_secs_f64() {
                break;
            }
            // The start is slower than what follows.
            let left = Duration::from_secs_f64(needed).saturating_sub(began.elapsed());
            tally.add(self.phase((left / 2).max(Duration::from_millis(20)), None)?.tally);
        }
        Ok(tally)
    }

    /// Appends messages while the consumers stand still, and returns how many.
    pub fn append_backlog(&mut self) -> Result<u64> {
        self.bar.set_message("appending the backlog");
        let appended = backlog::append(self.store, self.producers, self.workload, self.interrupt)?;
        for consumer in self.consumers.iter_mut() {
            consumer.mark_backlog()?;
        }
        Ok(appended)
    }

    /// Runs the producers for a time, and returns once all that they wrote is durable, dispatched and consumed.
    ///
    /// It does not wait for consumers that have not caught up with a `backlog`, since that time would count
    /// against the producers.
    pub fn phase(&mut self, length: Duration, backlog: Option<u64>) -> Result<Measured> {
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
        let mut series = Series::begin(start, length, Some(before.clone()));
        let tally = thread::scope(|scope| -> Result<Tally> {
            let mut consumer_threads = Vec::new();
            let mut stop_senders = Vec::new();
            let mut producer_threads = Vec::new();
            for consumer in consumers.iter_mut() {
                let (stop_sender, stop_receiver) = oneshot::channel();
                stop_senders.push(stop_sender);
                consumer_threads
                    .push(spawn(scope, "consumer", &phase, move || consumer.run(progress, stop_receiver))?);
            }
            for producer in producers.iter_mut() {
                producer_threads
                    .push(spawn(scope, "producer", &phase, || producer.run(store, workload, &phase))?);
            }
            let mut goes_on = true;
            while goes_on {
                goes_on = phase.watch(series.due().min(Instant::now() + interval), interrupt);
                let stats = store.stats();
                series.update(Some(&stats));
                let seconds = start.elapsed().as_secs_f64();
                let rolled = stats.written.0 / stats.segment_size - before.written.0 / stats.segment_size;
                // Each roll since the last check is noted with the present time.
                rolls.resize(rolled as usize, seconds);
                let rate = (stats.appended - before.appended) as f64 / seconds;
                bar.set_position(shown + start.elapsed().as_millis() as u64);
                bar.set_message(format!("{}/s", show_count(rate)));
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
        let steps = phase.timeline.take_intervals();
        let intervals = series.end(Some(store.stats()), &steps, interval);
        let trace = Trace { began, ack, interval, intervals: steps, rolls, group_sizes: Vec::new() };
        Ok(Measured { tally, trace, intervals, catch_up })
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
