//! Sizes, durations and counts as people write and read them.

use std::time::Duration;

use bytesize::ByteSize;

pub fn size(text: &str) -> Result<u64, String> {
    text.parse()
        .map(|size: ByteSize| size.0)
        .map_err(|_| "expected a size such as 1024, 64KiB or 1GiB".to_owned())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    let duration = humantime::parse_duration(text).map_err(|_| "expected a duration such as 500ms or 5s")?;
    if duration > 100 * YEAR { Err("expected at most 100 years".to_owned()) } else { Ok(duration) }
}

pub fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "expected more than zero".to_owned())
}

pub fn show_size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

/// Three significant digits, in the unit that suits.
pub fn show_micros(micros: f64) -> String {
    let (value, unit) = match micros {
        ..999.5 => (micros, "µs"),
        ..999_500.0 => (micros / 1e3, "ms"),
        _ => (micros / 1e6, "s"),
    };
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {unit}")
}

pub fn show_count(count: f64) -> String {
    indicatif::HumanCount(count.round() as u64).to_string()
}
