//! Telling this log's records from those that a body has forged in an earlier use of the file, where the record before
//! is not there to show the salt. `mapped/recycle.rs` has the rules.

use crate::format::record::{self, Defect, HEAD_LEN, View, field};
use crate::format::record_crc;
use crate::format::sync_stamp::Salt;
use crate::log::record_copy::{RecordCopy, salt_before};
use crate::mapped::{ERASED_HEAD, MappedFile};

/// A longer record is not searched for its flipped bit.
const MAX_MENDED: u32 = 64 << 20;

/// Which intact records of one segment count.
#[derive(Clone, Copy, Debug)]
pub enum Guard {
    All,
    /// Those before this log offset, and those that have one of these salts.
    Salted {
        from: u64,
        salts: [Option<Salt>; 2],
        /// False if damage or a tear may hide the right salt.
        is_sure: bool,
    },
}

impl Guard {
    /// The log may have stale bytes from `salted_from` on, where an append ends.
    pub fn of(file: &MappedFile, salted_from: Option<u64>) -> Self {
        let Some(from) = salted_from.filter(|&from| from < file.end()) else { return Self::All };
        let (before, first) = (salt_before(file, from), first_salt(file));
        let is_sure = before.is_some() || matches!(first, Ok(_) | Err(Defect::Empty));
        Self::Salted { from, salts: [before, first.unwrap_or_else(|_| damaged_salt(file))], is_sure }
    }

    /// Whether a record may be this log's. It is safer to report damage on its word than to cut it off in silence.
    pub fn admits(self, view: View<'_>) -> bool {
        matches!(self, Self::Salted { is_sure: false, .. }) || self.vouches_for(view)
    }

    /// Whether it is known to be, so that it may be served.
    pub fn vouches_for(self, view: View<'_>) -> bool {
        let Self::Salted { from, salts, .. } = self else { return true };
        view.offset() < from || Salt::of(view.properties()).is_some_and(|salt| salts.contains(&Some(salt)))
    }
}

/// The salt of a first record that is not intact, if no stale byte can have taken its place: if the record is whole but
/// for one bit, or claims to end in the part that was erased.
fn damaged_salt(file: &MappedFile) -> Option<Salt> {
    let read = |len: u64| file.copy(file.start()..file.start() + len, &mut Vec::new()).map(<[u8]>::to_vec);
    let head = read(HEAD_LEN as u64)?;
    let mended = |size: u32| {
        let mut bytes = read(Some(size).filter(|&size| size <= MAX_MENDED)?.into())?;
        let bit = record_crc::flipped_bit(&bytes)?;
        bytes[bit / 8] ^= 1 << (bit % 8);
        Salt::of(&bytes)
    };
    let claimed = u64::from(u32::from_be_bytes(field(&head, 0)));
    let erased = || salt_before(file, file.start() + claimed).filter(|_| ERASED_HEAD.contains(&claimed));
    record::possible_sizes(&head, file.start()).find_map(mended).or_else(erased)
}

/// The salt of a segment's first record. The others have the same, unless one without a salt has come in between.
pub fn first_salt(file: &MappedFile) -> Result<Option<Salt>, Defect> {
    let mut copy = RecordCopy::default();
    Ok(copy.checked(file, file.start(), file.end())?.and_then(|first| Salt::of(first.properties())))
}
