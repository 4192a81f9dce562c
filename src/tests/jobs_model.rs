//! A plain model of one work queue, and a seeded workload that is run against both: through reopens, backups and rebuilds,
//! and through kills and power cuts on the simulated disk.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;

use super::model::{self, assert_sound};
use super::simulator::{Image, Promise, Simulator};
use super::support::*;
use crate::store::jobs::Look;
use crate::{
    ErrorKind, Job, LogOffset, Message, Options, Record, Result, Start, Store, Ticket, WorkOptions, WorkQueue,
};

const LEASE_MS: i64 = 100;
const BACK_OFF_MS: i64 = 30;
const MAX_ATTEMPTS: u32 = 3;
const KEYS: [Option<&str>; 5] = [None, Some("a"), Some("a"), Some("b"), Some("c")];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Status {
    Waits(i64),
    Held(i64),
    Done,
    Dead,
    Discarded,
}

#[derive(Clone, Copy, Debug)]
struct Known {
    key: Option<&'static str>,
    /// The log offset of its message, or of the copy that was put back.
    at: u64,
    attempts: u32,
    status: Status,
}

#[derive(Clone, Debug)]
struct Model {
    ordered: bool,
    now_ms: i64,
    /// What each append has made of a job, with the append's log offset.
    events: Vec<(u64, u64, Known)>,
}

fn number(record: &Record) -> u64 {
    u64::from_be_bytes(*record.body().first_chunk().unwrap())
}

fn millis(count: i64) -> Duration {
    Duration::from_millis(count as u64)
}

impl Model {
    fn new(ordered: bool) -> Self {
        Self { ordered, now_ms: 1_000_000, events: Vec::new() }
    }

    fn before(&self, end: u64) -> Self {
        Self { events: self.events.iter().filter(|event| event.0 < end).copied().collect(), ..self.clone() }
    }

    fn open(&self, store: &Store) -> Result<WorkQueue> {
        let options =
            WorkOptions::default().lease(millis(LEASE_MS)).max_attempts(MAX_ATTEMPTS).ordered(self.ordered);
        store.work_queue("g", "jobs", options.back_off(millis(BACK_OFF_MS), millis(BACK_OFF_MS)))
    }

    /// A job whose last lease has ended counts as dead, although the store finds that out only at a claim.
    fn jobs(&self) -> BTreeMap<u64, Known> {
        let mut jobs = BTreeMap::from_iter(self.events.iter().map(|&(_, number, job)| (number, job)));
        for job in jobs.values_mut().filter(|job| job.attempts == MAX_ATTEMPTS) {
            if matches!(job.status, Status::Held(until) if until <= self.now_ms) {
                job.status = Status::Dead;
            }
        }
        jobs
    }

    fn with_status(&self, status: Status) -> BTreeSet<u64> {
        self.jobs().into_iter().filter(|(_, job)| job.status == status).map(|(number, _)| number).collect()
    }

    fn claimable(&self) -> BTreeSet<u64> {
        let mut open = Vec::from_iter(self.jobs());
        open.sort_by_key(|(_, job)| job.at);
        let mut keys = BTreeSet::new();
        let is_ready = |(_, job): &(u64, Known)| {
            let (Status::Waits(until) | Status::Held(until)) = job.status else { return false };
            job.key.filter(|_| self.ordered).is_none_or(|key| keys.insert(key)) && until <= self.now_ms
        };
        open.into_iter().filter(is_ready).map(|(number, _)| number).collect()
    }

    fn note(&mut self, at: u64, number: u64, change: impl FnOnce(&mut Known)) {
        let mut job = self.events.iter().rfind(|event| event.1 == number).unwrap().2;
        change(&mut job);
        self.events.push((at, number, job));
    }

    fn claim(&mut self, queue: &WorkQueue, count: usize) -> Result<Option<(Vec<Job>, Ticket)>> {
        let claimable = self.claimable();
        let (jobs, ticket) = loop {
            match queue.look(count, usize::MAX)? {
                Look::Jobs(jobs, ticket) => break (jobs, ticket),
                Look::Again => {}
                Look::None(_) => {
                    assert_eq!(claimable, BTreeSet::new(), "these jobs are not handed out");
                    return Ok(None);
                }
            }
        };
        assert!(jobs.len() <= count);
        for job in &jobs {
            let number = number(job.record());
            assert!(claimable.contains(&number), "job {number} is handed out: {:?}", self.jobs()[&number]);
            let until = self.now_ms + LEASE_MS;
            self.note(ticket.offset().0, number, |known| {
                known.attempts += 1;
                known.status = Status::Held(until);
                assert_eq!((job.attempt(), job.lease_until_ms()), (known.attempts, until));
            });
        }
        Ok(Some((jobs, ticket)))
    }

