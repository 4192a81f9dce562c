//! The results as a table and in sentences, which the terminal and the page share.

use super::results::{Results, Row};
use super::spread::Spread;
use crate::load::describe_missed_rate;
use crate::terminal::{plain, table};
use crate::units::{show_count, show_micros, show_size};

pub const HEADER: [&str; 14] = [
    "strategy",
    "io",
    "place",
    "msgs/s",
    "spread",
    "of floor",
    "cpu/msg",
    "ack p50",
    "p99",
    "spread",
    "p99.9",
    "msgs/sync",
    "disk/log",
    "a power cut loses",
];

pub fn is_number(column: usize) -> bool {
    (3..13).contains(&column)
}

pub fn cells(row: &Row) -> Vec<String> {
    let spread = |Spread { median, min, max }: Spread| match row.rounds.len() {
        1 => "?".to_owned(),
        _ => format!("{:.0}%", (max - min) / median.max(f64::MIN_POSITIVE) * 100.0),
    };
    vec![
        row.strategy.to_owned(),
        row.io.to_owned(),
        format!("{} {}{}", class(row.durable), row.place, if row.tied_with.is_empty() { "" } else { " tie" }),
        mark_if_missed(row.msgs_per_sec.median, row.rate_missed),
        spread(row.msgs_per_sec),
        row.share_of_floor.map_or("-".to_owned(), |share| format!("{:.0}%", share * 100.0)),
        row.cpu_us_per_message.map_or("-".to_owned(), |micros| show_micros(micros.median)),
        show_micros(row.ack_p50_us.median),
        show_micros(row.ack_p99_us.median),
        spread(row.ack_p99_us),
        show_micros(row.ack_p999_us.median),
        show_count(row.msgs_per_sync.median),
        format!("{:.2}×", row.write_amplification.median),
        row.power_cut_loses.clone(),
    ]
}

fn mark_if_missed(msgs_per_sec: f64, rate_missed: bool) -> String {
    let count = show_count(msgs_per_sec);
    if rate_missed { format!("MISSED {count}") } else { count }
}

pub const BACKLOG_HEADER: [&str; 5] =
    ["strategy", "backlog read/s", "caught up", "after", "unread at the end"];

/// A row for each strategy, or none without `--backlog`.
pub fn backlog_rows(results: &Results) -> Vec<Vec<String>> {
    let cells = |row: &Row| {
        let backlog = row.backlog.as_ref()?;
        Some(vec![
            row.strategy.to_owned(),
            show_count(backlog.read_msgs_per_sec.median),
            format!("{} of {} rounds", backlog.rounds_caught_up, row.rounds.len()),
            backlog.caught_up_seconds.map_or("never".to_owned(), |seconds| show_micros(seconds.median * 1e6)),
            show_count(backlog.unread.median),
        ])
    };
    results.strategies.iter().filter_map(cells).collect()
}

/// A sentence for each strategy that did not hold `--rate`.
fn missed_rates(results: &Results) -> Vec<String> {
    let Some(asked) = results.workload.rate else { return Vec::new() };
    let sentence = |row: &Row| {
        let outcomes = row.rounds.iter().map(|round| &round.report.outcome);
        let missed: Vec<f64> = outcomes.filter(|it| it.rate_missed).map(|it| it.msgs_per_sec).collect();
        let reached = Spread::of_any(missed.iter().copied())?.median;
        Some(format!(
            "RATE MISSED: in {} of {} rounds, \"{}\" {}.",
            missed.len(),
            row.rounds.len(),
            row.strategy,
            describe_missed_rate(reached, asked)
        ))
    };
    results.strategies.iter().filter_map(sentence).collect()
}

