//! Passes over an index file's whole slot table.

use super::IndexDir;
use crate::format::catalog::slot_term;
use crate::format::index::{HEADER_LEN, SLOT_LEN};
use crate::io::File;
use crate::{Error, Result};

impl IndexDir {
    /// Calls `visit` with each slot that is in use and its head, the number of its newest entry. `visit` returns
    /// the new head, which is written if `write` is set.
    #[inline]
    pub fn for_each_slot(
        &self,
        file: &File,
        write: bool,
        mut visit: impl FnMut(u32, u32) -> Result<u32>,
    ) -> Result<()> {
        let mut bytes = Vec::new();
        for piece in file.data_within(HEADER_LEN..self.shape.slot_at(self.shape.slots))? {
            let first = ((piece.start - HEADER_LEN) / SLOT_LEN) as u32;
            file.read_into(piece.clone(), &mut bytes)?;
            let mut changed = false;
            for (slot, cell) in (first..).zip(bytes.as_chunks_mut().0) {
                let old = u32::from_be_bytes(*cell);
                if old == 0 {
                    continue;
                }
                let new = visit(slot, old)?;
                if new != old {
                    *cell = new.to_be_bytes();
                    changed = true;
                }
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
        let mut beyond = Vec::new();
        let mut sum = 0_u64;
        self.for_each_slot(file, write, |slot, head| {
            let head = if head < next { head } else { self.rewind(file, next, &mut beyond, slot, head)? };
            sum = sum.wrapping_add(slot_term(slot, head));
            Ok(head)
        })?;
        Ok(sum)
    }

    /// Follows a chain to its first entry below `next`. `beyond` has the `previous` of each entry from `next` on, as far
    /// as those have been read.
    #[cold]
    fn rewind(&self, file: &File, next: u32, beyond: &mut Vec<u32>, slot: u32, mut head: u32) -> Result<u32> {
        const BLOCK: u32 = 1 << 16;
        // Numbers must fall along a chain, so that the walk ends.
        let mut above = self.shape.entries;
        while head >= next {
            if head >= above {
                return Err(Error::damaged(file.path(), format_args!("the chain of slot {slot} is broken")));
            }
            while beyond.len() as u32 <= head - next {
                let from = next + beyond.len() as u32;
                beyond.extend(self.links(file, from, from + BLOCK)?.iter().map(|link| link.previous));
            }
            above = head;
            head = beyond[(head - next) as usize];
        }
        Ok(head)
    }
}