    /// Does one random thing. `hands` has each job with the log offset of its claim.
    fn step(
        &mut self,
        store: &Store,
        queue: &WorkQueue,
        hands: &mut Hands,
        rng: &mut Rng,
    ) -> Result<Option<Ticket>> {
        match rng.u8(..20) {
            0..5 => {
                let (number, key) = (self.jobs().len() as u64, rng.choice(KEYS).unwrap());
                let mut body = number.to_be_bytes().to_vec();
                body.resize(rng.usize(8..900), 0);
                let message = Message::new("jobs", &body).queue(rng.u32(..3));
                let ticket = store.append(key.into_iter().fold(message, Message::key))?;
                let at = ticket.offset().0;
                self.events.push((at, number, Known { key, at, attempts: 0, status: Status::Waits(0) }));
                // Only then can a claim be sure to see it.
                ticket.wait().map(|_| None)
            }
            5..10 => {
                let Some((jobs, ticket)) = self.claim(queue, rng.usize(1..5))? else { return Ok(None) };
                for job in jobs {
                    hands
                        .0
                        .iter_mut()
                        .filter(|held| number(held.0.record()) == number(job.record()))
                        .for_each(|held| held.1 = false);
                    hands.0.push((job, true));
                }
                Ok(Some(ticket))
            }
            10..19 if !hands.0.is_empty() => {
                let (job, is_latest) = hands.0.swap_remove(rng.usize(..hands.0.len()));
                self.settle(store, job, is_latest, hands, rng)
            }
            19 => {
                let Some(letter) = queue.dead_letters()?.next().transpose()? else { return Ok(None) };
                let (number, puts_back) = (number(letter.record()), rng.bool());
                assert_eq!((self.jobs()[&number].status, letter.attempts()), (Status::Dead, MAX_ATTEMPTS));
                let ticket = if puts_back { queue.put_back(&letter) } else { queue.discard(&letter) }?;
                let (at, status) =
                    (ticket.offset().0, if puts_back { Status::Waits(0) } else { Status::Discarded });
                self.note(at, number, |known| *known = Known { at, attempts: 0, status, ..*known });
                hands
                    .0
                    .iter_mut()
                    .filter(|held| self::number(held.0.record()) == number)
                    .for_each(|held| held.1 = false);
                ticket.wait().map(|_| None)
            }
            _ => Ok(None),
        }
    }

    fn settle(
        &mut self,
        store: &Store,
        mut job: Job,
        is_latest: bool,
        hands: &mut Hands,
        rng: &mut Rng,
    ) -> Result<Option<Ticket>> {
        let (number, is_last) = (number(job.record()), job.attempt() == MAX_ATTEMPTS);
        let may_be_buried = self.jobs()[&number].status == Status::Dead;
        let before = store.stats().written.0;
        let failed = |delay: i64| if is_last { Status::Dead } else { Status::Waits(self.now_ms + delay) };
        let (outcome, status) = match rng.u8(..10) {
            0 => {
                let extended = job.extend(millis(2 * LEASE_MS));
                hands.0.push((job, is_latest));
                (extended.map(|()| None), Status::Held(self.now_ms + 2 * LEASE_MS))
            }
            1 => (job.release().map(Some), Status::Waits(0)),
            2 => (job.fail_after("later", millis(7)).map(Some), failed(7)),
            3..5 => (job.fail("no").map(Some), failed(BACK_OFF_MS)),
            _ => (job.ack_with(&[Message::new("out", &number.to_be_bytes())]).map(Some), Status::Done),
        };
        if store.stats().written.0 > before {
            // A call that is refused fails its job.
            let status = if outcome.is_ok() || matches!(status, Status::Held(_)) {
                status
            } else {
                failed(BACK_OFF_MS)
            };
            assert!(is_latest, "a stale lease on job {number} has counted");
            let at =
                outcome.as_ref().ok().and_then(Option::as_ref).map_or(before, |ticket| ticket.offset().0);
            self.note(at, number, |known| {
                known.attempts -= u32::from(status == Status::Waits(0));
                known.status = status;
            });
        }
        match outcome {
            Err(error) if error.kind() == ErrorKind::Conflict => {
                assert!(!is_latest || may_be_buried, "{error}");
                Ok(None)
            }
            other => other,
        }
    }

