//! Passes over an index file's whole slot table.

use super::IndexDir;
use crate::format::catalog::slot_term;
use crate::format::index::{HEADER_LEN, SLOT_LEN};
use crate::io::File;
use crate::{Error, Result};

impl IndexDir {
    /// Calls `visit` with each slot that is in use and its head, the number of its newest entry. `visit` returns
    /// the new head, which is written if `write` is set.
    pub fn for_each_slot(
        &self,
        file: &File,
        write: bool,
        mut visit: impl FnMut(u32, u32) -> Result<u32>,
    ) -> Result<()> {
        for piece in file.data_within(HEADER_LEN..self.shape.slot_at(self.shape.slots))? {
            let first = ((piece.start - HEADER_LEN) / SLOT_LEN) as u32;
            let mut bytes = file.read_vec(piece.clone())?;
            let mut changed = false;
            for (slot, cell) in (first..).zip(bytes.as_chunks_mut().0) {
                let old = u32::from_be_bytes(*cell);
                if old == 0 {
                    continue;
                }
                let new = visit(slot, old)?;
                *cell = new.to_be_bytes();
                changed |= new != old;
            }
            if write && changed {
                file.write_at(piece.start, &bytes)?;
            }
        }
        Ok(())
    }

    /// Takes each slot back to the newest entry below `next`, and returns the resulting `slots_sum`.
    ///
    /// A checkpoint that was cut short leaves slots that point further. It synced those entries first, so
    /// their chains can be followed.
    pub(super) fn rewind_slots(&self, file: &File, next: u32, write: bool) -> Result<u64> {
        const BLOCK: u32 = 1 << 16;
        // The `previous` of each entry from `next` on, read as far as it is needed.
        let mut beyond: Vec<u32> = Vec::new();
        let mut sum = 0_u64;
        self.for_each_slot(file, write, |slot, mut head| {
            // Numbers must fall along a chain, so that the walk ends.
            let mut above = self.shape.entries;
            while head >= next {
                if head >= above {
                    return Err(Error::damaged(
                        file.path(),
                        format_args!("the chain of slot {slot} is broken"),
                    ));
                }
                while beyond.len() as u32 <= head - next {
                    let from = next + beyond.len() as u32;
                    beyond.extend(self.links(file, from, from + BLOCK)?.iter().map(|link| link.previous));
                }
                above = head;
                head = beyond[(head - next) as usize];
            }
            sum = sum.wrapping_add(slot_term(slot, head));
            Ok(head)
        })?;
        Ok(sum)
    }
}
