//! The writing half of a store: its lock and its threads, from start to close.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex};

use super::keeper::Keeper;
use rustix::time::{ClockId, clock_gettime};

use crate::derived::Derived;
use crate::flush::Flusher;
use crate::io::{Disk, Lock};
use crate::log::{Appender, Attempt, Log};
use crate::mapped::Allocator;
use crate::queue_map::QueueMap;
use crate::sync::{Workers, lock};
use crate::{Error, ErrorKind, IoBackend, Message, Options, Receipt, Recovery, Result, Ticket, Transaction};

/// Where no sync comes before the acknowledgement, an append looks this often whether the log is still there.
const CHECK_IN_PLACE_MS: i64 = 40;

pub struct Writer {
    pub appender: Arc<Appender>,
    pub flusher: Arc<Flusher>,
    pub backend: IoBackend,
    pub recovery: Recovery,
    /// The prepared records that no append has decided. Held across such appends, so each is decided once.
    pub undecided: Mutex<BTreeSet<u64>>,
    log: Log,
    disk: Disk,
    /// When the next such look is due, on the monotonic clock. It publishes nothing.
    check_due_ms: AtomicI64,
    keeper: Arc<Mutex<Option<Keeper>>>,
    /// What closing needs, and afterwards how it went.
    life: Mutex<Result<Option<(Workers, Lock)>>>,
}

impl Writer {
    pub fn start(
        mut keeper: Keeper,
        file_lock: Lock,
        derived: &Arc<Derived>,
        options: &Options,
        recovery: Recovery,
    ) -> Result<Self> {
        let log = derived.log.clone();
        let mut next_offsets = QueueMap::default();
        for queue in derived.queues() {
            next_offsets.insert(&queue.topic, queue.id, queue.state().end());
        }
        let appender =
            Arc::new(Appender::new(Arc::clone(&log.progress), options, next_offsets, keeper.last_store_ms()));
        match keeper.ledger.mark_open(&mut keeper.io) {
            Err(error) if error.kind() == ErrorKind::NoSpace => appender.back_pressure.refuse(Some(error)),
            other => other?,
        }
        keeper.appender = Some(Arc::clone(&appender));
        // A ring hands each sync to a kernel thread and back. For a lone producer, the direct call is faster.
        let for_syncs = keeper.io.another(options.io)?;
        let backend = for_syncs.backend();
        let direct = options.io == IoBackend::Auto && backend == IoBackend::Uring;
        let for_callers = for_syncs.another(if direct { IoBackend::Msync } else { options.io })?;
        let flusher = Arc::new(Flusher::new(log.clone(), appender.staging.clone(), options, for_callers));
        let undecided = Mutex::new(derived.undecided_before(u64::MAX));

        let mut workers = Workers::new(Arc::clone(&log.progress));
        let (io, segments, supply) =
            (keeper.io.another(options.io)?, Arc::clone(&log.segments), Arc::clone(&appender.supply));
        let allocator = Allocator::new(io, segments, supply, Arc::clone(&log.progress), options);
        workers.spawn("allocate", move || allocator.run())?;
        let service = Arc::clone(&flusher);
        workers.spawn("flush", move || service.run(for_syncs))?;
        if appender.staging.is_some() && !options.flush.is_durable() {
            let (service, io) = (Arc::clone(&flusher), keeper.io.another(options.io)?);
            workers.spawn("commit", move || service.run_commits(io))?;
        }
        workers.spawn("herald", keeper.ledger.herald(keeper.io.disk(), log.clone())?)?;
        let service = Arc::clone(derived);
        workers.spawn("dispatch", move || service.run())?;
        let keeper = Arc::new(Mutex::new(Some(keeper)));
        let disk = derived.disk.clone();
        let (shared, derived) = (Arc::clone(&keeper), Arc::clone(derived));
        workers.spawn("keep", move || Keeper::run(&shared, &derived))?;

        let life = Mutex::new(Ok(Some((workers, file_lock))));
        Ok(Self {
            appender,
            flusher,
            backend,
            recovery,
            undecided,
            log,
            disk,
            check_due_ms: AtomicI64::new(0),
            keeper,
            life,
        })
    }