/// What to conclude from the table.
pub fn findings(results: &Results) -> Vec<String> {
    let rows = &results.strategies;
    let mut lines = missed_rates(results);
    let best = if results.workload.rate.is_some() { "By p99, the best" } else { "The fastest" };
    for durable in [true, false] {
        if let Some(row) = rows.iter().find(|row| row.durable == durable && row.place == 1) {
            lines.push(format!(
                "{best} {} strategy: \"{}\"{}.",
                class(durable),
                row.strategy,
                tie(&row.tied_with)
            ));
        }
    }
    if let Some(floor) = &results.floor {
        lines.push(format!(
            "The floor: with {} in flight, bare durable writes of {} reached {} messages per second.",
            show_count(floor.window as f64),
            show_size(floor.write_bytes),
            show_count(floor.msgs_per_sec.median)
        ));
    }
    for skipped in &results.skipped {
        lines.push(format!("Skipped {}: {}.", skipped.name, plain(&skipped.reason)));
    }
    if rows.iter().any(|row| row.rounds.len() == 1) {
        lines.push("One round cannot show the noise, so a small difference may be chance.".into());
    }
    lines.push(match rows.iter().find(|row| !row.verified) {
        Some(row) => format!("The messages of {} were NOT read back as they were sent.", row.strategy),
        None => "Every run's messages were read back and verified.".into(),
    });
    if results.interrupted {
        lines.push("The comparison was interrupted.".into());
    }
    match results.regressions.as_deref() {
        Some([]) => lines.push("Nothing has regressed against the baseline.".into()),
        Some(found) => lines.extend(found.iter().map(|what| format!("Regression in {what}."))),
        None => {}
    }
    lines
}

/// With `--slo`: the recommendation as a sentence, and the flags and the Rust code that choose it.
pub fn recommendation(results: &Results) -> Option<(String, Vec<&str>)> {
    let slo = results.slo.as_ref()?;
    let Some(row) = results.strategies.iter().find(|row| Some(row.strategy) == slo.recommended) else {
        return Some((format!("No strategy kept {} at any rate that was tried.", slo.objective), Vec::new()));
    };
    let objective = slo.objective;
    let name = row.strategy;
    let rate = slo_rate(row);
    let tie = tie(&slo.tied_with);
    let sentence = format!(
        "For {objective}, use \"{name}\"{tie}. It kept {rate} per second, and a power cut loses {}.",
        row.power_cut_loses
    );
    Some((sentence, vec![&row.flags, &row.rust]))
}

pub fn rate_cells(row: &Row) -> Vec<String> {
    vec![row.strategy.to_owned(), slo_rate(row)]
}

fn slo_rate(row: &Row) -> String {
    row.slo_rate.map_or("none".into(), |rate| show_count(rate as f64))
}

pub const RATES_HEADER: [&str; 2] = ["strategy", "highest msgs/s within the bound"];

pub fn for_terminal(results: &Results) -> String {
    let rows = &results.strategies;
    let mut parts =
        vec![plain(results.workload.describe()), table(&HEADER, rows.iter().map(cells), is_number)];
    let backlog = backlog_rows(results);
    if !backlog.is_empty() {
        parts.push(table(&BACKLOG_HEADER, backlog, |column| column > 0));
    }
    let points = rows.iter().flat_map(|row| row.sweep.iter().map(|point| (row.strategy, point)));
    let points: Vec<Vec<String>> = points
        .map(|(name, point)| {
            let rates =
                [show_count(point.rate as f64), mark_if_missed(point.msgs_per_sec, point.rate_missed)];
            let latencies = [point.ack_us.p50, point.ack_us.p99, point.ack_us.p999].map(show_micros);
            [name.to_owned()].into_iter().chain(rates).chain(latencies).collect()
        })
        .collect();
    if !points.is_empty() {
        parts.push(table(
            &["strategy", "offered/s", "msgs/s", "ack p50", "p99", "p99.9"],
            points,
            |column| column > 0,
        ));
    }
    parts.push(findings(results).join("\n"));
    if let Some((sentence, snippets)) = recommendation(results) {
        parts.push(table(&RATES_HEADER, rows.iter().map(rate_cells), |column| column > 0));
        parts.push([&sentence[..]].into_iter().chain(snippets).collect::<Vec<_>>().join("\n    "));
    }
    parts.join("\n\n") + "\n"
}

fn class(durable: bool) -> &'static str {
    if durable { "durable" } else { "buffered" }
}

fn tie(others: &[&str]) -> String {
    if others.is_empty() { String::new() } else { format!(" (a tie with {})", others.join(", ")) }
}
