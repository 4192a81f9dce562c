//! The part of maintenance that removes things: it deletes the oldest segments, lets topics expire in the others, and puts
//! thinned copies in their place.
//!
//! Invariant: before a record goes, the catalog covers it and says that it has expired, and whatever has made it needless is
//! durable. Each deletion is durable before the next, so no crash leaves a gap.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::carry::carry_forward;
use super::retention::Trimmed;
use super::service::Maintenance;
use super::verdict::Verdict;
use crate::io::{File, Io};
use crate::mapped::{MappedFile, Recycler};
use crate::state::Purpose;
use crate::state::queue::Queue;
use crate::{Error, ErrorKind, LogOffset, Result, log};

impl Maintenance {
    /// Removes what the retention options and the topics' settings let go.
    pub fn trim(&mut self) -> Result<Trimmed> {
        if !self.can_spare_space() {
            self.discard_freed()?;
        }
        if let Some(aging) = &mut self.aging {
            let rolled = aging.roll_if_old(&self.appender);
            survive(rolled, "an old segment is not rolled")?;
        }
        let end = self.acknowledged();
        self.state.catch_up(end)?;
        if self.retention.follows_topics {
            self.expire_deleted()?;
        }
        // A bound on the size takes only what it must, once all that has expired is accounted for.
        let verdict = self.retention.judge(0, end)?;
        let expired = match self.carry_out(verdict, end) {
            Err(error) if error.kind() != ErrorKind::NoSpace => return Err(error),
            expired => expired,
        };
        let kept_from =
            self.backlog.kept_from.load(Ordering::Relaxed).min(end).max(self.state.log().segments.start());
        let forced = self.retention.bounds.forced_before(&self.state, &self.backlog, kept_from, end)?;
        if forced == 0 {
            return expired;
        }
        let verdict = self.retention.judge(forced, end)?;
        let forced = self.carry_out(verdict, end)?;
        Ok(expired.into_iter().fold(forced, |forced, expired| expired.then(forced)))
    }

    /// Removes all messages in the segments before `wanted`.
    pub fn trim_before(&mut self, wanted: u64) -> Result<Trimmed> {
        let end = self.acknowledged();
        self.state.catch_up(end)?;
        let forced = self.state.log().segments.floor(wanted.min(end.saturating_sub(1)));
        self.carry_out(Verdict::uniform(0, forced), end)
    }

    /// Lets the messages of deleted topics expire, so that thinning comes to them.
    pub fn expire_deleted(&mut self) -> Result<()> {
        let start = self.state.log().segments.start();
        let end = self.acknowledged().min(self.state.dispatched().get());
        let topics = self.state.topics().matching(|it| it.deleted_before() > it.expired_before().max(start));
        for (name, topic) in topics.iter().filter(|(_, topic)| topic.deleted_before() < end) {
            self.expire_topic(name, topic.deleted_before(), 0)?;
        }
        Ok(())
    }

    /// Whether the log is over its bound, and thinning is about to change that.
    pub(super) fn awaits_thinning(&self, end: u64) -> bool {
        let released = self.hold.as_ref().map_or(u64::MAX, |hold| hold.released.get());
        let first_due = || self.backlog.due(&self.state, end, false).first().map(|(start, _)| *start);
        let awaits = self.retention.follows_topics
            && !self.backlog.is_stuck.load(Ordering::Relaxed)
            && first_due().is_some_and(|start| {
                start + self.state.log().segments.size() <= released
                    && self.retention.bounds.is_exceeded(
                        &self.state,
                        self.backlog.kept_from.load(Ordering::Relaxed),
                        end,
                    )
            });
        self.backlog.is_awaited.store(awaits, Ordering::Relaxed);
        awaits
    }

    fn carry_out(&mut self, verdict: Verdict, end: u64) -> Result<Trimmed> {
        let mut plan = self.retention.plan(verdict.deletable, end)?;
        let mut kept_from = plan.min_offset.0;
        if let Some(hold) = &self.hold {
            // The owner lets go in its own time. What was asked for now is deleted in a later round.
            hold.expired.advance(kept_from);
            hold.wanted.advance(kept_from);
            let allowed = hold.expired.get().min(hold.released.get());
            plan = Trimmed { held_by: plan.held_by, ..self.retention.plan(allowed, end)? };
        }
        if plan.segments > 0 || self.rewrite_due {
            let rewritten = carry_forward(&self.appender, plan.min_offset.0);
            self.rewrite_due = !survive(rewritten, "state records are not written again")?;
        }
        self.state.catch_up(self.state.log().visible().get())?;
        if let Some(timer) = self.state.next_timer(0).filter(|timer| timer.at < plan.min_offset.0) {
            // The snapshot keeps the other rows until there is room. It does not have a timer's message.
            plan = Trimmed { held_by: plan.held_by, ..self.retention.plan(timer.at, end)? };
            kept_from = plan.min_offset.0;
        }
        self.backlog.kept_from.store(kept_from, Ordering::Relaxed);
        plan.taken = self.expire_topics(verdict, kept_from)?;
        if plan.segments > 0 {
            self.check_files_are_ours()?;
            self.prepare_removal(plan.min_offset.0)?;
            self.expiry_due = true;
            self.delete_before(plan.min_offset.0)?;
        }
        if self.expiry_due {
            self.remove_expired_files()?;
            // Deleted queues are not all listed until a checkpoint has stored the entries beyond the first segment.
            self.expiry_due = self.checkpointer.offset() <= self.state.log().segments.size();
        }
        Ok(plan)
    }