    /// Appends, and blocks under back-pressure.
    pub fn append(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        let mut held = None;
        loop {
            match self.attempt(messages)? {
                Attempt::Appended(receipt) => return Ok(self.ticket(receipt)),
                Attempt::Stalled(stall) => {
                    held.get_or_insert_with(|| self.appender.back_pressure.hold_back()).wait(stall)?;
                }
            }
        }
    }

    /// Appends, and awaits room under back-pressure.
    pub async fn append_async(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        let mut held = None;
        loop {
            match self.attempt(messages)? {
                Attempt::Appended(receipt) => return Ok(self.ticket(receipt)),
                Attempt::Stalled(stall) => {
                    let held = held.get_or_insert_with(|| self.appender.back_pressure.hold_back());
                    held.wait_async(stall).await?;
                }
            }
        }
    }

    /// Appends, and fails under back-pressure.
    pub fn try_append(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        match self.attempt(messages)? {
            Attempt::Appended(receipt) => Ok(self.ticket(receipt)),
            Attempt::Stalled(stall) => Err(self.appender.back_pressure.hold_back().would_block(stall)),
        }
    }

    fn attempt(&self, messages: &[Message<'_>]) -> Result<Attempt> {
        match messages {
            _ if messages.iter().all(|message| message.transaction == Transaction::None) => {
                self.appender.try_append(messages)
            }
            [message] => self.attempt_transactional(message),
            _ => Err(Error::invalid("a batch cannot hold a message of a transaction")),
        }
    }

    fn ticket(&self, receipt: Receipt) -> Ticket {
        // If the log has gone, the store has now failed, so waiting for the sync gives that error.
        let waits_for_sync = self.log.durable_reads || !self.is_in_place(&receipt);
        Ticket::new(receipt, waits_for_sync.then(|| Arc::clone(&self.flusher)))
    }

    fn is_in_place(&self, receipt: &Receipt) -> bool {
        // The coarse clock is a tick behind at most, and takes a few nanoseconds to read.
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let now_ms = now.tv_sec * 1000 + now.tv_nsec / 1_000_000;
        if now_ms < self.check_due_ms.load(Ordering::Relaxed) {
            return true;
        }
        let is_in_place = self.log.check_in_place(&self.disk, receipt.offset.0).is_ok();
        if is_in_place {
            self.check_due_ms.store(now_ms + CHECK_IN_PLACE_MS, Ordering::Relaxed);
        }
        is_in_place
    }

    /// Runs `work` between two of the keeper's own rounds.
    pub fn with_keeper<T>(&self, work: impl FnOnce(&mut Keeper) -> Result<T>) -> Result<T> {
        let mut keeper = lock(&self.keeper);
        self.log.progress.check()?;
        let keeper = keeper.as_mut().ok_or_else(Error::closed)?;
        work(keeper).map_err(|error| keeper.fail_if_fatal(error))
    }

    pub fn is_open(&self) -> bool {
        matches!(*lock(&self.life), Ok(Some(_)))
    }

    pub fn close(&self) -> Result<()> {
        let mut life = lock(&self.life);
        let Some((workers, _file_lock)) = life.as_mut().map_err(|error| error.clone())?.take() else {
            return Ok(());
        };
        let progress = &self.log.progress;
        let flushed = self.appender.close().and_then(|end| progress.make_durable(end));
        drop(workers);
        self.appender.release();
        let keeper = lock(&self.keeper).take();
        let closed = flushed.and(progress.check()).and_then(|()| keeper.map_or(Ok(()), Keeper::close));
        closed.inspect_err(|error| *life = Err(error.clone()))
    }
}
