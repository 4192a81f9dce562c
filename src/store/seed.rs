//! What a copy of a store needs besides its segments, and choosing where such a copy ends.

use std::sync::Arc;

use crate::format::catalog::Catalog;
use crate::format::meta::Mark;
use crate::io::Io;
use crate::log::{self, FilePair};
use crate::mapped::MappedFile;
use crate::state::{CATALOG, Checkpoint, Checkpointer, TABLES};
use crate::store::read::Source;
use crate::{Options, Result};

/// What a copy cannot tell from its log. From this and the log, it builds all else when it is first opened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Seed {
    /// Where the copy's log ends.
    pub mark: Mark,
    /// A catalog that has only each queue's next offset.
    pub catalog: Vec<u8>,
    /// A snapshot of the tables, or nothing if they have never changed.
    pub tables: Vec<u8>,
}

/// A store as of one acknowledged offset.
#[derive(Debug)]
pub struct Pinned {
    pub seed: Seed,
    /// The segments before that offset. They stay readable even if retention deletes them.
    pub files: Vec<Arc<MappedFile>>,
}

impl Seed {
    /// Saves the catalog and the tables, in place of any that the directory has.
    pub fn save_state(&self, io: &mut Io) -> Result<()> {
        for (name, payload) in [(TABLES, &self.tables), (CATALOG, &self.catalog)] {
            let (mut files, _) = FilePair::load(io.disk(), &io.disk().path(name))?;
            if files.has_value() || !payload.is_empty() {
                files.save(io, payload)?;
            }
        }
        Ok(())
    }
}

pub fn pin_log(source: &Source, options: &Options) -> Result<Pinned> {
    let segments = &source.log().segments;
    let unused = [CATALOG, TABLES].map(|name| FilePair::new(name.as_ref()));
    let checkpointer = Checkpointer::new(Arc::clone(source.state()), unused, options.clock.clone(), true);
    loop {
        // The saved snapshot holds only what is acknowledged, which a writer's own tables may not for a long time.
        // It is read first, so that the copy has every state record that follows it.
        source.catch_up()?;
        let needed_from = segments.start();
        let (Checkpoint { catalog: saved, snapshot }, _) = Checkpoint::read(source.state().disk())?;
        let end = source.catch_up()?;
        source.check_end()?;
        // They are taken newest first, so that retention can only shorten the run, and leaves no gap in it.
        let starts = (0..end.div_ceil(segments.size())).rev().map(|number| number * segments.size());
        let mut files: Vec<Arc<MappedFile>> = starts.map_while(|start| segments.get(start)).collect();
        files.reverse();
        let tables_end = saved.map_or(0, |saved| saved.tables_end);
        let mut catalog = Catalog { tables_end, ..checkpointer.next_offsets(end) };
        // These segments may have been pinned before they were thinned, so the copy looks at them again.
        catalog.thinning.erased_before = 0;
        catalog.thinning.segments.values_mut().for_each(|usage| usage.surveyed_at = 0);
        let catalog = catalog.encode();
        // If a checkpoint has passed `end` meanwhile, the offsets in the catalog are too high.
        let queues = source.state().queues();
        let is_exact = queues.iter().all(|queue| queue.contents().stored.last_offset < end.max(1));
        if is_exact && (end <= needed_from || files.first().is_some_and(|first| first.start() <= needed_from))
        {
            let mark = log::mark_in(files.last().map(Arc::as_ref), end);
            return Ok(Pinned { seed: Seed { mark, catalog, tables: snapshot.unwrap_or_default() }, files });
        }
    }
}