    /// Lets topics expire in the segments that stay. Returns what a bound has taken from those that would keep it.
    fn expire_topics(&mut self, mut verdict: Verdict, kept_from: u64) -> Result<Vec<(String, u64)>> {
        if verdict.highest <= kept_from && verdict.taken.is_empty() {
            return Ok(Vec::new());
        }
        let state = Arc::clone(&self.state);
        // Taking a broker's work over needs the messages after it too.
        let work = self.retention.oldest_brokers_work()?;
        let ceiling = work.map_or(u64::MAX, |offset| state.log().segments.floor(offset));
        let held_by = work.filter(|_| ceiling < verdict.highest).map(LogOffset);
        if let Some(offset) = held_by.filter(|_| held_by != self.held_by) {
            tracing::warn!(
                "retention waits for a broker's message at log offset {offset}, which has not been taken over"
            );
        }
        self.held_by = held_by;
        if ceiling < verdict.forced {
            verdict.taken.clear();
        }
        for (name, topic) in state.topics().matching(|_| true) {
            let before = verdict.of_topic(&name).min(ceiling);
            let is_taken = verdict.taken.iter().any(|(taken, _)| *taken == name);
            if before > topic.expired_before() && (before > kept_from || is_taken) {
                // Under `interval` and `none`, the positions and settings behind this may not be durable yet.
                let tables_end = state.tables().end();
                state.log().offsets.flush_to(tables_end)?;
                self.expire_topic(&name, before, kept_from)?;
            }
        }
        let beyond_deleted =
            |before: u64| Some(before.min(ceiling)).filter(|&before| before > kept_from).unwrap_or(0);
        let thinning = &mut *state.thinning();
        thinning.aged_before = thinning.aged_before.max(beyond_deleted(verdict.aged));
        thinning.forced_before = thinning.forced_before.max(beyond_deleted(verdict.forced));
        for (topic, count) in &verdict.taken {
            tracing::warn!(
                "to keep the log within its size, {count} messages of topic {topic} are removed before their time"
            );
        }
        Ok(verdict.taken)
    }

    /// Makes sure that recovery does not need the log before an offset.
    fn prepare_removal(&mut self, before: u64) -> Result<()> {
        // What has been written again, or delivered, must be durable before its first record goes.
        let tables_end = self.state.tables().end();
        self.state.log().offsets.flush_to(tables_end)?;
        if before > self.checkpointer.needed_from() || self.checkpointer.lacks_expiry() {
            self.checkpoint_before_deleting(before, self.acknowledged().min(self.state.dispatched().get()))?;
        }
        Ok(())
    }

    /// Makes sure that recovery needs no record that thinning takes out before an offset.
    pub fn prepare_thinning(&mut self, before: u64) -> Result<()> {
        // Whatever has superseded or decided those records must be durable first.
        self.state.log().offsets.flush_to(self.state.dispatched().get())?;
        self.prepare_removal(before)
    }

    /// Removes the queue and index files that list nothing any more.
    pub fn remove_expired_files(&mut self) -> Result<()> {
        // A deleted queue is listed only once a checkpoint has stored its last entries.
        self.checkpoint_expiry()?;
        let deleted = self.state.deleted_queues();
        let has_files = |queue: &Arc<Queue>| !queue.contents().stored.files.is_empty();
        if deleted.iter().any(has_files) {
            self.checkpointer.expect_other_files();
            self.checkpoint_expiry()?;
        }
        // Any that has been used again has kept its files.
        for queue in deleted.iter().filter(|queue| !has_files(queue)) {
            queue.dir.remove()?;
            queue.contents().is_removed = true;
        }
        self.state.remove_expired_files(&mut self.io)
    }

    /// Makes a checkpoint if the last one lacks something that has expired since.
    fn checkpoint_expiry(&mut self) -> Result<()> {
        if self.checkpointer.lacks_expiry() {
            self.checkpoint_before_deleting(0, self.acknowledged().min(self.state.dispatched().get()))?;
        }
        Ok(())
    }

    /// Deletes the oldest segments, or hands them to the recycler.
    fn delete_before(&mut self, before: u64) -> Result<()> {
        let state = Arc::clone(&self.state);
        let segments = &state.log().segments;
        state.log().ensure(before < self.acknowledged(), "the last record stays")?;
        while segments.start() < before {
            let start = segments.start();
            let freed = self.set_aside(start, Recycler::set_aside)?;
            if freed.is_none() {
                self.io.disk().remove(&segments.path(start))?;
            }
            self.io.sync_dir(segments.dir())?;
            self.let_go(start, freed, || segments.forget_first())?;
        }
        Ok(())
    }

