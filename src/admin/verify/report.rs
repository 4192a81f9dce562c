//! The result of a verification.

use crate::{Error, ErrorKind, Result};

const MAX_PROBLEMS: usize = 100;

/// What [`Store::verify`](crate::Store::verify) found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Verification {
    /// Records whose checksum matched.
    pub records: u64,
    /// Queue entries that agree with their records.
    pub queue_entries: u64,
    /// Index entries that agree with their records.
    pub index_entries: u64,
    /// The damage, up to 100 pieces of it. Only the first is listed for each log offset, and for each queue or index
    /// file. Empty for a sound store.
    pub problems: Vec<Error>,
}

impl Verification {
    /// Whether another problem would be listed.
    pub(super) fn has_room(&self) -> bool {
        self.problems.len() < MAX_PROBLEMS
    }

    /// Keeps damage for the report, and passes on any other error.
    pub(super) fn note(&mut self, checked: Result<()>) -> Result<()> {
        match checked {
            Err(error) if error.kind() == ErrorKind::Damaged => {
                let is_new = |known: &Error| known.path() != error.path() || known.offset() != error.offset();
                if self.has_room() && self.problems.iter().all(is_new) {
                    self.problems.push(error);
                }
                Ok(())
            }
            other => other,
        }
    }
}
