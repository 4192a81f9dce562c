//! The thread that thins segments. It reads and writes outside the maintenance lock, so checkpoints go on beside it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::compaction::Compactor;
use super::copy::write_copy;
use super::needs::{Needs, Scope};
use super::pace::Pace;
use super::survey::Survey;
use crate::clock::Clock;
use crate::format::thinning::Usage;
use crate::io::{Access, Io};
use crate::log;
use crate::mapped::{Allocator, FIRST_STEP, FreeSpace, THINNED_COPY, ballast_len, release_ballast};
use crate::state::State;
use crate::store::background::{Backlog, Hold, SharedMaintenance, awaits_owner, restate_rows};
use crate::store::write::Appender;
use crate::sync::{lock, wait_any};
use crate::{Error, ErrorKind, IoBackend, Options, Result};

/// Work that has failed is tried again after ten times as long as it took, and no sooner than this.
const MIN_PAUSE: Duration = Duration::from_secs(1);
const WARNING_PAUSE: Duration = Duration::from_secs(600);
/// Under retention by consumption, another group is often only seconds behind. A segment with much left to copy waits this long.
const PATIENCE: Duration = Duration::from_secs(10);
/// What the filesystem and a checkpoint may need beside a copy.
const METADATA_ROOM: u64 = 256 << 10;
/// The wall clock is read at least this often while something waits for it, since it can be set.
const MAX_SLEEP_MS: i64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    Routine,
    /// The user is waiting, so nothing is put off.
    Asked,
}

#[derive(Debug)]
pub struct Thinner {
    pub(super) state: Arc<State>,
    pub(super) appender: Arc<Appender>,
    pub(super) maintenance: SharedMaintenance,
    pub(super) allocator: Arc<Mutex<Option<Allocator>>>,
    pub(super) backlog: Arc<Backlog>,
    hold: Option<Arc<Hold>>,
    compactor: Compactor,
    clock: Clock,
    pub(super) free_space: FreeSpace,
    is_patient: bool,
    has_retention: bool,
    /// The segments that are due and have been put off: until when, and whether that is because of a failure.
    put_off: BTreeMap<u64, (Instant, bool)>,
    /// When each of these may next be tried: erasure, compaction, and on a full disk the segments that hold more than messages.
    retry_at: [Option<Instant>; 3],
    warned: Option<Instant>,
}

impl Thinner {
    pub fn new(
        appender: Arc<Appender>,
        maintenance: SharedMaintenance,
        allocator: Arc<Mutex<Option<Allocator>>>,
        backlog: Arc<Backlog>,
        hold: Option<Arc<Hold>>,
        options: &Options,
    ) -> Self {
        let state = Arc::clone(appender.state());
        Self {
            compactor: Compactor::new(Arc::clone(&state), maintenance.clone(), options.clock.clone()),
            clock: options.clock.clone(),
            free_space: FreeSpace::new(options),
            is_patient: options.retention_consumed,
            has_retention: options.has_retention(),
            put_off: BTreeMap::new(),
            retry_at: [None; 3],
            warned: None,
            state,
            appender,
            maintenance,
            allocator,
            backlog,
            hold,
        }
    }

    /// The thread. Callers take `shared` between its rounds.
    pub fn run(shared: &Mutex<Self>) -> Result<()> {
        let (state, backlog) = {
            let this = lock(shared);
            (Arc::clone(&this.state), Arc::clone(&this.backlog))
        };
        let offsets = &state.log().offsets;
        let mut deadline = None;
        let mut requests = 0;
        loop {
            wait_any([(&backlog.requests, requests + 1), (offsets.stopped(), 1)], deadline);
            if offsets.is_stopped() {
                return Ok(());
            }
            requests = backlog.requests.get();
            deadline = lock(shared).round()?;
        }
    }

    /// Compacts all that is acknowledged. Says whether any topic is compacted.
    pub fn compact_now(&mut self) -> Result<bool> {
        self.compactor.compact(self.dispatched_end()?, true)?;
        Ok(self.state.tables().topics.settings().any(|(_, settings)| settings.compact))
    }

