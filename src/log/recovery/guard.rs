//! Telling this log's records from those that a body has forged in an earlier use of the file, where the record before
//! is not there to show the salt. `mapped/recycle.rs` has the rules.

use crate::format::record::{Defect, View};
use crate::format::sync_stamp::Salt;
use crate::log::record_copy::{RecordCopy, salt_before};
use crate::mapped::MappedFile;

/// Which intact records of one segment count.
#[derive(Clone, Copy, Debug)]
pub enum Guard {
    All,
    /// Those before this log offset, and those that have one of these salts.
    Salted {
        from: u64,
        salts: [Option<Salt>; 2],
    },
}

impl Guard {
    /// The log may have stale bytes from `guarded_from` on, where an append ends.
    pub fn of(file: &MappedFile, guarded_from: Option<u64>) -> Self {
        let Some(from) = guarded_from.filter(|&from| from < file.end()) else { return Self::All };
        let first = first_salt(file);
        let salts = [salt_before(file, from), first.ok().flatten()];
        // Where damage hides the salt, it is safer to report a record than to cut it off.
        if salts == [None; 2] && first.is_err_and(|defect| defect != Defect::Empty) {
            return Self::All;
        }
        Self::Salted { from, salts }
    }

    pub fn admits(self, view: View<'_>) -> bool {
        let Self::Salted { from, salts } = self else { return true };
        view.offset() < from || Salt::of(view.properties()).is_some_and(|salt| salts.contains(&Some(salt)))
    }
}

/// The salt of a segment's first record. The others have the same, unless one without a salt has come in between.
pub fn first_salt(file: &MappedFile) -> Result<Option<Salt>, Defect> {
    let mut copy = RecordCopy::default();
    Ok(copy.checked(file, file.start(), file.end())?.and_then(|first| Salt::of(first.properties())))
}
