//! Reading where a writer may be at work. Each record is copied before it is parsed.

use std::ops::Range;

use crate::format::encode;
use crate::format::record::{self, BLANK_LEN, Defect, HEAD_LEN, View};
use crate::format::sync_stamp::{self, Salt};
use crate::mapped::MappedFile;

/// The salt of the record that ends at `offset` in this segment.
pub fn salt_before(file: &MappedFile, offset: u64) -> Option<Salt> {
    Salt::of(file.copy(offset.saturating_sub(sync_stamp::REACH as u64)..offset, &mut Vec::new())?)
}

/// A buffer that holds the copy of one record at a time.
#[derive(Debug, Default)]
pub struct RecordCopy {
    bytes: Vec<u8>,
    /// From this offset on, stale bytes may lie where a write has not arrived; see `mapped/recycle.rs`.
    guarded_from: Option<u64>,
}

impl RecordCopy {
    pub fn new(guarded_from: Option<u64>) -> Self {
        Self { bytes: Vec::new(), guarded_from }
    }

    /// Copies and parses the record at `offset`, in a segment that should end at `end`. `None` is a blank.
    pub fn parse(&mut self, file: &MappedFile, offset: u64, end: u64) -> Result<Option<View<'_>>, Defect> {
        // Nothing past a blank or the log's end is touched, since that may have no blocks.
        let start =
            file.copy(offset..offset + BLANK_LEN as u64, &mut self.bytes).ok_or(Defect::Unreadable)?;
        let head_len = if record::has_magic(start) { HEAD_LEN } else { BLANK_LEN };
        let head = file.copy(offset..offset + head_len as u64, &mut self.bytes).ok_or(Defect::Unreadable)?;
        let len = record::needed_len(head, offset)?;
        let bytes = file.copy(offset..offset + len as u64, &mut self.bytes).ok_or(Defect::Unreadable)?;
        record::parse(bytes, offset, (end - offset) as usize)
    }

    /// As [`parse`](Self::parse), with the record's checksum tested.
    pub fn checked(&mut self, file: &MappedFile, offset: u64, end: u64) -> Result<Option<View<'_>>, Defect> {
        if self.guarded_from.is_none_or(|from| offset < from) {
            return self.parse(file, offset, end)?.map(View::check).transpose();
        }
        // Stale bytes in a body could look like a blank. But zeros follow ours, to the end of the segment.
        let head = file.copy(offset..offset + BLANK_LEN as u64, &mut self.bytes).ok_or(Defect::Unreadable)?;
        if head == encode::blank((end - offset) as usize) {
            return self.check_zeros(file, offset + BLANK_LEN as u64..end).map(|()| None);
        }
        // The blank may have been written since its head was copied. The next walk finds it.
        let view = self.parse(file, offset, end)?.ok_or(Defect::Empty)?;
        view.check_record_crc().map(Some)
    }

    fn check_zeros(&mut self, file: &MappedFile, offsets: Range<u64>) -> Result<(), Defect> {
        const STEP: u64 = 64 << 10;
        for at in offsets.clone().step_by(STEP as usize) {
            let bytes =
                file.copy(at..offsets.end.min(at + STEP), &mut self.bytes).ok_or(Defect::Unreadable)?;
            if bytes.iter().any(|&byte| byte != 0) {
                return Err(Defect::Magic);
            }
        }
        Ok(())
    }
}
