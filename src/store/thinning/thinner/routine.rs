//! Choosing the segments that are worth thinning now, and going through them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::{Thinner, after_pause, is_short};
use crate::format::thinning::Usage;
use crate::mapped::FreeSpace;
use crate::state::State;
use crate::store::background::{Backlog, restate_rows};
use crate::store::thinning::needs::{Needs, Scope};
use crate::store::thinning::pace::Pace;
use crate::store::thinning::survey::Survey;
use crate::{Error, ErrorKind, Options, Result, log};

/// Under retention by consumption, another group is often only seconds behind. A segment with much left to copy waits this long.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    Routine,
    /// The user is waiting, so nothing is put off.
    Asked,
}

/// What the thinner remembers of the segments from one round to the next.
#[derive(Debug)]
pub(super) struct Routine {
    is_patient: bool,
    has_retention: bool,
    /// By the start of a segment that is due.
    put_off: BTreeMap<u64, PutOff>,
    /// On a full disk, when the segments that hold more than messages may be surveyed again.
    revisit_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
struct PutOff {
    until: Instant,
    has_failed: bool,
}

impl Routine {
    pub fn new(options: &Options) -> Self {
        Self {
            is_patient: options.retention_consumed,
            has_retention: options.has_retention(),
            put_off: BTreeMap::new(),
            revisit_at: None,
        }
    }

    /// When the first segment that has been put off gets its turn.
    pub fn next_retry(&self) -> Option<Instant> {
        self.put_off.values().map(|put_off| put_off.until).min()
    }
}

impl Thinner {
    /// Thins the segments that are worth it, and counts them.
    pub fn thin_due(&mut self, effort: Effort) -> Result<u64> {
        let begun = Instant::now();
        let revisits = effort == Effort::Asked || self.must_revisit();
        let due = self.claim_due(effort, revisits)?;
        if due.is_empty() {
            self.tell_whether_stuck();
            return Ok(0);
        }
        let (thinned, failure) = self.thin_each(&due)?;
        if revisits {
            self.routine.revisit_at = Some(after_pause(begun));
        }
        match failure {
            None => Ok(thinned),
            // Those that have been thinned may have made the room.
            Some(error) if error.kind() == ErrorKind::NoSpace && thinned > 0 && effort == Effort::Asked => {
                Ok(thinned + self.thin_due(effort)?)
            }
            Some(error) => Err(error),
        }
    }

    /// Whether the space is needed so much that it is worth looking for state records which are no longer needed.
    fn must_revisit(&self) -> bool {
        let has_held = self.state.thinning().segments.values().any(|usage| usage.held > 0);
        has_held
            && self.routine.revisit_at.is_none_or(|at| at <= Instant::now())
            && is_short(&self.state, self.free_space)
    }

    /// The starts of the segments that are due, and that the log's owner has let go of.
    fn claim_due(&mut self, effort: Effort, revisits: bool) -> Result<Vec<u64>> {
        let size = self.state.log().segments.size();
        let end = self.dispatched_end()?;
        let mut due = self.backlog.due(&self.state, end, revisits);
        self.routine.put_off.retain(|start, _| due.binary_search_by_key(start, |(start, _)| *start).is_ok());
        if effort == Effort::Routine {
            due.retain(|&(start, usage)| !self.puts_off(start, usage, end));
        }
        let released = self.claim(due.last().map_or(0, |(start, _)| start + size));
        Ok(due.into_iter().map(|(start, _)| start).filter(|start| start + size <= released).collect())
    }

    /// Returns how many it has thinned, and the first failure. It goes on after that, since the next segment may fit where one
    /// does not.
    fn thin_each(&mut self, starts: &[u64]) -> Result<(u64, Option<Error>)> {
        let state = Arc::clone(&self.state);
        let backlog = Arc::clone(&self.backlog);
        let free_space = self.free_space;
        let until = starts.last().map_or(0, |start| start + state.log().segments.size());
        let scope = self.scope();
        if scope == Scope::Everything {
            self.restate(until)?;
        }
        let mut needs = self.needs(&state, scope)?;
        let is_pressed = || is_pressed(&state, &backlog, free_space);
        let pace = Pace::new(&state, &backlog, starts.len(), &is_pressed);
        let mut thinned = 0;
        let mut failure = None;
        for &start in starts {
            let begun = Instant::now();
            match self.thin(start, &mut needs, until, &pace) {
                Ok(is_thinned) => {
                    self.routine.put_off.remove(&start);
                    thinned += u64::from(is_thinned);
                }
                Err(error) if error.is_final() => return Err(error),
                Err(error) => {
                    self.routine
                        .put_off
                        .insert(start, PutOff { until: after_pause(begun), has_failed: true });
                    match error.kind() {
                        ErrorKind::NotFound | ErrorKind::Damaged => self.survive(error)?,
                        _ => failure = failure.or(Some(error)),
                    }
                }
            }
            self.tell_whether_stuck();
            pace.note_progress();
            if is_pressed() {
                state.checkpoint_requests().bump();
            }
        }
        state.checkpoint_requests().bump();
        Ok((thinned, failure))
    }

    fn tell_whether_stuck(&self) {
        let is_stuck = self.routine.put_off.values().any(|put_off| put_off.has_failed);
        self.backlog.is_stuck.store(is_stuck, Ordering::Relaxed);
    }

    /// A store that was never told to let anything expire loses only its deleted topics, so a standby can follow from anywhere.
    fn scope(&self) -> Scope {
        let is_trimmed = self.routine.has_retention || self.state.thinning().forced_before > 0;
        let has_own = self.state.tables().topics.settings().any(|(_, settings)| settings.has_own_retention());
        if is_trimmed || has_own { Scope::Everything } else { Scope::Messages }
    }

    fn puts_off(&mut self, start: u64, usage: Usage, end: u64) -> bool {
        let now = Instant::now();
        let is_pressed = || is_pressed(&self.state, &self.backlog, self.free_space);
        match self.routine.put_off.get(&start) {
            Some(&PutOff { until, has_failed }) => until > now && (has_failed || !is_pressed()),
            None => {
                let used_len = log::used_len(&self.state.log().segments, start, end);
                let waits = self.routine.is_patient
                    && usage.surveyed_at == 0
                    && 4 * usage.dead < 3 * used_len
                    && !is_pressed();
                if waits {
                    self.routine.put_off.insert(start, PutOff { until: now + PATIENCE, has_failed: false });
                }
                waits
            }
        }
    }

    /// Moves the rows out of the way, unless they are many or the log takes no append. They then stay where they are.
    fn restate(&self, before: u64) -> Result<()> {
        let max_len = self.state.log().segments.size() as usize / 8;
        let tables = self.state.tables();
        let is_due = tables.restated_before() < before
            && tables.rewrite_before(before, max_len, |_| true).len() < max_len / 2;
        drop(tables);
        if is_due
            && let Err(error) = restate_rows(&self.appender, before)
            && error.is_final()
        {
            return Err(error);
        }
        Ok(())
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
            && self.rewrite(survey, needs, if removes_state { state_before } else { 0 }, || pace.rest())?;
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
}

/// Whether appends wait for thinning, or soon may.
fn is_pressed(state: &State, backlog: &Backlog, free_space: FreeSpace) -> bool {
    backlog.is_awaited.load(Ordering::Relaxed) || is_short(state, free_space)
}