    /// The log before this offset holds nothing that is still needed.
    fn needed_from(&self) -> u64 {
        let is_open = |job: &&Known| !matches!(job.status, Status::Done | Status::Discarded);
        self.jobs().values().filter(is_open).map(|job| job.at).min().unwrap_or(u64::MAX)
    }

    fn check_counts(&self, store: &Store) {
        let jobs = self.jobs();
        let count = |is: &dyn Fn(Status) -> bool| jobs.values().filter(|job| is(job.status)).count() as u64;
        let claimed = count(&|status| matches!(status, Status::Held(until) if until > self.now_ms));
        let delayed = count(&|status| matches!(status, Status::Waits(until) if until > self.now_ms));
        let open = count(&|status| !matches!(status, Status::Done | Status::Discarded));
        let stats = store.work_queues().unwrap().pop().unwrap_or_default();
        assert_eq!(
            (stats.claimed, stats.delayed, stats.ready + stats.dead),
            (claimed, delayed, open - claimed - delayed)
        );
    }

    /// Does all the work that a closed store has left, first within the running leases and then after them.
    fn finish(mut self, dir: &Path) {
        let (options, clock) = Clock::attach(inspecting(), self.now_ms);
        let store = Store::open(dir, options).unwrap();
        let queue = self.open(&store).unwrap();
        self.check_counts(&store);
        for later in [0, 10 * LEASE_MS] {
            self.now_ms += later;
            clock.set(self.now_ms);
            while let Some((jobs, _)) = self.claim(&queue, 8).unwrap() {
                let numbers = Vec::from_iter(jobs.iter().map(|job| number(job.record()).to_be_bytes()));
                let output = Vec::from_iter(numbers.iter().map(|body| Message::new("out", body)));
                let at = queue.ack_all(jobs, &output).unwrap().offset().0;
                numbers
                    .into_iter()
                    .for_each(|it| self.note(at, u64::from_be_bytes(it), |job| job.status = Status::Done));
            }
        }
        store.flush().unwrap();
        let dead =
            Vec::from_iter(queue.dead_letters().unwrap().map(|letter| number(letter.unwrap().record())));
        assert_eq!(
            (dead.len(), BTreeSet::from_iter(dead)),
            (self.with_status(Status::Dead).len(), self.with_status(Status::Dead))
        );
        let start = store.stats().min_offset.0;
        let acknowledged =
            self.events.iter().filter(|event| event.2.status == Status::Done && event.0 >= start);
        let outputs =
            store.reader("out", 0, Start::Earliest).unwrap().next_batch(usize::MAX, usize::MAX).unwrap();
        assert_eq!(
            Vec::from_iter(outputs.iter().map(number)),
            Vec::from_iter(acknowledged.map(|event| event.1))
        );
        self.check_counts(&store);
        let is_behind = |saved: &crate::GroupPosition| saved.lag > 0 && saved.topic != "%DLQ%g";
        assert!(!store.positions().unwrap().iter().any(is_behind));
        store.close().unwrap();
        assert_sound(dir);
    }
}

/// The jobs that workers hold, each with whether its claim is the latest. They end as in a crash, without a word.
#[derive(Default)]
struct Hands(Vec<(Job, bool)>);

impl Drop for Hands {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|(job, _)| job.forget());
    }
}

