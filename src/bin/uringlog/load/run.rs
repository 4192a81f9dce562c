//! One run: open a store, warm up, measure, read back.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use indicatif::ProgressBar;
use uringlog::{IoBackend, Options, Store};

use super::messages::Messages;
use super::producer::{Phase, Producer, Tally};
use super::{Interrupt, Place, Report, Workload, check, host};
use crate::units::show_count;
use crate::{Usage, invalid_is_usage, terminal};

const WATCH_EVERY: Duration = Duration::from_millis(50);

pub fn run(
    label: &str,
    workload: &Workload,
    place: &Place,
    mut options: Options,
    interrupt: &Interrupt,
) -> Result<Report> {
    if place.is_scratch() && options.get_segment_size() == Options::default().get_segment_size() {
        let fitting = options.get_segment_size().min(place.max_segment_size());
        options = options.segment_size(fitting);
    }
    let limit = options.get_max_message_size().min(options.get_segment_size().saturating_sub(256));
    if workload.size > limit && limit > 0 {
        bail!(Usage(format!(
            "--size is {}, but the maximum message size and the segment size allow {limit}",
            workload.size
        )));
    }
    let store = Store::open(&place.dir, options.clone()).map_err(invalid_is_usage)?;
    let messages = Messages::new(workload);
    let mut run = Run {
        producers: (0..workload.producers).map(|id| Producer::new(id, messages.clone())).collect(),
        bar: terminal::progress(label, (workload.warmup + workload.duration).as_millis() as u64),
        store: &store,
        workload,
        place,
        interrupt,
    };

    let warmup = run.phase(workload.warmup)?;
    let (before, disk_before, began) =
        (store.stats(), host::device_bytes_written(&place.dir), Instant::now());
    let mut tally = run.phase(workload.duration)?;
    let (seconds, after) = (began.elapsed().as_secs_f64(), store.stats());
    let disk_bytes_written = host::device_bytes_written(&place.dir).saturating_sub(disk_before);
    tally.first_error = warmup.first_error.or(tally.first_error);

    run.bar.set_message("reading back");
    let sent: Vec<u64> = run.producers.iter().map(|producer| producer.sent).collect();
    let checked = check::read_back(&store, messages, &sent).context("the read-back failed");
    run.bar.finish_and_clear();
    let closed = store.close();

    let acknowledged = tally.ack.count();
    Ok(Report {
        io: after.io.map_or("none", IoBackend::name),
        flush: options.get_flush().name(),
        write_path: options.get_write_path().name(),
        warm: options.get_warm().name(),
        workload: workload.clone(),
        seconds,
        messages: acknowledged,
        errors: tally.errors,
        syncs: after.syncs - before.syncs,
        stalls: after.stalls - before.stalls,
        msgs_per_sec: acknowledged as f64 / seconds,
        bytes_per_sec: (acknowledged * workload.size) as f64 / seconds,
        append_us: tally.append.percentiles(),
        ack_us: tally.ack.percentiles(),
        end_to_end_us: None,
        disk_bytes_written,
        log_bytes: after.written.0 - before.written.0,
        verified: checked.is_ok(),
        interrupted: interrupt.happened(),
        failure: (tally.first_error.or(closed.err()).map(anyhow::Error::from).or(checked.err()))
            .map(|error| format!("{error:#}")),
    })
}

struct Run<'a> {
    store: &'a Store,
    workload: &'a Workload,
    place: &'a Place,
    interrupt: &'a Interrupt,
    producers: Vec<Producer>,
    bar: ProgressBar,
}

impl Run<'_> {
    /// Runs the producers for a time, and then makes all that they wrote durable.
    fn phase(&mut self, length: Duration) -> Result<Tally> {
        let Self { store, workload, place, interrupt, producers, bar } = self;
        let start = Instant::now();
        let phase = Phase { start, end: start + length, stop: AtomicBool::new(interrupt.happened()) };
        let (shown, appended) = (bar.position(), store.stats().appended);
        let mut tally = Tally::default();
        thread::scope(|scope| -> Result<()> {
            let mut threads = Vec::new();
            for producer in producers {
                let spawned = thread::Builder::new().name("producer".into()).spawn_scoped(scope, || {
                    host::sleep_precisely();
                    producer.run(store, workload, &phase)
                });
                threads.push(spawned.inspect_err(|_| phase.stop.store(true, Ordering::Relaxed))?);
            }
            while Instant::now() < phase.end && !phase.stop.load(Ordering::Relaxed) {
                thread::sleep(WATCH_EVERY.min(phase.end.saturating_duration_since(Instant::now())));
                let stats = store.stats();
                bar.set_position(shown + start.elapsed().as_millis() as u64);
                bar.set_message(format!(
                    "{}/s",
                    show_count((stats.appended - appended) as f64 / start.elapsed().as_secs_f64())
                ));
                let full = place.is_scratch() && stats.written.0 >= place.budget;
                if full {
                    tracing::warn!("stopping early: the scratch store has taken half of the free space");
                }
                phase.stop.fetch_or(full || interrupt.happened(), Ordering::Relaxed);
            }
            for thread in threads {
                tally.add(thread.join().map_err(|_| anyhow!("a producer panicked"))?);
            }
            Ok(())
        })?;
        tally.first_error = tally.first_error.or(store.flush().err());
        Ok(tally)
    }
}
