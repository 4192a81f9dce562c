//! What goes to standard error, and tables.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// Prints one line on standard error.
pub fn say(text: impl Display) {
    // There is nowhere to report that standard error is closed.
    let _ = writeln!(io::stderr(), "{}", plain(text));
}

/// The text with its control characters escaped, since they may come from a user's data.
pub fn plain(text: impl Display) -> String {
    let mut line = String::new();
    for character in text.to_string().chars() {
        if character.is_control() { line.extend(character.escape_default()) } else { line.push(character) }
    }
    line
}

/// Whether the other end of a pipe on standard output has gone.
pub fn stdout_is_closed() -> bool {
    let stdout = io::stdout();
    let mut polled = [PollFd::new(&stdout, PollFlags::empty())];
    poll(&mut polled, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

/// Prints the library's warnings. Its errors reach the user as results.
pub fn show_warnings() {
    tracing_subscriber::fmt()
        .with_max_level(Level::WARN)
        .with_writer(io::stderr)
        .event_format(Warnings)
        .init();
}

struct Warnings;

impl<S, N> FormatEvent<S, N> for Warnings
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        // openraft warns of each request that fails. The library says what is behind that, once.
        if *event.metadata().level() != Level::WARN || event.metadata().target().starts_with("openraft") {
            return Ok(());
        }
        let mut text = String::new();
        context.format_fields(Writer::new(&mut text), event)?;
        writeln!(out, "warning: {}", plain(text))
    }
}

/// A bar that shows only on a terminal, and disappears when dropped.
pub fn progress(label: &str, len: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {bar:30} {percent:>3}% {msg}");
    ProgressBar::new(len)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_prefix(label.to_owned())
}

/// As [`progress`], for work whose length is not known.
pub fn spinner(label: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {spinner} {elapsed}");
    let spinner = ProgressBar::new_spinner()
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()))
        .with_message(label);
    if !spinner.is_hidden() {
        start_ticker(&spinner);
    }
    spinner
}

/// Animates the spinner until it is finished or dropped. If no thread can be started, the spinner stands
/// still, where indicatif's own ticker would panic.
fn start_ticker(spinner: &ProgressBar) {
    spinner.tick();
    let weak = spinner.downgrade();
    let _ = thread::Builder::new().name("spinner".into()).spawn(move || {
        loop {
            thread::sleep(Duration::from_millis(100));
            match weak.upgrade() {
                Some(spinner) if !spinner.is_finished() => spinner.tick(),
                _ => return,
            }
        }
    });
}

/// A table without rules. The columns that `is_number` picks are aligned to the right.
pub fn table(
    header: &[&str],
    rows: impl IntoIterator<Item = Vec<String>>,
    is_number: impl Fn(usize) -> bool,
) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header.to_vec())
        .add_rows(rows.into_iter().map(|row| row.iter().map(plain).collect::<Vec<_>>()));
    for (at, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if is_number(at) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}
