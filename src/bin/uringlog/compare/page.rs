//! The report as one HTML page, which needs no network and no script. The template escapes all text.

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use plotters::style::RGBColor;

use super::charts::{self, Axis, COLOURS, Line};
use super::results::{Results, Row};
use super::{strategy, summary};
use crate::load::{Interval, Percentiles};
use crate::spread::Spread;
use crate::units::{show_count, show_micros, show_size};

const WIDE: (u32, u32) = (1000, 420);
const SMALL: (u32, u32) = (540, 250);
const LATENCY: Axis = Axis {
    title: "",
    log: Some(10.0),
    label: |micros| show_micros(micros).replace(".00 ", " ").replace(".0 ", " "),
};
const SECONDS: Axis = Axis { title: "seconds", log: None, label: show_plainly };
const RATE: Axis = Axis { title: "messages per second", log: None, label: show_count };

pub fn render(results: &Results) -> Result<String> {
    let rows = &results.strategies[..];
    let host = &results.host;
    let advice = &results.recommendation;
    let amplification =
        Axis {
            title: "device bytes for each byte of log", log: None, label: |times| format!("{times:.2}×")
        };
    let facts = [
        ("Host", host.name.clone()),
        ("Kernel", host.kernel.clone()),
        ("Processor", format!("{} × {}", host.cores, host.cpu)),
        ("Directory", host.dir.clone()),
        ("Filesystem", format!("{}. {}", host.filesystem, host.risk.unwrap_or_default())),
        ("Device", host.device.describe()),
        ("Segments", show_size(results.segment_size)),
        ("Measured", format!("{}, by uringlog {}", results.date, results.version)),
    ];
    let backlog = summary::backlog_rows(results);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Flush strategies on " (host.name) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                p.title { "Flush strategies on " (host.name) }
                h1 { (advice.reason) }
                pre { (advice.flags) "\n" (advice.rust) }
                @for line in summary::alerts(results) { p.alert { (line) } }
                (verdicts(results))
                p.note {
                    (results.workload.describe()) ". Each run measured for " (results.seconds_per_round) " s. A ratio is \
                     of runs that lay next to each other, and has its 95% confidence interval in brackets."
                }
                ul { @for line in summary::findings(results) { li { (line) } } }
                (section("Details", "Medians of the runs. The floor is what bare durable writes reached on this device. \
                    The processor time includes the ring's workers and the load generator."))
                (table(&summary::DETAILS_HEADER, rows.iter().map(summary::details), |column| column > 1))
                @if !backlog.is_empty() {
                    (section("Backlog", "How fast the consumers read while they were behind and the producers went on."))
                    (table(&summary::BACKLOG_HEADER, backlog.into_iter(), |column| column > 0))
                }
                @if let Some(slo) = &results.slo {
                    (section("Within the bound", &format!("The highest rate at which each strategy kept {}.", slo.objective)))
                    (table(&summary::RATES_HEADER, rows.iter().map(summary::rate_cells), |column| column > 0))
                }
                (section("Latency by percentile", "From the intended send time to the acknowledgement, over all rounds."))
                (by_percentile(rows)?)
                (section("Throughput", "Each whisker spans the rounds. The final flush is included."))
                (throughput(results)?)
                @if rows.iter().any(|row| !row.sweep.is_empty()) {
                    (section("Latency against throughput", "The p99 at rising rates, one run for each point."))
                    (line_chart(rows, Axis { log: Some(10.0), ..RATE }, LATENCY, |row| {
                        row.sweep.iter().map(|point| (point.msgs_per_sec, point.ack_us.p99)).collect()
                    })?)
                }
                (section("Second by second", "The whole comparison. Each point is a second of a run, or all of a shorter run."))
                (series(results)?)
                (section("Latency over time", "Each strategy's typical round. A grey line marks a roll to a new segment."))
                div.grid { @for row in rows { figure { figcaption { (row.strategy) } (over_time(row)?) } } }
                (section("Group sizes", "How many appends one sync covered."))
                (group_sizes(rows)?)
                (section("Write amplification", "It counts the queues, the index, and what other programs wrote meanwhile."))
                (bars(rows, amplification, |row| row.write_amplification)?)
                h2 { "The host" }
                table.facts { @for (name, fact) in facts { tr { th { (name) } td { (fact) } } } }
            }
        }
    };
    Ok(page.into_string())
}

fn section(title: &str, text: &str) -> Markup {
    html! { h2 { (title) } p { (text) } }
}

/// On a narrow screen each row becomes a card, so its cells carry their column's name.
fn verdicts(results: &Results) -> Markup {
    let (header, rows) = summary::verdict_table(results);
    let is_number = |column: usize| (2..5).contains(&column);
    html! {
        table.verdicts {
            tr.header { @for (at, name) in header.iter().enumerate() { th.number[is_number(at)] { (name) } } }
            @for row in rows {
                tr.chosen[row[0] == results.recommendation.strategy] {
                    @for (at, cell) in row.iter().enumerate() { td.number[is_number(at)] data-name=(header[at]) { (cell) } }
                }
            }
        }
    }
}

/// On a narrow screen a chart scrolls, where it would shrink until nobody could read it.
fn wide(svg: String) -> Markup {
    html! { div.scrolls.wide { (PreEscaped(svg)) } }
}