    /// Puts a durable copy in the place of a segment, unless that has gone meanwhile. It lacks state records if
    /// `state_before` lies beyond its start. Says whether it did.
    pub fn replace(&mut self, old: Arc<MappedFile>, copy: &File, state_before: u64) -> Result<bool> {
        let state = Arc::clone(&self.state);
        let segments = &state.log().segments;
        let start = old.start();
        if segments.get(start).is_none_or(|current| !Arc::ptr_eq(&current, &old)) {
            return Ok(false);
        }
        old.check_in_place(self.io.disk())?;
        self.manifest.check_unchanged()?;
        drop(old);
        let mut thinning = state.thinning();
        thinning.state_before = thinning.state_before.max(state_before);
        drop(thinning);
        self.prepare_thinning(start + segments.size())?;
        let new = segments.map_copy(copy, start)?;
        let freed = self.set_aside(start, Recycler::link_aside)?;
        if let Err(error) = self.io.disk().supplant(copy.path(), &segments.path(start)) {
            // If this fails too, closing or the next recovery removes the name.
            let _ = freed.map(|(path, _)| self.io.disk().remove(&path));
            return Err(error);
        }
        self.io.sync_dir(segments.dir())?;
        self.expiry_due = true;
        self.let_go(start, freed, || segments.replace(new)).map(|()| true)
    }

    /// Durably marks entries of a queue as gone, unless the log has been replaced since it was restarted so often.
    pub fn mark_gone(&mut self, queue: &Queue, queue_offsets: &[u64], restarts: u64) -> Result<()> {
        self.check_not_restarted(restarts)?;
        let stored_end = queue.contents().stored.end;
        if queue_offsets.last().is_some_and(|&last| last >= stored_end) {
            self.checkpoint(Purpose::Routine)?;
        }
        queue.dir.mark_gone(&mut self.io, queue_offsets)
    }

    pub fn check_not_restarted(&self, restarts: u64) -> Result<()> {
        if self.state.log().offsets.restarts().get() == restarts {
            return Ok(());
        }
        Err(Error::new(ErrorKind::WouldBlock, "the log has been truncated or replaced"))
    }

    /// As [`State::expire_topic`](crate::state::State::expire_topic), and the topic's queue files follow.
    pub fn expire_topic(&mut self, name: &str, before: u64, counted_from: u64) -> Result<()> {
        self.expiry_due = true;
        self.state.expire_topic(name, before, counted_from)
    }

    /// Deletes the segments that wait to be reused.
    pub fn discard_freed(&self) -> Result<()> {
        self.recycler.as_ref().map_or(Ok(()), |recycler| recycler.discard(self.io.disk()))
    }

    /// Has `name` give a segment its name for recycling, if that is of use. Returns the name, and the position of its blank.
    fn set_aside(
        &mut self,
        start: u64,
        name: fn(&Recycler, &mut Io, &Path) -> Result<PathBuf>,
    ) -> Result<Option<(PathBuf, u64)>> {
        let state = Arc::clone(&self.state);
        let segments = &state.log().segments;
        let path = segments.path(start);
        // One that was closed early, or thinned, has given its blocks back.
        let was_full = || {
            log::early_blank(segments, start, state.log().visible().get()).is_none()
                && state.disk().allocated(&path).is_ok_and(|len| len >= segments.size())
        };
        let recycler =
            self.recycler.clone().filter(|it| it.has_room() && self.can_spare_space() && was_full());
        let set_aside = recycler.map(|recycler| -> Result<(PathBuf, u64)> {
            let blank = log::blank_offset(segments, start, start >= recycler.own_from())?;
            Ok((name(&recycler, &mut self.io, &path)?, blank - start))
        });
        match set_aside.transpose() {
            Err(error) if error.kind() != ErrorKind::Failed => {
                tracing::debug!("a segment is not recycled: {error}");
                Ok(None)
            }
            set_aside => set_aside,
        }
    }

    /// Has `unmap` drop our mapping of a segment that has left the log, and then offers its file for reuse.
    fn let_go(&mut self, start: u64, freed: Option<(PathBuf, u64)>, unmap: impl FnOnce()) -> Result<()> {
        let folios = self.state.log().segments.get(start).and_then(|file| file.folios.as_ref()?.handed_on());
        unmap();
        match self.recycler.as_ref().zip(freed) {
            Some((recycler, (path, blank))) => recycler.offer(&mut self.io, path, blank, folios),
            None => Ok(()),
        }
    }
}

/// Says whether an append of state records has succeeded. It fails only if the store has stopped.
fn survive(appended: Result<()>, consequence: &str) -> Result<bool> {
    match appended {
        Err(error) if !error.is_final() => {
            tracing::debug!("{consequence}: {error}");
            Ok(false)
        }
        other => other.map(|()| true),
    }
}
