//! The records that may have a key: those in the index files, and then those whose keys are still in memory.

use std::ops::ControlFlow;

use super::State;
use super::index::Query;
use crate::Result;
use crate::format::catalog::IndexFile;

/// How many matches are taken from memory each time that the lock is held.
const BATCH: usize = 256;

impl State {
    /// Passes `visit` the log offset of each record that may match, once and in order, until it says to stop.
    pub fn candidates(&self, mut query: Query, mut visit: impl FnMut(u64) -> ControlFlow<()>) -> Result<()> {
        let mut next = query.from;
        loop {
            query.from = next.max(self.log.segments.start());
            // A checkpoint may move keys to the files between two rounds, so each round looks at both.
            let (files, pending) = self.snapshot(&query);
            let mut visit_once = |offset: u64| {
                if offset < next {
                    return ControlFlow::Continue(());
                }
                next = offset.saturating_add(1);
                visit(offset)
            };
            for file in &files {
                match self.index.lookup(file, &query, &mut visit_once) {
                    Ok(ControlFlow::Break(())) => return Ok(()),
                    Ok(ControlFlow::Continue(())) => {}
                    // Retention has removed the file meanwhile.
                    Err(_) if self.log.segments.lacks(file.covers()) => {}
                    Err(error) => return Err(error),
                }
            }
            let is_last = pending.len() < BATCH;
            if pending.into_iter().try_for_each(visit_once).is_break() || is_last {
                return Ok(());
            }
        }
    }

    /// As [`candidates`](Self::candidates), newest first.
    pub fn newest_candidates(
        &self,
        mut query: Query,
        mut visit: impl FnMut(u64) -> ControlFlow<()>,
    ) -> Result<()> {
        query.from = query.from.max(self.log.segments.start());
        let mut before = u64::MAX;
        loop {
            let lists = self.lists();
            let files = lists.index_files.clone();
            let pending: Vec<u64> = [&lists.keys, &*lists.older_keys]
                .into_iter()
                .flat_map(|keys| keys[..keys.partition_point(|key| key.offset < before)].iter().rev())
                .take_while(|key| key.offset >= query.from)
                .filter(|key| key.hash == query.hash && query.store_ms.contains(&{ key.store_ms }))
                .map(|key| key.offset)
                .take(BATCH)
                .collect();
            drop(lists);
            let is_last = pending.len() < BATCH;
            let mut visit_once = |offset: u64| {
                if offset >= before {
                    return ControlFlow::Continue(());
                }
                before = offset;
                visit(offset)
            };
            if pending.into_iter().try_for_each(&mut visit_once).is_break() {
                return Ok(());
            }
            if !is_last {
                continue;
            }
            for file in files.iter().rev().take_while(|file| file.header.last_offset >= query.from) {
                match self.index.lookup_newest(file, &query, &mut visit_once) {
                    Ok(ControlFlow::Continue(())) => {}
                    Ok(ControlFlow::Break(())) => break,
                    // Retention has removed the file meanwhile.
                    Err(_) if self.log.segments.lacks(file.covers()) => {}
                    Err(error) => return Err(error),
                }
            }
            return Ok(());
        }
    }

    /// The files that may hold matches, and the first matches after them.
    fn snapshot(&self, query: &Query) -> (Vec<IndexFile>, Vec<u64>) {
        let lists = self.lists();
        let files = lists.index_files.iter().filter(|file| file.header.last_offset >= query.from);
        let pending = [&lists.older_keys[..], &lists.keys]
            .into_iter()
            .flat_map(|keys| &keys[keys.partition_point(|key| key.offset < query.from)..])
            .filter(|key| key.hash == query.hash && query.store_ms.contains(&{ key.store_ms }));
        (files.copied().collect(), pending.map(|key| key.offset).take(BATCH).collect())
    }
}
