//! Sizes, durations and counts as people write and read them.

use std::fmt::Display;
use std::ops::RangeInclusive;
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

/// A whole number, which may end in `k` for thousands or `M` for millions, as in `10k` or `1.5M`.
pub fn count(text: &str) -> Result<u64, String> {
    let (number, zeros) = match text.strip_suffix(['k', 'K']) {
        Some(number) => (number, 3),
        None => text.strip_suffix('M').map_or((text, 0), |number| (number, 6)),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let has_digits = whole.ends_with(|last: char| last.is_ascii_digit());
    // Moving the decimal point in the text avoids rounding: 1.5k becomes 1500.
    match format!("{whole}{fraction:0<zeros$}").parse() {
        Ok(count) if has_digits && fraction.len() <= zeros => Ok(count),
        _ => Err("expected a whole number such as 500, 10k or 1.5M".to_owned()),
    }
}

/// A parser for a [`count`] that must lie in `range`.
pub fn count_in<T>(range: RangeInclusive<T>) -> impl Fn(&str) -> Result<T, String> + Clone
where
    T: Copy + Display + PartialOrd + TryFrom<u64>,
{
    move |text| match T::try_from(count(text)?) {
        Ok(count) if range.contains(&count) => Ok(count),
        _ => Err(format!("expected a number from {} to {}", range.start(), range.end())),
    }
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

/// It is bounded, since `1m` in place of `1ms` would look like a hang.
pub fn sync_interval(text: &str) -> Result<Duration, String> {
    let duration = duration(text)?;
    if duration > Duration::from_secs(1) { Err("expected at most 1s".to_owned()) } else { Ok(duration) }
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

/// A duration that a user has set, without rounding: in seconds if they are whole, and else in milliseconds.
pub fn show_duration(duration: Duration) -> String {
    if duration.subsec_nanos() == 0 {
        format!("{} s", duration.as_secs())
    } else {
        format!("{} ms", duration.as_nanos() as f64 / 1e6)
    }
}

pub fn show_count(count: f64) -> String {
    indicatif::HumanCount(count.round() as u64).to_string()
}

#[test]
fn counts_take_thousands_and_millions() {
    let counts = ["0", "500", "10k", "10K", "1.5k", "2M", "0.000001M"].map(|text| count(text).unwrap());
    assert_eq!(counts, [0, 500, 10_000, 10_000, 1500, 2_000_000, 1]);
    for text in ["", "k", "+k", "1.5", "1.0005k", "-1k", "10m", "1e3", "1kk", "1.2.3M", "99999999999999999M"]
    {
        assert!(count(text).is_err(), "{text}");
    }
}
