//! The one error type. Callers match on its kind; its text names the file, offset or limit.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use crate::{LogOffset, QueueOffset};

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in a form to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A message, name or option breaks a rule or a limit. Nothing was written.
    InvalidInput,
    /// There is no such store, record, topic, group, waiting message or undecided transaction.
    NotFound,
    /// An offset lies outside its queue or the log. See [`Error::bounds`] and [`Error::log_bounds`].
    OutOfRange,
    /// Another writer, in this process or another, has the store open.
    Locked,
    /// The store or the host needs something that this version does not have.
    Unsupported,
    /// Stored bytes are wrong or missing. See [`Error::path`] and [`Error::offset`].
    Damaged,
    /// The disk is full, or nearly so. Appends resume by themselves when there is room.
    NoSpace,
    /// A call that never blocks would have had to wait. Nothing was written.
    WouldBlock,
    /// The next segment was not ready in time. Nothing was written.
    SegmentTimeout,
    /// The wait for a sync timed out, or a replica lost the lead meanwhile. The message at [`Error::offset`] may or
    /// may not become durable.
    OutcomeUnknown,
    /// A sync or a background thread failed, and the store has stopped writing. Reopen it.
    Failed,
    /// The store has been closed.
    Closed,
    /// The store was opened read-only.
    ReadOnly,
    /// Any other failure of the operating system.
    Io,
    /// A queue is not at the expected offset, a group is not at the expected position, or a sequence number is out of
    /// order or has another message. Nothing was written.
    Conflict,
    /// The store is a replica that takes no appends now. Nothing was written. See [`Error::leader`].
    NotLeader,
}

