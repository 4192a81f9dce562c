//! The writing half of a store: it wires the parts together, starts their threads, and closes them in order.

mod truncate;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use super::background::{Backlog, Delivery, Hold, Maintenance, SharedMaintenance};
use super::thinning::Thinner;
use super::write::Appender;
use crate::io::{Io, Lock};
use crate::log::{Flusher, HintPublisher, Manifest, PendingCut, Sequencer};
use crate::mapped::{Allocator, Layout, Recycler, SegmentPool};
use crate::state::{Checkpointer, State};
use crate::sync::{Watermark, Workers, any_of, lock};
use crate::{Error, IoBackend, Options, Recovery, Result, WritePath};

/// A store whose log has been recovered and dispatched, and whose threads have not been started.
pub struct Recovered {
    pub io: Io,
    pub lock: Lock,
    pub manifest: Manifest,
    pub checkpointer: Checkpointer,
    pub state: Arc<State>,
    pub recovery: Recovery,
    pub cut: PendingCut,
    pub layout: Layout,
}

/// The parts and threads that only a store open for writing has.
pub struct Writer {
    state: Arc<State>,
    appender: Arc<Appender>,
    sequencer: Arc<Sequencer>,
    flusher: Arc<Flusher>,
    maintenance: SharedMaintenance,
    thinner: Arc<Mutex<Thinner>>,
    backlog: Arc<Backlog>,
    /// `None` once its thread has ended.
    allocator: Arc<Mutex<Option<Allocator>>>,
    cut: PendingCut,
    /// Counts the truncations that have erased appends of this store's own.
    losses: AtomicU64,
    backend: IoBackend,
    write_path: WritePath,
    recovery: Recovery,
    threads: Vec<ThreadId>,
    phase: Mutex<Phase>,
}

enum Phase {
    /// The threads end before the lock is released.
    Open(Workers, Lock),
    /// With how closing went.
    Closed(Result<()>),
}

impl Writer {
    pub fn start(recovered: Recovered, options: &Options, hold: Option<Arc<Hold>>) -> Result<Self> {
        let Recovered { io, lock, manifest, checkpointer, state, recovery, cut, layout } = recovered;
        let log = state.log();
        let pool = Arc::new(SegmentPool::new());
        // Recovery has read no record if the hint was at the log's end.
        let last_store_ms = manifest.last_store_ms().max(state.replayed_ms());
        let sequencer = Arc::new(Sequencer::new(
            log.clone(),
            state.disk().clone(),
            Arc::clone(&pool),
            layout,
            options,
            last_store_ms,
        ));

        let allocator_io = io.another(options.io)?;
        let flusher_io = io.another(options.io)?;
        // If readers do not wait for syncs, something else must move buffered records to where they can read them.
        // The log's owner does not wait for them either.
        let needs_drain = layout.has_buffers() && (!log.waits_for_sync || log.offsets.has_owner());
        let drain_io = needs_drain.then(|| io.another(options.io)).transpose()?;
        let backend = flusher_io.backend();
        // A ring hands each sync to a kernel thread and back. For a producer that blocks anyway, the syscall is faster.
        let bypasses_ring = options.io == IoBackend::Auto && backend == IoBackend::Uring;
        let producers_io = flusher_io.another(if bypasses_ring { IoBackend::Msync } else { options.io })?;

        let flusher =
            Arc::new(Flusher::new(log.clone(), Arc::clone(sequencer.writer()), options, producers_io));
        let end = log.offsets.written().get();
        let recycles = options.recycle && layout.overwrites_in_place;
        let recycler = recycles.then(|| Arc::new(Recycler::new(log.segments.dir(), end, options)));
        let allocator = Allocator::new(
            allocator_io,
            Arc::clone(&log.segments),
            pool,
            log.offsets.clone(),
            recycler.clone(),
            layout,
            options,
        )
        .after(cut.clone());
        let allocator = Arc::new(Mutex::new(Some(allocator)));
        let clock = &options.clock;
        let appender =
            Appender::new(Arc::clone(&state), Arc::clone(&sequencer), Arc::clone(&flusher), options)?;
        let appender = Arc::new(appender);
        let maintenance = Maintenance::new(
            io,
            manifest,
            checkpointer,
            Arc::clone(&appender),
            recycler,
            cut.clone(),
            options,
        )?;
        let backlog = Arc::clone(maintenance.backlog());
        let maintenance = SharedMaintenance::new(maintenance.with_hold(hold.clone()));
        let thinner = Thinner::new(
            Arc::clone(&appender),
            maintenance.clone(),
            Arc::clone(&allocator),
            Arc::clone(&backlog),
            hold,
            options,
        );
        let thinner = Arc::new(Mutex::new(thinner));
        let publisher = HintPublisher::new(state.disk(), log.clone())?;

        let mut workers = Workers::new(log.offsets.clone());
        let shared = Arc::clone(&allocator);
        workers.spawn("allocate", move || Allocator::run(&shared))?;
        let shared = Arc::clone(&flusher);
        workers.spawn("flush", move || shared.run(flusher_io))?;
        if let Some((staging, io)) = sequencer.staging().zip(drain_io) {
            workers.spawn("drain", move || staging.run(io))?;
        }
        workers.spawn("publish", move || publisher.run())?;
        let shared = Arc::clone(&state);
        workers.spawn("dispatch", move || shared.run())?;
        let shared = maintenance.clone();
        workers.spawn("maintain", move || shared.run())?;
        if options.follows_topics {
            let shared = Arc::clone(&thinner);
            workers.spawn("thin", move || Thinner::run(&shared))?;
        }
        if options.deliver_timed {
            // The first round is made here, so that a store which is opened only briefly delivers too.
            // After an error, the thread tries again.
            let mut delivery = Delivery::new(Arc::clone(&appender), clock.clone());
            let _ = delivery.round();
            workers.spawn("deliver", move || delivery.run())?;
        }

        Ok(Self {
            appender,
            threads: workers.thread_ids(),
            phase: Mutex::new(Phase::Open(workers, lock)),
            state,
            sequencer,
            flusher,
            maintenance,
            thinner,
            backlog,
            allocator,
            cut,
            losses: AtomicU64::new(0),
            backend,
            write_path: layout.write_path(),
            recovery,
        })
    }

