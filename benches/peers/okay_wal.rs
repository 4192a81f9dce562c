//! okaywal with its defaults. It recycles its small files once they are checkpointed, which here discards them.

use std::time::Instant;

use okaywal::{Configuration, LogVoid, WriteAheadLog};

use crate::{Failure, Load, Peer, repeat};

pub struct Log(WriteAheadLog);

impl Log {
    pub fn open(load: &Load) -> Result<Self, Failure> {
        Ok(Self(Configuration::default_for(&load.dir).open(LogVoid)?))
    }
}

impl Peer for Log {
    fn produce(&self, _: usize, body: &[u8], end: Instant) -> Result<u64, Failure> {
        repeat(true, end, || {
            let mut entry = self.0.begin_entry()?;
            entry.write_chunk(body)?;
            entry.commit()?;
            Ok(1)
        })
    }

    /// Its own checkpoint thread does this.
    fn trim(&self) -> Result<(), Failure> {
        Ok(())
    }
}
