//! The writing half of a store: its lock and its threads, from start to close.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex};

use crate::derived::Derived;
use crate::io::{Disk, Lock};
use crate::log::Flusher;
use crate::log::QueueMap;
use crate::log::{Attempt, Log, Sequencer};
use crate::maintenance::Maintenance;
use crate::mapped::Allocator;
use crate::sync::{Workers, lock};
use crate::{Error, ErrorKind, IoBackend, Message, Options, Receipt, Recovery, Result, Ticket, Transaction};

/// Where no sync comes before the acknowledgement, an append looks this often whether the log is still there.
const CHECK_IN_PLACE_MS: i64 = 50;

pub struct Writer {
    pub sequencer: Arc<Sequencer>,
    pub flusher: Arc<Flusher>,
    pub backend: IoBackend,
    pub recovery: Recovery,
    /// The prepared records that no append has decided. Held across such appends, so each is decided once.
    pub undecided: Mutex<BTreeSet<u64>>,
    log: Log,
    disk: Disk,
    /// The store time from which the next such look is due. It publishes nothing.
    check_due_ms: AtomicI64,
    maintenance: Arc<Mutex<Option<Maintenance>>>,
    /// What closing needs, and afterwards how it went.
    life: Mutex<Result<Option<(Workers, Lock)>>>,
}

impl Writer {
    pub fn start(
        mut maintenance: Maintenance,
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
        let sequencer = Arc::new(Sequencer::new(
            Arc::clone(&log.offsets),
            options,
            next_offsets,
            maintenance.last_store_ms(),
        ));
        match maintenance.manifest.mark_open(&mut maintenance.io) {
            Err(error) if error.kind() == ErrorKind::NoSpace => sequencer.back_pressure.refuse(Some(error)),
            other => other?,
        }
        maintenance.sequencer = Some(Arc::clone(&sequencer));
        // A ring hands each sync to a kernel thread and back. For a lone producer, the direct call is faster.
        let for_syncs = maintenance.io.another(options.io)?;
        let backend = for_syncs.backend();
        let direct = options.io == IoBackend::Auto && backend == IoBackend::Uring;
        let for_callers = for_syncs.another(if direct { IoBackend::Msync } else { options.io })?;
        let flusher = Arc::new(Flusher::new(log.clone(), sequencer.staging.clone(), options, for_callers));
        let undecided = Mutex::new(derived.undecided_before(u64::MAX));

        let mut workers = Workers::new(Arc::clone(&log.offsets));
        let (io, segments, pool) =
            (maintenance.io.another(options.io)?, Arc::clone(&log.segments), Arc::clone(&sequencer.pool));
        let allocator = Allocator::new(io, segments, pool, Arc::clone(&log.offsets), options);
        workers.spawn("allocate", move || allocator.run())?;
        let service = Arc::clone(&flusher);
        workers.spawn("flush", move || service.run(for_syncs))?;
        if sequencer.staging.is_some() && !options.flush.is_durable() {
            let (service, io) = (Arc::clone(&flusher), maintenance.io.another(options.io)?);
            workers.spawn("commit", move || service.run_drain(io))?;
        }
        workers.spawn("herald", maintenance.manifest.herald(maintenance.io.disk(), log.clone())?)?;
        let service = Arc::clone(derived);
        workers.spawn("dispatch", move || service.run())?;
        let maintenance = Arc::new(Mutex::new(Some(maintenance)));
        let disk = derived.disk.clone();
        let (shared, derived) = (Arc::clone(&maintenance), Arc::clone(derived));
        workers.spawn("keep", move || Maintenance::run(&shared, &derived))?;

        let life = Mutex::new(Ok(Some((workers, file_lock))));
        Ok(Self {
            sequencer,
            flusher,
            backend,
            recovery,
            undecided,
            log,
            disk,
            check_due_ms: AtomicI64::new(0),
            maintenance,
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
                    held.get_or_insert_with(|| self.sequencer.back_pressure.hold_back()).wait(stall)?;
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
                    let held = held.get_or_insert_with(|| self.sequencer.back_pressure.hold_back());
                    held.wait_async(stall).await?;
                }
            }
        }
    }

    /// Appends, and fails under back-pressure.
    pub fn try_append(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        match self.attempt(messages)? {
            Attempt::Appended(receipt) => Ok(self.ticket(receipt)),
            Attempt::Stalled(stall) => Err(self.sequencer.back_pressure.hold_back().would_block(stall)),
        }
    }

    fn attempt(&self, messages: &[Message<'_>]) -> Result<Attempt> {
        match messages {
            _ if messages.iter().all(|message| message.transaction == Transaction::None) => {
                self.sequencer.try_append(messages)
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
        if receipt.store_ms < self.check_due_ms.load(Ordering::Relaxed) {
            return true;
        }
        let is_in_place = self.log.check_in_place(&self.disk, receipt.offset.0).is_ok();
        if is_in_place {
            self.check_due_ms.store(receipt.store_ms.saturating_add(CHECK_IN_PLACE_MS), Ordering::Relaxed);
        }
        is_in_place
    }

    /// Runs `work` between two of the keeper's own rounds.
    pub fn with_maintenance<T>(&self, work: impl FnOnce(&mut Maintenance) -> Result<T>) -> Result<T> {
        let mut maintenance = lock(&self.maintenance);
        self.log.offsets.check()?;
        let maintenance = maintenance.as_mut().ok_or_else(Error::closed)?;
        work(maintenance).map_err(|error| maintenance.fail_if_fatal(error))
    }

    pub fn is_open(&self) -> bool {
        matches!(*lock(&self.life), Ok(Some(_)))
    }

    pub fn close(&self) -> Result<()> {
        let mut life = lock(&self.life);
        let Some((workers, _file_lock)) = life.as_mut().map_err(|error| error.clone())?.take() else {
            return Ok(());
        };
        let offsets = &self.log.offsets;
        let flushed = self.sequencer.close().and_then(|end| offsets.make_durable(end));
        drop(workers);
        self.sequencer.release();
        let maintenance = lock(&self.maintenance).take();
        let closed =
            flushed.and(offsets.check()).and_then(|()| maintenance.map_or(Ok(()), Maintenance::close));
        closed.inspect_err(|error| *life = Err(error.clone()))
    }
}