    pub fn state(&self) -> &Arc<State> {
        &self.state
    }

    pub fn appender(&self) -> &Appender {
        &self.appender
    }

    pub fn sequencer(&self) -> &Sequencer {
        &self.sequencer
    }

    pub fn flusher(&self) -> &Flusher {
        &self.flusher
    }

    /// The backend that really syncs the log.
    pub fn backend(&self) -> IoBackend {
        self.backend
    }

    pub fn write_path(&self) -> WritePath {
        self.write_path
    }

    pub fn recovery(&self) -> &Recovery {
        &self.recovery
    }

    /// Runs `work` on the caller's thread, between two rounds of the maintenance thread.
    pub fn with_maintenance<T>(&self, work: impl FnOnce(&mut Maintenance) -> Result<T>) -> Result<T> {
        self.maintenance.with(work)
    }

    /// Likewise, between two rounds of the thinning thread.
    pub fn with_thinner<T>(&self, work: impl FnOnce(&mut Thinner) -> Result<T>) -> Result<T> {
        self.backlog.callers.fetch_add(1, Ordering::Relaxed);
        self.backlog.requests.bump();
        let mut thinner = lock(&self.thinner);
        let outcome = self.state.log().offsets.check_running().and_then(|()| work(&mut thinner));
        self.backlog.callers.fetch_sub(1, Ordering::Relaxed);
        outcome
    }

    /// As [`close`](Self::close), on a thread of its own, since closing joins threads and waits for the disk.
    pub async fn close_async(self: &Arc<Self>) -> Result<()> {
        let closed = Arc::new(Watermark::new(0));
        let writer = Arc::clone(self);
        let signal = Arc::clone(&closed);
        let close = move || {
            // The outcome is kept for later calls.
            let _ = writer.close();
            signal.bump();
        };
        if thread::Builder::new().name("ul-close".into()).spawn(close).is_ok() {
            any_of([(&*closed, 1)]).await;
        }
        self.close()
    }

    /// Closes the store, or says again how that went.
    pub fn close(&self) -> Result<()> {
        let mut phase = lock(&self.phase);
        let result = match std::mem::replace(&mut *phase, Phase::Closed(Ok(()))) {
            Phase::Open(workers, _lock) => self.shut_down(workers),
            Phase::Closed(result) => result,
        };
        *phase = Phase::Closed(result.clone());
        result
    }

    /// Closes the store, and keeps its lock for whatever comes next.
    pub fn close_keeping_lock(&self) -> Result<Lock> {
        let mut phase = lock(&self.phase);
        let (workers, lock) = match std::mem::replace(&mut *phase, Phase::Closed(Ok(()))) {
            Phase::Open(workers, lock) => (workers, lock),
            Phase::Closed(result) => {
                *phase = Phase::Closed(result);
                return Err(Error::closed());
            }
        };
        let result = self.shut_down(workers);
        *phase = Phase::Closed(result.clone());
        result.map(|()| lock)
    }

    fn shut_down(&self, workers: Workers) -> Result<()> {
        let offsets = &self.state.log().offsets;
        let flushed = self.sequencer.close().and_then(|()| offsets.sync());
        drop(workers);
        // After a failure, a producer may still be writing. The next writer must not meet that.
        self.flusher.await_producers();
        self.sequencer.release();
        // A caller who is thinning gives up, and must first remove its copy.
        drop(lock(&self.thinner));
        let maintenance = self.maintenance.take();
        flushed?;
        offsets.check()?;
        maintenance.map_or(Ok(()), Maintenance::close)
    }
}

/// Closes a writer when the last handle to its store, or the last reader, is dropped.
pub struct CloseOnDrop(pub Arc<Writer>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        let writer = Arc::clone(&self.0);
        if !writer.state.log().offsets.process().is_current() {
            // A forked child shares the locks, the rings and the files with the process that still uses them.
            return std::mem::forget(writer);
        }
        if matches!(*lock(&writer.phase), Phase::Closed(_)) {
            return;
        }
        let is_own_thread = writer.threads.contains(&thread::current().id());
        let close = move || {
            if let Err(error) = writer.close() {
                tracing::error!("the store was not closed cleanly: {error}");
            }
        };
        if !is_own_thread {
            return close();
        }
        // One of the store's threads has run a waker that held the last handle. Closing waits for that thread.
        if let Err(cause) = thread::Builder::new().spawn(close) {
            tracing::error!("the store was not closed cleanly: cannot start a thread: {cause}");
        }
    }
}
