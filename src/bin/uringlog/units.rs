//! Sizes, durations and counts as people write and read them.

use std::time::Duration;

use bytesize::ByteSize;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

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
    let duration = duration(text)?;
    if duration.is_zero() { Err("expected more than zero".to_owned()) } else { Ok(duration) }
}

/// Unix milliseconds, from that number, a date and time (local, unless it has an offset), or a duration ago.
pub fn time(text: &str) -> Result<i64, String> {
    if let Ok(millis) = text.parse::<i64>() {
        return Ok(millis);
    }
    if let Ok(time) = text.parse::<Timestamp>() {
        return Ok(time.as_millisecond());
    }
    if let Ok(local) = text.parse::<DateTime>()
        && let Ok(time) = local.to_zoned(TimeZone::system())
    {
        return Ok(time.timestamp().as_millisecond());
    }
    if let Ok(ago) = duration(text.trim_end_matches(" ago")) {
        return Ok(Timestamp::now().as_millisecond() - ago.as_millis() as i64);
    }
    Err("expected Unix milliseconds, a time such as 2026-01-31T12:00:00Z, or a duration ago such as 10m"
        .to_owned())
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
