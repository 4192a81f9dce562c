//! Opening a scratch store for a strategy.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use uringlog::{ErrorKind, Options, Store};

use super::steady;
use super::strategy::Strategy;
use crate::load::{Interrupt, Messages, StoreDir, Target, Workload};
use crate::settings::StoreArgs;
use crate::{Usage, invalid_is_usage};

/// Without `--warmup`, a run warms up for this long, and then until it is in the steady state.
const WARMUP: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Runner<'a> {
    pub dir: &'a Path,
    pub flags: &'a StoreArgs,
    /// What `--config` sets.
    pub base: Options,
    pub messages: Messages,
    pub interrupt: &'a Interrupt,
}

impl Runner<'_> {
    /// The stores of one `round` get the same messages.
    pub fn open(&self, strategy: Strategy, workload: &Workload, round: u32) -> Result<Target> {
        let scratch = StoreDir::scratch(self.dir)?;
        let (options, settled_at) =
            steady::with_retention(self.options(strategy, workload, &scratch), workload);
        // Paired runs must measure the same stretch of a replay, so its warm-up has a fixed length.
        let is_timed_replay = workload.replay.is_some() && workload.rate.is_some();
        let settle_at = settled_at.filter(|_| workload.warmup.is_none() && !is_timed_replay).unwrap_or(0);
        let workload = Workload { warmup: workload.warmup.or(Some(WARMUP)), ..workload.clone() };
        let mut target = Target::open(workload, self.messages.for_round(round), scratch, options)?;
        target.settle_at = settle_at;
        Ok(target)
    }

    pub fn options(&self, strategy: Strategy, workload: &Workload, scratch: &StoreDir) -> Options {
        let size = steady::segment_size(strategy.flush, workload, &self.messages);
        strategy.override_flags(self.flags).apply(scratch.fit_segment_size(self.base.clone(), size))
    }

    /// Why a direct strategy cannot run here, if it cannot. It needs `O_DIRECT`, and segments of whole blocks.
    pub fn refusal(&self, strategy: Strategy, workload: &Workload) -> Result<Option<anyhow::Error>> {
        if !strategy.is_direct() {
            return Ok(None);
        }
        let scratch = StoreDir::scratch(self.dir)?;
        let error = Store::open(&scratch.path, self.options(strategy, workload, &scratch)).err();
        let is_unsupported = error.as_ref().is_some_and(|error| error.kind() == ErrorKind::Unsupported);
        Ok(error.map(invalid_is_usage).filter(|error| is_unsupported || error.is::<Usage>()))
    }
}
