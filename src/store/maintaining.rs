//! The store's calls for retention.

use std::sync::Arc;

use super::Store;
use super::background::{Maintenance, Retention};
use super::thinning::{Effort, Thinner};
use super::write::Batch;
use crate::format::state::Change;
use crate::{LogOffset, Result, Ticket, Trimmed};

impl Store {
    /// Appends one change to the tables.
    pub(crate) fn append_change(&self, change: Change<'_>) -> Result<Ticket> {
        self.write(Batch::Changes(&[change]))
    }

    /// Blocks until all that has been appended is acknowledged and applied.
    pub(crate) fn settle(&self) -> Result<()> {
        self.writer()?.appender().settle()
    }

    /// Applies the retention options and the topics' settings now. The store also does so by itself.
    ///
    /// # Errors
    /// [`ReadOnly`](crate::ErrorKind::ReadOnly), [`Closed`](crate::ErrorKind::Closed), or the I/O error that stopped it.
    /// [`NoSpace`](crate::ErrorKind::NoSpace) if the disk has no room for what a segment must keep.
    pub fn trim(&self) -> Result<Trimmed> {
        let writer = self.writer()?;
        self.source().log().offsets.sync()?;
        let mut trimmed = writer.with_maintenance(Maintenance::trim)?;
        if !self.options().follows_topics {
            return Ok(trimmed);
        }
        if let Err(error) = writer.with_thinner(Thinner::erase)
            && !error.is_passing()
        {
            return Err(error);
        }
        if writer.with_thinner(Thinner::compact_now)? {
            trimmed = trimmed.then(writer.with_maintenance(Maintenance::trim)?);
        }
        trimmed.thinned = writer.with_thinner(|thinner| thinner.thin_due(Effort::Asked))?;
        if trimmed.thinned > 0 {
            // A bound on the size goes by what is left now.
            trimmed = trimmed.then(writer.with_maintenance(Maintenance::trim)?);
        }
        Ok(trimmed)
    }

    /// Deletes the segments that lie wholly before `offset`, whatever the retention options and the topics' settings. From an
    /// undecided transaction on, it thins them instead.
    ///
    /// # Errors
    /// As [`trim`](Self::trim).
    pub fn trim_before(&self, offset: LogOffset) -> Result<Trimmed> {
        let writer = self.writer()?;
        self.source().log().offsets.sync()?;
        let mut trimmed = writer.with_maintenance(|maintenance| maintenance.trim_before(offset.0))?;
        if trimmed.min_offset.0 < self.source().log().segments.floor(offset.0) {
            trimmed.thinned = writer.with_thinner(|thinner| thinner.thin_due(Effort::Asked))?;
        }
        Ok(trimmed)
    }

    /// What [`trim`](Self::trim) would delete now. It also works on a read-only store.
    ///
    /// # Errors
    /// [`Damaged`](crate::ErrorKind::Damaged) if the log cannot be read.
    pub fn plan_trim(&self) -> Result<Trimmed> {
        let end = self.source().catch_up()?;
        Retention::new(Arc::clone(self.source().state()), self.options()).foresee(end)
    }

    /// Whether a topic's settings or its deletion give [`trim`](Self::trim) something to go by.
    // Public only for this package's binary. It is not part of the API, and may change in any release.
    #[doc(hidden)]
    pub fn has_topic_retention(&self) -> Result<bool> {
        self.source().end_with_tables()?;
        let topics = self.source().state().topics();
        Ok(!topics
            .matching(|topic| topic.settings().has_own_retention() || topic.hidden_before() > 0)
            .is_empty())
    }

    #[cfg(test)]
    pub(crate) fn between_checkpoints<T>(&self, look: impl FnOnce() -> T) -> T {
        self.writer().and_then(|writer| writer.with_maintenance(|_| Ok(look()))).unwrap()
    }

    #[cfg(test)]
    pub(crate) fn checkpoint(&self) -> Result<()> {
        self.writer()?.with_maintenance(|maintenance| maintenance.checkpoint(crate::state::Purpose::Routine))
    }
}
