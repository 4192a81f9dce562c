//! `dump` and `recover`.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use uringlog::{LogOffset, Options, Record, Store};

use crate::units::show_size;
use crate::{invalid_is_usage, json};

pub fn dump(dir: &Path, options: Options) -> Result<()> {
    print_records(Store::open_read_only(dir, options).map_err(invalid_is_usage)?.scan(LogOffset(0)))
}

/// Prints records up to the first error.
pub fn print_records(mut records: impl Iterator<Item = uringlog::Result<Record>>) -> Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let printed = records.try_for_each(|record| Ok(json::write_record(&mut out, &record?)?));
    out.flush()?;
    printed
}

pub fn recover(dir: &Path, options: Options) -> Result<()> {
    let store = Store::open(dir, options.create(false)).map_err(invalid_is_usage)?;
    store.close()?;
    let Some(recovery) = store.recovery() else { return Ok(()) };
    let mut out = io::stdout().lock();
    writeln!(
        out,
        "last writer       {}",
        if recovery.clean { "closed the store" } else { "did not close the store" }
    )?;
    writeln!(out, "log               offsets {} to {}", store.stats().min_offset, recovery.end)?;
    writeln!(out, "checked           {}", show_size(recovery.checked_bytes))?;
    writeln!(out, "erased past end   {}", show_size(recovery.erased_bytes))?;
    writeln!(out, "removed segments  {}", recovery.removed_segments)?;
    Ok(())
}
