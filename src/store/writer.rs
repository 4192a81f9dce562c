//! The writing half of a store: its lock and its threads, from start to close.

use std::sync::{Arc, Mutex};

use crate::flush::Flusher;
use crate::format::meta::BrokerCheckpoint;
use crate::io::{Io, Lock};
use crate::log::{self, Appender, Blocking, Ledger, Log};
use crate::mapped::Allocator;
use crate::queue_map::QueueMap;
use crate::sync::{Workers, lock};
use crate::{IoBackend, Message, Options, Recovery, Result, Ticket};

pub struct Writer {
    pub appender: Arc<Appender>,
    pub flusher: Arc<Flusher>,
    pub backend: IoBackend,
    pub recovery: Recovery,
    log: Log,
    /// What closing needs, and afterwards how it went.
    life: Mutex<Result<Option<Running>>>,
}

/// The threads are joined before the lock goes, which is the order of these fields.
struct Running {
    workers: Workers,
    io: Io,
    ledger: Ledger,
    _lock: Lock,
}

impl Writer {
    pub fn start(
        io: Io,
        lock: Lock,
        ledger: Ledger,
        log: &Log,
        options: &Options,
        next_offsets: QueueMap<u64>,
        recovery: Recovery,
    ) -> Result<Self> {
        let progress = &log.progress;
        let last_store_ms = ledger.state.map_or(1, |state| state.last_store_ms);
        let appender = Arc::new(Appender::new(Arc::clone(progress), options, next_offsets, last_store_ms));
        let flusher = Arc::new(Flusher::new(log.clone(), appender.staging.clone(), options));
        let mut workers = Workers::new(Arc::clone(progress));

        let supply = Arc::clone(&appender.supply);
        let allocator = Allocator::new(
            io.another(options.io)?,
            Arc::clone(&log.segments),
            supply,
            Arc::clone(progress),
            options,
        );
        workers.spawn("allocate", move || allocator.run())?;
        let (service, its_io) = (Arc::clone(&flusher), io.another(options.io)?);
        workers.spawn("flush", move || service.run(its_io))?;
        if appender.staging.is_some() && !options.flush.is_durable() {
            let (service, its_io) = (Arc::clone(&flusher), io.another(options.io)?);
            workers.spawn("commit", move || service.run_commits(its_io))?;
        }
        workers.spawn("herald", ledger.herald(io.disk(), log.clone())?)?;

        let backend = io.backend();
        let life = Mutex::new(Ok(Some(Running { workers, io, ledger, _lock: lock })));
        Ok(Self { appender, flusher, backend, recovery, log: log.clone(), life })
    }

    pub fn append(&self, messages: &[Message<'_>], blocking: Blocking) -> Result<Ticket> {
        let receipt = self.appender.append(messages, blocking)?;
        Ok(Ticket::new(receipt, self.log.durable_reads.then(|| Arc::clone(&self.log.progress))))
    }

    pub fn is_open(&self) -> bool {
        matches!(*lock(&self.life), Ok(Some(_)))
    }

    pub fn close(&self) -> Result<()> {
        let mut life = lock(&self.life);
        let Some(running) = life.as_mut().map_err(|error| error.clone())?.take() else { return Ok(()) };
        self.shut_down(running).inspect_err(|error| *life = Err(error.clone()))
    }

    fn shut_down(&self, mut running: Running) -> Result<()> {
        let Log { segments, progress, .. } = &self.log;
        let flushed = self.appender.close().and_then(|end| progress.make_durable(end).map(|()| end));
        drop(running.workers);
        self.appender.release();
        progress.check()?;

        let (io, store_ms) = (&mut running.io, self.appender.last_store_ms());
        log::release_spares(io, segments, flushed?)?;
        running.ledger.advance(io, self.log.durable_mark(), store_ms)?;
        running.ledger.close(io, BrokerCheckpoint { log_ms: store_ms, ..BrokerCheckpoint::default() })
    }
}
