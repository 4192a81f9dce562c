//! Putting an index file's newest entries into their slots' chains.
//!
//! Random keys touch every page of the slot table, which has 20 MB by default. So a checkpoint only appends entries, and
//! they are chained once there are enough to be worth that, or when the store is closed.
//!
//! Invariant: an entry and the header are durable before any slot points at that entry. So every chain on the disk is
//! whole, whenever the power fails.

use std::ops::Range;

use crc32fast::Hasher;

use super::IndexDir;
use super::unchained::Unchained;
use crate::Result;
use crate::format::catalog::{IndexFile, MAX_UNCHAINED, slot_term};
use crate::format::index::{HEADER_LEN, LINK_LEN, Link, SLOT_LEN};
use crate::io::{File, Io};

/// The slots are dealt with in blocks of one page. A slot within its block and an unchained entry's place share 32 bits.
const BLOCK_BITS: u32 = u32::BITS - MAX_UNCHAINED.ilog2();
const BLOCK_SLOTS: u32 = 1 << BLOCK_BITS;
/// A sync of the log may have to wait for one of ours, so each of those covers about this much.
const SYNC_STEP: usize = 1 << 20;
const RUN_BLOCKS: usize = SYNC_STEP / (BLOCK_SLOTS as usize * SLOT_LEN as usize);
const RUN_LINKS: usize = SYNC_STEP / LINK_LEN as usize;

/// The unchained entries, sorted by the block of their slot. Within a block they keep their order.
struct Updates {
    /// Each is an entry's place among the unchained, above the bits of its slot within its block.
    sorted: Vec<u32>,
    /// Where each block's updates end.
    ends: Vec<u32>,
}

impl Updates {
    fn new(slots: &[u32], slot_count: u32) -> Self {
        let mut ends = vec![0; slot_count.div_ceil(BLOCK_SLOTS) as usize];
        slots.iter().for_each(|slot| ends[(slot / BLOCK_SLOTS) as usize] += 1);
        let mut start = 0;
        for count in &mut ends {
            start += std::mem::replace(count, start);
        }
        // Each block's number now moves from its start to its end.
        let mut sorted = vec![0; slots.len()];
        for (place, slot) in (0..).zip(slots) {
            let next = &mut ends[(slot / BLOCK_SLOTS) as usize];
            sorted[*next as usize] = (place << BLOCK_BITS) | (slot % BLOCK_SLOTS);
            *next += 1;
        }
        Self { sorted, ends }
    }

    fn of_block(&self, block: usize) -> &[u32] {
        let start = block.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.sorted[start as usize..self.ends[block] as usize]
    }

    /// The next adjacent blocks that have updates, from the block `from` on.
    fn next_run(&self, from: usize) -> Option<Range<usize>> {
        let start = (from..self.ends.len()).find(|&block| !self.of_block(block).is_empty())?;
        let blocks = (start..self.ends.len()).take(RUN_BLOCKS);
        Some(start..start + blocks.take_while(|&block| !self.of_block(block).is_empty()).count())
    }
}

impl IndexDir {
    /// Durably chains all of a file's entries.
    pub(super) fn chain(&self, io: &mut Io, file: &File, known: &mut IndexFile) -> Result<()> {
        let base = known.chained.next;
        let mut unchained = Unchained::of(known);
        unchained.read(self, file, known)?;
        let mut slots = unchained.hashes;
        slots.iter_mut().for_each(|hash| *hash %= self.shape.slots);
        let updates = Updates::new(&slots, self.shape.slots);

        // This pass writes nothing. It finds the entry that comes before each in its chain.
        let mut previous = slots;
        let (mut slots_used, mut slots_sum) = (known.header.slots_used, known.slots_sum);
        let note = |slot: u32, place: u32, old: u32| {
            previous[place as usize] = old;
            slots_used += u32::from(old == 0);
            slots_sum =
                slots_sum.wrapping_sub(slot_term(slot, old)).wrapping_add(slot_term(slot, base + place));
        };
        self.update_slots(file, &updates, base, note, |_, _| Ok(()))?;

        let mut crc = Hasher::new_with_initial(known.links_crc);
        let mut bytes = Vec::new();
        for (first, previous) in (base..).step_by(RUN_LINKS).zip(previous.chunks(RUN_LINKS)) {
            let position = self.shape.link_at(first);
            file.read_into(position..self.shape.link_at(first + previous.len() as u32), &mut bytes)?;
            for (link, previous) in bytes.as_chunks_mut::<{ LINK_LEN as usize }>().0.iter_mut().zip(previous)
            {
                link[Link::PREVIOUS_AT..].copy_from_slice(&previous.to_be_bytes());
            }
            crc.update(&bytes);
            file.write_at(position, &bytes)?;
            if previous.len() == RUN_LINKS {
                io.sync_file(file)?;
            }
        }
        known.header.slots_used = slots_used;
        file.write_at(0, &known.header.encode())?;
        io.sync_file(file)?;

        let mut unsynced = 0;
        self.update_slots(
            file,
            &updates,
            base,
            |_, _, _| {},
            |position, bytes| {
                if unsynced >= SYNC_STEP {
                    io.sync_file(file)?;
                    unsynced = 0;
                }
                unsynced += bytes.len();
                file.write_at(position, bytes)
            },
        )?;
        *known = IndexFile {
            chained: known.header,
            unchained_crc: 0,
            links_crc: crc.finalize(),
            slots_sum,
            ..*known
        };
        io.sync_file(file)
    }

    /// Makes each entry the head of its slot, in a copy of the table. It tells `replaced` the slot, the entry's place and
    /// the old head, and gives `changed` each part of the copy with its position.
    #[inline]
    fn update_slots(
        &self,
        file: &File,
        updates: &Updates,
        base: u32,
        mut replaced: impl FnMut(u32, u32, u32),
        mut changed: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let position = |block: usize| {
            HEADER_LEN + SLOT_LEN * (block as u64 * u64::from(BLOCK_SLOTS)).min(self.shape.slots.into())
        };
        let mut buffer = Vec::new();
        let mut from = 0;
        while let Some(run) = updates.next_run(from) {
            let len = (position(run.end) - position(run.start)) as usize;
            buffer.resize(buffer.len().max(len), 0);
            let bytes = &mut buffer[..len];
            file.read_at(position(run.start), bytes)?;
            for (block, cells) in run.clone().zip(bytes.as_chunks_mut().0.chunks_mut(BLOCK_SLOTS as usize)) {
                for update in updates.of_block(block) {
                    let (place, cell) = (update >> BLOCK_BITS, update % BLOCK_SLOTS);
                    let old = std::mem::replace(&mut cells[cell as usize], (base + place).to_be_bytes());
                    replaced(block as u32 * BLOCK_SLOTS + cell, place, u32::from_be_bytes(old));
                }
            }
            changed(position(run.start), bytes)?;
            from = run.end;
        }
        Ok(())
    }
}
