//! The results as a table and in sentences, which the terminal and the page share.

use super::advice;
use super::ratio::{Ratio, Verdict};
use super::results::{Results, Row};
use crate::load::describe_missed_rate;
use crate::spread::Spread;
use crate::terminal::{plain, table};
use crate::units::{show_count, show_micros, show_size};

/// The table that gives the answer. Its third to fifth columns are numbers.
pub fn verdict_table(results: &Results) -> ([String; 6], Vec<Vec<String>>) {
    let is_at_rate = results.workload.rate.is_some();
    let reference = advice::name(&results.strategies[0]);
    let against = format!("{} against {reference}", if is_at_rate { "p99" } else { "msgs/s" });
    let cells = |row: &Row| {
        let ratio = if is_at_rate { row.p99_against_default } else { row.against_default };
        let verdict = match row.verdict {
            None => "the reference",
            Some(Verdict::Better) if is_at_rate => "lower p99",
            Some(Verdict::Worse) if is_at_rate => "higher p99",
            Some(Verdict::Better) => "faster",
            Some(Verdict::Worse) => "slower",
            Some(Verdict::Same) => "the same, to within 5%",
            Some(Verdict::Undecided) => "undecided",
        };
        vec![
            row.strategy.to_owned(),
            verdict.to_owned(),
            ratio.filter(|_| row.verdict.is_some()).as_ref().map_or("-".to_owned(), Ratio::to_string),
            mark_if_missed(row.msgs_per_sec.median, row.rate_missed),
            show_micros(row.ack_p99_us.median),
            row.power_cut_loses.clone(),
        ]
    };
    let header = ["strategy", "verdict", &against, "msgs/s", "ack p99", "a power cut loses"];
    (header.map(str::to_owned), results.strategies.iter().map(cells).collect())
}

pub const DETAILS_HEADER: [&str; 9] =
    ["strategy", "io", "runs", "of floor", "cpu/msg", "ack p50", "p99.9", "msgs/sync", "disk/log"];

pub fn details(row: &Row) -> Vec<String> {
    vec![
        row.strategy.to_owned(),
        row.io.to_owned(),
        row.rounds.len().to_string(),
        row.share_of_floor.map_or("-".to_owned(), |share| format!("{:.0}%", share * 100.0)),
        row.cpu_us_per_message.map_or("-".to_owned(), |micros| show_micros(micros.median)),
        show_micros(row.ack_p50_us.median),
        show_micros(row.ack_p999_us.median),
        show_count(row.msgs_per_sync.median),
        format!("{:.2}×", row.write_amplification.median),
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

/// What a reader must know before acting on the recommendation.
pub fn alerts(results: &Results) -> Vec<String> {
    let mut lines: Vec<String> =
        results.warnings.iter().map(|warning| format!("WARNING: {warning}.")).collect();
    lines.extend(missed_rates(results));
    if let Some(row) = results.strategies.iter().find(|row| !row.verified) {
        lines.push(format!("The messages of {} were NOT read back as they were sent.", row.strategy));
    }
    if let Some(slo) = results.slo.as_ref().filter(|slo| slo.recommended.is_none()) {
        lines.push(format!("No strategy kept {} at any rate that was tried.", slo.objective));
    }
    if results.interrupted {
        lines.push("The comparison was interrupted.".into());
    }
    lines.extend(results.regressions.iter().flatten().map(|what| format!("Regression in {what}.")));
    lines
}

/// What explains the tables.
pub fn findings(results: &Results) -> Vec<String> {
    let rows = &results.strategies;
    let mut lines: Vec<String> = results.undecided.iter().cloned().collect();
    let is_of_interest =
        |row: &&Row| [results.reference, results.recommendation.strategy].contains(&row.strategy);
    for row in rows.iter().filter(is_of_interest) {
        lines.extend(row.tail.iter().map(|tail| format!("With {}, {tail}.", row.strategy)));
    }
    lines.push(format!("The device: {}.", plain(results.host.device.describe())));
    if let Some(floor) = &results.floor {
        lines.push(format!(
            "The floor: with {} in flight, bare durable writes of {} reached {} messages per second.",
            show_count(floor.window as f64),
            show_size(floor.write_bytes),
            show_count(floor.msgs_per_sec.median)
        ));
        lines.push(format!(
            "A write that a sync follows was {} as fast as one with O_DSYNC.",
            floor.sync_after_write
        ));
    }
    let growing: Vec<&str> = rows.iter().filter(|row| !row.steady_state).map(|row| row.strategy).collect();
    if !growing.is_empty() {
        let which = if growing.len() == rows.len() { "any strategy".to_owned() } else { growing.join(", ") };
        lines.push(format!(
            "Retention had not yet freed a segment for {which}, so those figures are of a log that grows."
        ));
    }
    for skipped in &results.skipped {
        lines.push(format!("Skipped {}: {}.", skipped.name, plain(&skipped.reason)));
    }
    if let Some(ratio) = results.slower_host {
        lines.push(format!(
            "The floor is {ratio} the baseline's, so this host is slower. That much is no regression."
        ));
    }
    if results.regressions.as_ref().is_some_and(Vec::is_empty) {
        lines.push("No regression against the baseline was shown.".into());
    }
    if rows.iter().all(|row| row.verified) {
        lines.push(
            "All messages were counted, and those that retention had left were read back and verified."
                .into(),
        );
    }
    lines
}

pub fn rate_cells(row: &Row) -> Vec<String> {
    vec![row.strategy.to_owned(), row.show_slo_rate()]
}

pub const RATES_HEADER: [&str; 2] = ["strategy", "highest msgs/s within the bound"];

pub fn for_terminal(results: &Results) -> String {
    let rows = &results.strategies;
    let advice = &results.recommendation;
    let (header, verdicts) = verdict_table(results);
    let mut parts = vec![
        format!("{}\n    {}\n    {}", advice.reason, advice.flags, advice.rust),
        alerts(results).join("\n"),
        plain(results.workload.describe()),
        table(&header.each_ref().map(String::as_str), verdicts, |column| (2..5).contains(&column)),
        table(&DETAILS_HEADER, rows.iter().map(details), |column| column > 1),
    ];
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
    if results.slo.is_some() {
        parts.push(table(&RATES_HEADER, rows.iter().map(rate_cells), |column| column > 0));
    }
    parts.push(findings(results).join("\n"));
    parts.retain(|part| !part.is_empty());
    parts.join("\n\n") + "\n"
}
