//! What the benchmarks share: a store on the disk that has the build, and paired rounds.

use std::error::Error;

use tempfile::TempDir;
use uringlog::{Options, Store};

pub type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const ROUNDS: usize = 9;

pub fn open(options: Options) -> Result<(Store, TempDir)> {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    Ok((Store::open(dir.path(), options)?, dir))
}

/// Prints the median of `ROUNDS` figures, with their quartiles.
pub fn report(what: &str, goal: &str, mut round: impl FnMut(usize) -> Result<f64>) -> Result {
    let mut figures: Vec<f64> = (0..ROUNDS).map(&mut round).collect::<Result<_>>()?;
    figures.sort_by(f64::total_cmp);
    let [low, median, high] = [1, 2, 3].map(|quarter| figures[(ROUNDS - 1) * quarter / 4]);
    println!("{what}: {median:.2} ({low:.2} to {high:.2}); goal: {goal}");
    Ok(())
}

/// The rate of `ours` as a share of that of `plain`. They take turns at going first.
pub fn paired(round: usize, ours: impl Fn() -> Result<f64>, plain: impl Fn() -> Result<f64>) -> Result<f64> {
    if round.is_multiple_of(2) {
        return Ok(ours()? / plain()?);
    }
    let plain = plain()?;
    Ok(ours()? / plain)
}
