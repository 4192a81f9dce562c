//! Changing entries that are in a queue's files already. Their file's CRC in the catalog then no longer holds.

use std::ops::Range;

use super::files::QueueDir;
use crate::Result;
use crate::format::entry::{ENTRY_LEN, Entry};
use crate::io::{Access, Io};

/// How many entries are changed by one write.
const STEP: u64 = 4096;

impl QueueDir {
    /// Durably marks the entries at these queue offsets as gone. They must be in order.
    pub fn mark_gone(&self, io: &mut Io, queue_offsets: &[u64]) -> Result<()> {
        let per_file = self.file_size() / ENTRY_LEN;
        for in_file in queue_offsets.chunk_by(|a, b| a / per_file == b / per_file) {
            // Retention may have removed it meanwhile.
            let Some(file) = io.disk().open_if_exists(&self.file_of(in_file[0]), Access::Write)? else {
                continue;
            };
            for near in in_file.chunk_by(|a, b| a / STEP == b / STEP) {
                let first = near[0];
                let position = first % per_file * ENTRY_LEN;
                let bytes =
                    file.read_vec(position..position + (near[near.len() - 1] + 1 - first) * ENTRY_LEN)?;
                let mut entries: Vec<Entry> = Entry::decode_all(&bytes).collect();
                for &at in near {
                    let entry = &mut entries[(at - first) as usize];
                    *entry = entry.gone();
                }
                file.write_at(
                    position,
                    Vec::from_iter(entries.into_iter().map(Entry::encode)).as_flattened(),
                )?;
            }
            io.sync_file(&file)?;
        }
        Ok(())
    }

    /// Durably overwrites a range of entries within one file.
    pub fn overwrite(&self, io: &mut Io, queue_offsets: Range<u64>, entry: Entry) -> Result<()> {
        let file = io.disk().open(&self.file_of(queue_offsets.start), Access::Write)?;
        let bytes = entry.encode().repeat((queue_offsets.end - queue_offsets.start) as usize);
        file.write_at(queue_offsets.start * ENTRY_LEN % self.file_size(), &bytes)?;
        io.sync_file(&file)
    }
}