/// An error from the store. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Error(Arc<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    text: String,
    path: Option<PathBuf>,
    offset: Option<u64>,
    os_error: Option<i32>,
    bounds: Option<Range<u64>>,
    log_bounds: Option<Range<u64>>,
    leader: Option<u64>,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The file concerned, if there is one.
    pub fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    /// The log offset concerned, if there is one.
    pub fn offset(&self) -> Option<LogOffset> {
        self.0.offset.map(LogOffset)
    }

    /// For [`ErrorKind::OutOfRange`], the offsets that the queue holds. For a [`ErrorKind::Conflict`] over an
    /// expected offset, an empty range at the offset that the queue gives next.
    pub fn bounds(&self) -> Option<Range<QueueOffset>> {
        self.0.bounds.as_ref().map(|bounds| QueueOffset(bounds.start)..QueueOffset(bounds.end))
    }

    /// For [`ErrorKind::OutOfRange`] from a scan, the offsets that the log holds.
    pub fn log_bounds(&self) -> Option<Range<LogOffset>> {
        self.0.log_bounds.as_ref().map(|bounds| LogOffset(bounds.start)..LogOffset(bounds.end))
    }

    /// For [`ErrorKind::NotLeader`], the id of the node that leads the cluster, if one is known to.
    pub fn leader(&self) -> Option<u64> {
        self.0.leader
    }

    /// The `errno` behind this error, if there is one.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.os_error
    }

    /// Whether the store has failed or been closed, so that trying again is of no use.
    pub(crate) fn is_final(&self) -> bool {
        matches!(self.kind(), ErrorKind::Failed | ErrorKind::Closed)
    }

    /// Whether no epoch took an append, or the epoch ended before that was acknowledged.
    pub(crate) fn awaits_owner(&self) -> bool {
        matches!(self.kind(), ErrorKind::NotLeader | ErrorKind::OutcomeUnknown)
    }

    /// Whether its cause passes by itself, such as an election or back-pressure.
    pub(crate) fn is_passing(&self) -> bool {
        self.awaits_owner() || self.kind() == ErrorKind::WouldBlock
    }

    /// Fails with a copy of this error. Like the others that make one, it tells the compiler that this is rare.
    #[cold]
    pub(crate) fn again(&self) -> Result<()> {
        Err(self.clone())
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self(Arc::new(Details {
            kind,
            text: text.into(),
            path: None,
            offset: None,
            os_error: None,
            bounds: None,
            log_bounds: None,
            leader: None,
        }))
    }

    #[cold]
    pub(crate) fn invalid(text: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, text)
    }

    #[cold]
    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the store is closed")
    }

    pub(crate) fn not_leader(leader: Option<u64>, text: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotLeader, text).edit(|details| details.leader = leader)
    }

    pub(crate) fn no_topic(topic: &str) -> Self {
        Self::new(ErrorKind::NotFound, format!("there is no topic {topic}"))
    }

    /// An error from the operating system. Its text is "cannot ACTION PATH: CAUSE".
    #[cold]
    pub(crate) fn io(action: &str, path: &Path, cause: &io::Error) -> Self {
        let (kind, hint) = match cause.raw_os_error() {
            Some(libc::ENOSPC | libc::EDQUOT) => (ErrorKind::NoSpace, ""),
            Some(libc::ENOENT) => (ErrorKind::NotFound, ""),
            Some(libc::EMFILE) => (ErrorKind::Io, "; raise the descriptor limit (ulimit -n)"),
            Some(libc::ENOMEM) => (ErrorKind::Io, "; check vm.max_map_count and ulimit -v"),
            _ => (ErrorKind::Io, ""),
        };
        Self::new(kind, format!("cannot {action} {}: {cause}{hint}", path.display())).edit(|details| {
            details.path = Some(path.to_owned());
            details.os_error = cause.raw_os_error();
        })
    }

    /// The file at `path` is damaged, and `what` says how.
    #[cold]
    pub(crate) fn damaged(path: &Path, what: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Damaged, format!("{} is damaged: {what}", path.display()))
            .edit(|details| details.path = Some(path.to_owned()))
    }

    /// Reading a file at this position has given `EIO`.
    pub(crate) fn unreadable(path: &Path, position: u64) -> Self {
        Self::damaged(path, format_args!("the disk cannot read it at byte {position}"))
            .edit(|details| details.os_error = Some(libc::EIO))
    }

    /// A file of an open store was changed from outside, so the store must stop writing.
    /// `changed` says how, as in "deleted".
    pub(crate) fn changed_while_open(path: &Path, changed: &str) -> Self {
        let text = format!("{} was {changed} while the store was open", path.display());
        Self::new(ErrorKind::Io, text).edit(|details| details.path = Some(path.to_owned())).fatal()
    }

    /// A queue offset lies outside its queue.
    #[cold]
    pub(crate) fn out_of_range(topic: &str, queue: u32, offset: u64, bounds: Range<u64>) -> Self {
        let Range { start, end } = bounds;
        let text = format!(
            "offset {offset} is outside queue {topic}/{queue}, whose min_offset is {start} and max_offset {end}"
        );
        Self::new(ErrorKind::OutOfRange, text).edit(|details| details.bounds = Some(bounds))
    }

    /// A message would not get the queue offset that it expects.
    #[cold]
    pub(crate) fn unexpected_offset(topic: &str, queue: u32, expected: u64, next: u64) -> Self {
        let text = format!("the next offset of queue {topic}/{queue} is {next}, and {expected} was expected");
        Self::new(ErrorKind::Conflict, text).edit(|details| details.bounds = Some(next..next))
    }

    /// Raw bytes are for another offset than a replica's end.
    pub(crate) fn not_at_end(offset: u64, end: u64) -> Self {
        let text = format!("the raw bytes are for log offset {offset}, and the replica's log ends at {end}");
        Self::new(ErrorKind::Conflict, text).at(end)
    }

    /// A log offset lies outside the log.
    pub(crate) fn outside_log(offset: u64, bounds: Range<u64>) -> Self {
        let Range { start, end } = bounds;
        let text = format!("offset {offset} is outside the log, which holds {start} to {end}");
        Self::new(ErrorKind::OutOfRange, text).at(offset).edit(|details| details.log_bounds = Some(bounds))
    }

    /// Turns this error into the reason why the store has stopped writing. Its kind becomes `Failed`.
    pub(crate) fn fatal(self) -> Self {
        if self.kind() == ErrorKind::Failed {
            return self;
        }
        self.edit(|details| {
            details.kind = ErrorKind::Failed;
            details.text.push_str("; the store has stopped writing and must be reopened");
        })
    }

    /// Adds the log offset that the error concerns.
    pub(crate) fn at(self, offset: u64) -> Self {
        self.edit(|details| details.offset = Some(offset))
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

impl std::error::Error for Error {}

/// The first 64 characters of a user's text, to quote in an error.
pub(crate) fn excerpt(text: &str) -> String {
    format!("{text:.64}")
}
