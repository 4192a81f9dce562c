//! Reading where a writer may be at work. Each record is copied before it is parsed.

use crate::format::record::{self, Defect, HEAD_LEN, View};
use crate::mapped::MappedFile;

/// A buffer that holds the copy of one record at a time.
#[derive(Debug, Default)]
pub struct RecordCopy(Vec<u8>);

impl RecordCopy {
    /// Copies and parses the record at `offset`, in a segment that should end at `end`. `None` is a blank.
    pub fn parse(&mut self, file: &MappedFile, offset: u64, end: u64) -> Result<Option<View<'_>>, Defect> {
        let head = file.copy(offset..offset + HEAD_LEN as u64, &mut self.0);
        let len = record::needed_len(head, offset)?;
        let bytes = file.copy(offset..offset + len as u64, &mut self.0);
        record::parse(bytes, offset, (end - offset) as usize)
    }

    /// As [`parse`](Self::parse), with the record's checksum tested.
    pub fn checked(&mut self, file: &MappedFile, offset: u64, end: u64) -> Result<Option<View<'_>>, Defect> {
        self.parse(file, offset, end)?.map(View::check).transpose()
    }
}