    /// Returns when the next round is due, unless maintenance asks for one before.
    fn round(&mut self) -> Result<Option<Instant>> {
        self.attempt(0, |this| this.erase().map(drop))?;
        let mut ripe_ms = None;
        self.attempt(1, |this| {
            let last = this.state.log().segments.floor(this.dispatched_end()?.saturating_sub(1));
            this.compactor.compact(last, false).map(|due_ms| ripe_ms = due_ms)
        })?;
        let thinned = self.thin_due(Effort::Routine);
        self.survive(thinned)?;
        let now = Instant::now();
        let sleep_ms =
            ripe_ms.map(|ripe_ms: i64| ripe_ms.saturating_sub(self.clock.now_ms()).clamp(100, MAX_SLEEP_MS));
        let ripe_at = sleep_ms.map(|ms| now + Duration::from_millis(ms as u64));
        let retries =
            self.put_off.values().map(|(until, _)| *until).chain(self.retry_at.into_iter().take(2).flatten());
        Ok(retries.map(|at| at.max(now + MIN_PAUSE / 10)).chain(ripe_at).min())
    }

    /// Does one of the jobs of `retry_at`, unless it has failed just now.
    fn attempt(&mut self, job: usize, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let begun = Instant::now();
        if self.retry_at[job].is_none_or(|at| at <= begun) {
            let outcome = work(self);
            self.retry_at[job] = outcome.is_err().then(|| after_pause(begun));
            self.survive(outcome)?;
        }
        Ok(())
    }

