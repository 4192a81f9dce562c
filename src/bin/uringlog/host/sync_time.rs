//! How long a small sync takes, and whether that can be believed.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::units::show_micros;

const SYNCS: usize = 200;
/// No disk makes a write durable in fewer microseconds.
const LEAST_MICROS: f64 = 10.0;

/// The microseconds that each of up to 200 writes of 1 KiB took with its sync. It stops after `time`.
pub fn time_syncs(dir: &Path, time: Duration) -> io::Result<Vec<f64>> {
    let file = tempfile::tempfile_in(dir)?;
    file.write_all_at(&vec![0; SYNCS * 1024], 0)?;
    file.sync_all()?;
    let mut micros = Vec::new();
    let began = Instant::now();
    while micros.is_empty() || (micros.len() < SYNCS && began.elapsed() < time) {
        let start = Instant::now();
        file.write_all_at(&[1; 1024], micros.len() as u64 * 1024)?;
        file.sync_data()?;
        micros.push(start.elapsed().as_secs_f64() * 1e6);
    }
    Ok(micros)
}

/// A warning without its full stop, if syncs that take this long cannot have reached a disk.
pub fn doubt_sync_time(micros: f64) -> Option<String> {
    (micros < LEAST_MICROS).then(|| {
        format!("syncs return in {}, which is too fast to have reached stable storage", show_micros(micros))
    })
}
