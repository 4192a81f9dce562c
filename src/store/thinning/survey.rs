//! Reading one segment, to find what of it can go. It changes nothing.

use std::ops::Range;
use std::sync::Arc;

use super::needs::{Fate, Needs};
use crate::Result;
use crate::format::state;
use crate::log::Cursor;
use crate::mapped::MappedFile;

/// The unit in which a filesystem is expected to give space back.
const BLOCK: u64 = 4096;
/// A filler takes about this much at each end, and has one more block of its own in each MiB.
const FILLER_ENDS: u64 = 96;

const PAUSE_STEP: u64 = 1 << 20;

/// A stretch of a segment that a copy leaves out, as positions in the file.
#[derive(Clone, Debug)]
pub(super) struct Gap {
    pub positions: Range<u32>,
    /// Whether it is one record, for a stub.
    pub is_stub: bool,
}

#[derive(Debug)]
pub struct Survey {
    pub(super) file: Arc<MappedFile>,
    /// In order. A record that stays, or a stub, follows each that is no stub.
    pub(super) gaps: Vec<Gap>,
    /// The end of the last record that stays.
    pub(super) kept_end: u64,
    /// Whether the log goes on in the next segment.
    pub(super) is_closed: bool,
    /// The end of the last record.
    pub(super) records_end: u64,
    /// As in `Usage`.
    pub(super) live: u64,
    pub(super) held: u64,
    pub(super) removes_messages: bool,
    pub(super) removes_state: bool,
    pub(super) removes_erased: bool,
}

impl Survey {
    /// Checks and judges each record of a segment, in a log that ends at `end`. It calls `pause` now and then, which can stop it.
    pub fn of(
        file: Arc<MappedFile>,
        needs: &mut Needs<'_>,
        end: u64,
        pause: impl Fn() -> Result<()>,
    ) -> Result<Self> {
        let log = needs.state().log();
        let start = file.start();
        let until = end.min(file.end());
        let mut cursor = Cursor::within(&file);
        let mut survey = Self {
            gaps: Vec::new(),
            kept_end: start,
            is_closed: end >= file.end(),
            records_end: start,
            live: 0,
            held: 0,
            removes_messages: false,
            removes_state: false,
            removes_erased: false,
            file,
        };
        needs.begin_segment(start);
        while let Some(view) = cursor.next_checked(&log.segments, until)? {
            if survey.records_end / PAUSE_STEP != view.end() / PAUSE_STEP {
                pause()?;
            }
            survey.records_end = view.end();
            let len = view.bytes().len() as u64;
            let fate = match needs.fate(view)? {
                // Something must show where the log ends.
                Fate::Dead if view.end() == end => Fate::Stub,
                fate => fate,
            };
            match fate {
                Fate::Live => survey.live += len,
                Fate::Held | Fate::Stub => survey.held += len,
                Fate::Dead => {}
            }
            if matches!(fate, Fate::Dead | Fate::Stub) {
                survey.removes_erased |= needs.is_erased(view);
                *if state::is_state(view) {
                    &mut survey.removes_state
                } else {
                    &mut survey.removes_messages
                } = true;
            }
            if fate != Fate::Dead {
                survey.leave_out(survey.kept_end..view.offset(), false);
                survey.kept_end = view.end();
            }
            if fate == Fate::Stub {
                survey.leave_out(view.offset()..view.end(), true);
            }
        }
        Ok(survey)
    }

    /// About how much disk space the copy takes.
    pub(super) fn copy_len(&self) -> u64 {
        let freed = |gap: &Gap| {
            let start = (u64::from(gap.positions.start) + FILLER_ENDS).next_multiple_of(BLOCK);
            let len = (u64::from(gap.positions.end).saturating_sub(FILLER_ENDS) / BLOCK * BLOCK)
                .saturating_sub(start);
            len - (len >> 20) * BLOCK
        };
        (self.kept_end - self.file.start() + 1).next_multiple_of(BLOCK)
            - self.gaps.iter().map(freed).sum::<u64>()
    }

    pub(super) fn keeps_nothing(&self) -> bool {
        self.kept_end == self.file.start()
    }

    fn leave_out(&mut self, offsets: Range<u64>, is_stub: bool) {
        if !offsets.is_empty() {
            let position = |offset: u64| (offset - self.file.start()) as u32;
            self.gaps.push(Gap { positions: position(offsets.start)..position(offsets.end), is_stub });
        }
    }
}