/// Each strategy's throughput, and then for the recommended one what may explain its p99.
fn series(results: &Results) -> Result<Markup> {
    let rows = &results.strategies;
    let line = |name: &'static str, colour: RGBColor, row: &Row, figure: fn(&Interval) -> Option<f64>| {
        let point = |(_, start, interval): (usize, f64, &Interval)| Some((start, figure(interval)?));
        Line { name, colour, points: results.intervals(row).into_iter().filter_map(point).collect() }
    };
    let rates: Vec<Line> =
        rows.iter().map(|row| line(row.strategy, colour(row), row, |it| Some(it.msgs_per_sec))).collect();
    let row = rows.iter().find(|row| row.strategy == results.recommendation.strategy).unwrap_or(&rows[0]);
    let latencies = [
        line("ack p99", COLOURS[0], row, |it| it.ack_p99_us),
        line("sync p99", COLOURS[10], row, |it| it.sync_p99_us),
    ];
    let losses = [
        line("steal", COLOURS[11], row, |it| Some(it.steal_ms / it.seconds)),
        line("throttled", COLOURS[2], row, |it| Some(it.throttled_ms / it.seconds)),
    ];
    let lost = Axis { title: "ms in a second", log: None, label: show_plainly };
    Ok(html! {
        (wide(charts::lines(WIDE, SECONDS, RATE, &rates, &[])?))
        div.grid {
            figure { figcaption { (row.strategy) ": acknowledgements and syncs" } (PreEscaped(charts::lines(SMALL, SECONDS, LATENCY, &latencies, &[])?)) }
            figure { figcaption { "Time that the host took from it" } (PreEscaped(charts::lines(SMALL, SECONDS, lost, &losses, &[])?)) }
        }
    })
}

fn show_plainly(value: f64) -> String {
    ((value * 1e3).round() / 1e3).to_string()
}

fn table(header: &[&str], rows: impl Iterator<Item = Vec<String>>, is_number: fn(usize) -> bool) -> Markup {
    html! {
        div.scrolls { table {
            tr { @for (at, name) in header.iter().enumerate() { th.number[is_number(at)] { (name) } } }
            @for row in rows { tr { @for (at, cell) in row.iter().enumerate() { td.number[is_number(at)] { (cell) } } } }
        } }
    }
}

fn colour(row: &Row) -> RGBColor {
    COLOURS[strategy::position(row.strategy).unwrap_or(0)]
}

/// A line for each strategy.
fn line_chart(rows: &[Row], x: Axis, y: Axis, points: fn(&Row) -> Vec<(f64, f64)>) -> Result<Markup> {
    let lines: Vec<Line> = rows
        .iter()
        .map(|row| Line { name: row.strategy, colour: colour(row), points: points(row) })
        .collect();
    charts::lines(WIDE, x, y, &lines, &[]).map(wide)
}

fn bars(rows: &[Row], x: Axis, figure: fn(&Row) -> Spread) -> Result<Markup> {
    let bars: Vec<_> = rows.iter().map(|row| (row.strategy, colour(row), figure(row))).collect();
    charts::bars(WIDE.0, x, &bars).map(wide)
}

/// A bar for each strategy and, at full speed, one for the floor.
fn throughput(results: &Results) -> Result<Markup> {
    let rows = &results.strategies;
    let mut bars: Vec<_> = rows.iter().map(|row| (row.strategy, colour(row), row.msgs_per_sec)).collect();
    if let Some(floor) = &results.floor
        && results.workload.rate.is_none()
    {
        bars.push(("floor (bare writes)", charts::MARK, floor.msgs_per_sec));
    }
    charts::bars(WIDE.0, RATE, &bars).map(wide)
}

fn by_percentile(rows: &[Row]) -> Result<Markup> {
    let label = |one_in: f64| {
        format!("{:.*}%", (one_in.log10().round() as usize).saturating_sub(2), 100.0 - 100.0 / one_in)
    };
    line_chart(rows, Axis { title: "percentile", log: Some(10.0), label }, LATENCY, |row| {
        let points = row.ack_curve.iter().map(|&(quantile, micros)| (1.0 / (1.0 - quantile), micros));
        // Further labels would overlap.
        points.filter(|point| point.0 < 9e5).collect()
    })
}

fn group_sizes(rows: &[Row]) -> Result<Markup> {
    let x = Axis { title: "appends in the group, up to", log: Some(2.0), label: show_count };
    line_chart(
        rows,
        x,
        Axis { title: "share of syncs", log: None, label: |share| format!("{share:.0}%") },
        |row| {
            let syncs: u64 = row.group_sizes.values().sum();
            row.group_sizes
                .iter()
                .map(|(&size, &count)| (size as f64, count as f64 * 100.0 / syncs as f64))
                .collect()
        },
    )
}

fn over_time(row: &Row) -> Result<Markup> {
    let Some(round) = row.typical_round() else { return Ok(Markup::default()) };
    let line = |name: &'static str, colour: usize, pick: fn(&Percentiles) -> f64| Line {
        name,
        colour: COLOURS[colour],
        points: round.timeline.iter().map(|(seconds, latency)| (*seconds, pick(latency))).collect(),
    };
    let lines = [line("max", 10, |it| it.max), line("p99", 9, |it| it.p99), line("p50", 0, |it| it.p50)];
    charts::lines(SMALL, SECONDS, LATENCY, &lines, &round.rolls).map(PreEscaped)
}