#[test]
fn a_work_queue_behaves_as_the_model() {
    for_seeds("URINGLOG_MODEL_RUNS", 20, |rng| {
        let (dir, mut model) = (tempfile::tempdir().unwrap(), Model::new(rng.bool()));
        for _ in 0..6 {
            let (options, clock) =
                Clock::attach(Options { skips_syncs: true, ..model::options(rng) }, model.now_ms);
            let store = Store::open(dir.path(), options.clone()).unwrap();
            let (queue, mut hands) = (model.open(&store).unwrap(), Hands::default());
            for _ in 0..rng.usize(..300) {
                model.now_ms += rng.choice([0, 0, 0, 1, 5, 20]).unwrap();
                clock.set(model.now_ms);
                model.step(&store, &queue, &mut hands, rng).unwrap();
                if rng.u8(..40) == 0 {
                    store.trim_before(LogOffset(model.needed_from())).unwrap();
                    model.check_counts(&store);
                }
            }
            store.flush().unwrap();
            model.check_counts(&Store::open_read_only(dir.path(), options).unwrap());
            let copy = tempfile::tempdir().unwrap();
            store.backup(copy.path(), |_, _| {}).unwrap();
            model.clone().finish(copy.path());
            store.close().unwrap();
            if rng.bool() {
                // Only the log is left to tell the state.
                for name in snapshot(dir.path()).into_keys().filter(|name| {
                    name.to_string_lossy().starts_with("uringlog.") || name.starts_with("index")
                }) {
                    std::fs::remove_file(dir.path().join(name)).unwrap();
                }
            }
        }
        model.finish(dir.path());
    });
}

/// The part of a run's model that a store has kept, which must include all that was acknowledged.
fn survivors(store: &Store, runs: &[Model], promise: Promise) -> Model {
    let kept = runs[promise.run].before(store.recovery().unwrap().end.0);
    assert!(kept.events.len() >= promise.events, "an acknowledged change to a job is lost");
    kept
}

fn run_store(
    disk: &std::sync::Arc<Simulator>,
    runs: &mut Vec<Model>,
    rng: &mut Rng,
    steps: usize,
) -> Result<()> {
    let promise = disk.state().promise;
    let (options, clock) = Clock::attach(model::options(rng), runs[promise.run].now_ms);
    let is_durable = options.flush.is_durable();
    let store = Store::open(disk.store(), disk.attach(options))?;
    runs.push(survivors(&store, runs, promise));
    let (run, model) = (runs.len() - 1, runs.last_mut().unwrap());
    disk.state().promise = Promise { run, events: model.events.len(), ..promise };
    let (queue, mut hands) = (model.open(&store)?, Hands::default());
    for _ in 0..steps {
        model.now_ms += rng.choice([0, 0, 0, 1, 5, 20]).unwrap();
        clock.set(model.now_ms);
        match (model.step(&store, &queue, &mut hands, rng)?, rng.u8(..20)) {
            (Some(ticket), 0..8) if is_durable => _ = ticket.wait()?,
            (_, 8) => store.flush()?,
            (_, 9) => _ = store.trim_before(LogOffset(model.needed_from()))?,
            _ => continue,
        }
        disk.state().promise.events = model.events.len();
    }
    store.close()
}

#[test]
fn kills_and_power_cuts_lose_no_job_and_bring_none_back() {
    let cuts = std::sync::atomic::AtomicUsize::new(0);
    for_seeds("URINGLOG_CRASH_RUNS", 8, |rng| {
        let (mut runs, mut files, mut promise) =
            (vec![Model::new(rng.bool())], Snapshot::new(), Promise::default());
        for _ in 0..3 {
            let disk = Simulator::new(&files, rng.u64(..), promise);
            for kill_at in [rng.u64(1..400), u64::MAX] {
                disk.state().kill_at = kill_at;
                disk.state().image_one_in = 100;
                if let Err(error) = run_store(&disk, &mut runs, rng, 120) {
                    assert!(
                        kill_at < u64::MAX && matches!(error.kind(), ErrorKind::Failed | ErrorKind::Io),
                        "{error}"
                    );
                }
            }
            disk.cut_power();
            let mut images = std::mem::take(&mut disk.state().images);
            for image in &images {
                let dir = restore(&image.files);
                let path = dir.path().join("store");
                let store = Store::open(&path, inspecting()).unwrap();
                let kept = survivors(&store, &runs, image.promise);
                store.close().unwrap();
                kept.finish(&path);
            }
            cuts.fetch_add(images.len(), std::sync::atomic::Ordering::Relaxed);
            Image { files, promise, .. } = images.swap_remove(rng.usize(..images.len()));
        }
    });
    println!("{} simulated power cuts", cuts.into_inner());
}
