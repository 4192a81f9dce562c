//! Going on with the state of a log that has taken this one's place, while the readers stay where they are.

use std::sync::atomic::Ordering;

use super::{Lists, State};
use crate::Result;
use crate::format::catalog::Catalog;
use crate::log::Cursor;

impl State {
    /// Gives another store's catalog the sizes of this one's files.
    pub fn with_own_sizes(&self, catalog: Catalog) -> Catalog {
        Catalog { queue_file_size: self.queue_file_size, shape: self.index.shape, ..catalog }
    }

    /// Takes over all that `new` has, which has been built from the files that are now in the directory. Its log must
    /// begin with what this one has acknowledged, as far as that has not expired. To a reader it is as if the log had
    /// grown, and retention had deleted its start.
    pub fn adopt(&self, new: &Self) -> Result<()> {
        let end = new.dispatched.get();
        let mut lists = self.lists();
        self.log.ensure(end >= lists.cursor.offset, "what is acknowledged is never taken back")?;
        self.log.segments.unsettle_from(lists.cursor.offset);
        self.log.segments.reload(&self.disk, new.log.segments.start()..end)?;

        let theirs = std::mem::take(&mut *new.lists());
        let mut queues = std::mem::take(&mut lists.queues);
        for queue in theirs.queues.values() {
            let own = self.get_or_add_queue(&mut queues, &queue.topic, queue.id);
            std::mem::swap(&mut *own.contents(), &mut *queue.contents());
        }
        *lists = Lists { cursor: Cursor::new(end), queues, ..theirs };
        self.tables().adopt(&mut new.tables());
        self.set_thinning(new.thinning().clone());
        self.found_damage.store(false, Ordering::Relaxed);
        self.dispatched.advance(end);
        self.update_lag_limit(&lists);
        Ok(())
    }

    /// Wakes the readers of every queue.
    pub fn notify_all(&self) {
        let end = self.dispatched.get();
        for queue in self.queues() {
            queue.notify(end);
        }
    }
}