    /// Fails only if the store has stopped.
    fn survive<T>(&mut self, outcome: Result<T>) -> Result<()> {
        match outcome {
            Err(error) if matches!(error.kind(), ErrorKind::Failed | ErrorKind::Closed) => return Err(error),
            // These pass by themselves. `NotFound` means that retention has come first.
            Err(error)
                if awaits_owner(&error)
                    || matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::NotFound) => {}
            Err(error) if self.warned.is_none_or(|at| at.elapsed() >= WARNING_PAUSE) => {
                self.warned = Some(Instant::now());
                tracing::warn!("thinning is held up: {error}");
            }
            _ => {}
        }
        Ok(())
    }

    /// Thins the segments that are worth it, and counts them. It goes on after one that fails, since the next may fit where that
    /// does not.
    pub fn thin_due(&mut self, effort: Effort) -> Result<u64> {
        let state = Arc::clone(&self.state);
        let size = state.log().segments.size();
        let begun = Instant::now();
        let end = self.dispatched_end()?;
        let has_held = state.thinning().segments.values().any(|usage| usage.held > 0);
        let revisits = effort == Effort::Asked
            || (has_held
                && self.retry_at[2].is_none_or(|at| at <= begun)
                && is_short(&state, self.free_space));
        let mut due = self.backlog.due(&state, end, revisits);
        self.put_off.retain(|start, _| due.binary_search_by_key(start, |(start, _)| *start).is_ok());
        if effort == Effort::Routine {
            due.retain(|&(start, usage)| !self.puts_off(start, usage, end));
        }
        let released = self.claim(due.last().map_or(0, |(start, _)| start + size));
        due.retain(|(start, _)| start + size <= released);

        let mut thinned = 0;
        let mut failure = None;
        if let Some(until) = due.last().map(|(start, _)| start + size) {
            let scope = self.scope();
            if scope == Scope::Everything {
                self.restate(until)?;
            }
            let mut needs = self.needs(&state, scope)?;
            let backlog = Arc::clone(&self.backlog);
            let free_space = self.free_space;
            let is_pressed = || is_pressed(&state, &backlog, free_space);
            let pace = Pace::new(&state, &backlog, due.len(), &is_pressed);
            for &(start, _) in &due {
                let begun = Instant::now();
                match self.thin(start, &mut needs, until, &pace) {
                    Err(error) if matches!(error.kind(), ErrorKind::Failed | ErrorKind::Closed) => {
                        return Err(error);
                    }
                    Err(error) => {
                        self.put_off.insert(start, (after_pause(begun), true));
                        match error.kind() {
                            ErrorKind::NotFound | ErrorKind::Damaged => self.survive::<()>(Err(error))?,
                            _ => failure = failure.or(Some(error)),
                        }
                    }
                    Ok(is_thinned) => {
                        self.put_off.remove(&start);
                        thinned += u64::from(is_thinned);
                    }
                }
                self.backlog
                    .is_stuck
                    .store(self.put_off.values().any(|(_, has_failed)| *has_failed), Ordering::Relaxed);
                pace.note_progress();
                if is_pressed() {
                    state.checkpoint_requests().bump();
                }
            }
            state.checkpoint_requests().bump();
            self.retry_at[2] =
                self.retry_at[2].filter(|_| !revisits).or(revisits.then(|| after_pause(begun)));
        }
        self.backlog
            .is_stuck
            .store(self.put_off.values().any(|(_, has_failed)| *has_failed), Ordering::Relaxed);
        match failure {
            Some(error) if error.kind() == ErrorKind::NoSpace && thinned > 0 && effort == Effort::Asked => {
                Ok(thinned + self.thin_due(effort)?)
            }
            failure => failure.map_or(Ok(thinned), Err),
        }
    }

    /// A store that was never told to let anything expire loses only its deleted topics, so a standby can follow from anywhere.
    fn scope(&self) -> Scope {
        let is_trimmed = self.has_retention || self.state.thinning().forced_before > 0;
        let has_own = self.state.tables().topics.settings().any(|(_, settings)| settings.has_own_retention());
        if is_trimmed || has_own { Scope::Everything } else { Scope::Messages }
    }

    fn puts_off(&mut self, start: u64, usage: Usage, end: u64) -> bool {
        let now = Instant::now();
        let is_pressed = || is_pressed(&self.state, &self.backlog, self.free_space);
        match self.put_off.get(&start) {
            Some(&(until, has_failed)) => until > now && (has_failed || !is_pressed()),
            None => {
                let used_len = log::used_len(&self.state.log().segments, start, end);
                let waits = self.is_patient
                    && usage.surveyed_at == 0
                    && 4 * usage.dead < 3 * used_len
                    && !is_pressed();
                self.put_off.extend(waits.then_some((start, (now + PATIENCE, false))));
                waits
            }
        }
    }

    /// Asks the log's owner to let go of the log before an offset. Returns how far it has.
    pub(super) fn claim(&self, before: u64) -> u64 {
        self.hold.as_ref().map_or(u64::MAX, |hold| {
            hold.wanted.advance(before);
            hold.released.get()
        })
    }

    /// Moves the rows out of the way, unless they are many or the log takes no append. They then stay where they are.
    fn restate(&self, before: u64) -> Result<()> {
        let max_len = self.state.log().segments.size() as usize / 8;
        let tables = self.state.tables();
        let is_due = tables.restated_before() < before
            && tables.rewrite_before(before, max_len, |_| true).len() < max_len / 2;
        drop(tables);
        match is_due.then(|| restate_rows(&self.appender, before)) {
            Some(Err(error)) if matches!(error.kind(), ErrorKind::Failed | ErrorKind::Closed) => Err(error),
            _ => Ok(()),
        }
    }

    pub(super) fn needs<'a>(&self, state: &'a State, scope: Scope) -> Result<Needs<'a>> {
        let undecided = state.undecided_before(self.dispatched_end()?);
        let thinning = state.thinning().clone();
        Ok(Needs::new(state, scope, thinning, undecided))
    }

    /// Surveys a segment, and thins it if that gives back a quarter of its space. Says whether it did.
    fn thin(&self, start: u64, needs: &mut Needs<'_>, state_before: u64, pace: &Pace<'_>) -> Result<bool> {
        let segments = &self.state.log().segments;
        let end = self.dispatched_end()?;
        let Some(file) = segments.get(start) else { return Ok(false) };
        let survey = Survey::of(file, needs, end, || pace.rest())?;
        let Survey { live, held, removes_messages, removes_state, .. } = survey;
        let keeps_nothing = survey.keeps_nothing();
        let saves_enough = keeps_nothing || 4 * survey.copy_len() <= 3 * log::used_len(segments, start, end);
        let is_thinned = (removes_messages || removes_state)
            && saves_enough
            && self.rewrite(survey, needs, if removes_state { state_before } else { 0 }, pace)?;
        let mut thinning = self.state.thinning();
        // More may have expired meanwhile.
        let dead = thinning.usage(start).dead.saturating_sub(needs.thinning.usage(start).dead);
        if keeps_nothing {
            thinning.segments.remove(&start);
        } else {
            thinning.segments.insert(start, Usage { surveyed_at: end, live, held, dead });
        }
        Ok(is_thinned)
    }

    /// Puts the copy that a survey describes in its segment's place. Says whether that was still there.
    pub(super) fn rewrite(
        &self,
        survey: Survey,
        needs: &mut Needs<'_>,
        state_before: u64,
        pace: &Pace<'_>,
    ) -> Result<bool> {
        let disk = self.state.disk();
        let log = self.state.log();
        let dir = log.segments.dir();
        // The copy may take the space that appends leave free, since it gives back more.
        let space = disk.space(dir)?;
        if space.total > 0 && space.free + ballast_len(disk)? < survey.copy_len() {
            let (path, needed) = (survey.file.path().display(), survey.copy_len());
            return Err(Error::new(
                ErrorKind::NoSpace,
                format!("a thinned copy of {path} needs {needed} free bytes"),
            ));
        }
        if space.total > 0 && space.free < survey.copy_len() + METADATA_ROOM {
            self.maintenance.with(|_| release_ballast(disk))?;
        }
        let restarts = log.offsets.restarts().get();
        needs.erased_entries.sort_by_key(|(queue, at)| (Arc::as_ptr(queue), *at));
        for of_queue in needs.erased_entries.chunk_by(|a, b| Arc::ptr_eq(&a.0, &b.0)) {
            let queue_offsets = Vec::from_iter(of_queue.iter().map(|(_, at)| *at));
            self.maintenance
                .with(|maintenance| maintenance.mark_gone(&of_queue[0].0, &queue_offsets, restarts))?;
        }
        let path = dir.join(THINNED_COPY);
        disk.remove(&path)?;
        let copy = disk.open(&path, Access::Create)?;
        let mut io = Io::new(disk.clone(), IoBackend::Syscall)?;
        let replaced = match write_copy(&mut io, &log.segments, &survey, &copy, |_| pace.rest()) {
            Ok(()) => {
                self.maintenance.with(|maintenance| maintenance.replace(survey.file, &copy, state_before))
            }
            // Nothing depends on the copy yet, so a sync that has failed spoils only this attempt.
            Err(error) if error.raw_os_error() == Some(libc::ENOSPC) => {
                Err(Error::new(ErrorKind::NoSpace, error.to_string()))
            }
            Err(error) if error.kind() == ErrorKind::Failed => {
                Err(Error::new(ErrorKind::Io, error.to_string()))
            }
            Err(error) => Err(error),
        };
        if !matches!(replaced, Ok(true)) {
            // If this fails too, closing or the next recovery removes it.
            let _ = disk.remove(&path);
        }
        replaced
    }

    /// The acknowledged offset, up to which all is then dispatched.
    pub(super) fn dispatched_end(&self) -> Result<u64> {
        let end = self.state.log().offsets.acknowledged().get();
        self.state.catch_up(end).map(|()| end)
    }
}

/// Whether appends wait for thinning, or soon may.
fn is_pressed(state: &State, backlog: &Backlog, free_space: FreeSpace) -> bool {
    backlog.is_awaited.load(Ordering::Relaxed) || is_short(state, free_space)
}

/// Whether the log may soon have no room to grow.
pub(super) fn is_short(state: &State, free_space: FreeSpace) -> bool {
    let segments = &state.log().segments;
    free_space.check(state.disk(), segments.dir(), 2 * segments.size().min(FIRST_STEP)).is_err()
}

fn after_pause(begun: Instant) -> Instant {
    Instant::now() + MIN_PAUSE.max(begun.elapsed() * 10)
}
