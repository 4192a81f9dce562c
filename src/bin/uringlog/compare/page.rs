//! The report as one HTML page, which needs no network and no script. The template escapes all text.

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use plotters::style::RGBColor;

use super::charts::{self, Axis, COLOURS, Line};
use super::results::{Results, Row};
use super::spread::Spread;
use super::{strategy, summary};
use crate::load::Percentiles;
use crate::units::{show_count, show_micros, show_size};

const WIDE: (u32, u32) = (1000, 420);
const SMALL: (u32, u32) = (540, 250);
const LATENCY: Axis = Axis {
    title: "",
    log: Some(10.0),
    label: |micros| show_micros(micros).replace(".00 ", " ").replace(".0 ", " "),
};
const RATE: Axis = Axis { title: "messages per second", log: None, label: show_count };

pub fn render(results: &Results) -> Result<String> {
    let rows = &results.strategies[..];
    let host = &results.host;
    let rounds = rows.first().map_or(0, |row| row.rounds.len());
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
                h1 { "Flush strategies on " (host.name) }
                p { (results.workload.describe()) "; " (rounds) " × " (results.seconds_per_round) " s for each strategy, interleaved" }
                ul { @for line in summary::findings(results) { li { (line) } } }
                (table(&summary::HEADER, rows.iter().map(summary::cells), summary::is_number))
                p {
                    "Figures are medians of the rounds, and the spread is from the lowest round to the highest. Two \
                     strategies tie if their rounds overlap, or their medians are within 5%. Those that can lose \
                     messages are placed apart from those that cannot. The floor is what bare O_DIRECT, O_DSYNC writes \
                     reached on this device, with one write for all the messages in flight. The processor time \
                     includes the ring's workers and the load generator."
                }
                @if !backlog.is_empty() {
                    (section("Backlog", "How fast the consumers read while they were behind and the producers went on."))
                    (table(&summary::BACKLOG_HEADER, backlog.into_iter(), |column| column > 0))
                }
                @if let Some((sentence, snippets)) = summary::recommendation(results) {
                    (section("Recommendation", &sentence))
                    @if !snippets.is_empty() { pre { (snippets.join("\n")) } }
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
                (section("Latency over time", "Each strategy's typical round. A grey line marks a roll to a new segment."))
                div.grid { @for row in rows { figure { figcaption { (row.strategy) } (over_time(row)?) } } }
                (section("Group sizes", "How many appends one sync covered."))
                (group_sizes(rows)?)
                (section("Write amplification", "It counts the queues, the index, and what other programs wrote meanwhile."))
                (bars(rows, amplification, |row| row.write_amplification)?)
                h2 { "The host" }
                table { @for (name, fact) in facts { tr { th { (name) } td { (fact) } } } }
            }
        }
    };
    Ok(page.into_string())
}

fn section(title: &str, text: &str) -> Markup {
    html! { h2 { (title) } p { (text) } }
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
    COLOURS[strategy::ALL.iter().position(|strategy| strategy.name == row.strategy).unwrap_or(0)]
}

/// A line for each strategy.
fn line_chart(rows: &[Row], x: Axis, y: Axis, points: fn(&Row) -> Vec<(f64, f64)>) -> Result<Markup> {
    let lines: Vec<Line> = rows
        .iter()
        .map(|row| Line { name: row.strategy, colour: colour(row), points: points(row) })
        .collect();
    charts::lines(WIDE, x, y, &lines, &[]).map(PreEscaped)
}

fn bars(rows: &[Row], x: Axis, figure: fn(&Row) -> Spread) -> Result<Markup> {
    let bars: Vec<_> = rows.iter().map(|row| (row.strategy, colour(row), figure(row))).collect();
    charts::bars(WIDE.0, x, &bars).map(PreEscaped)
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
    charts::bars(WIDE.0, RATE, &bars).map(PreEscaped)
}

fn by_percentile(rows: &[Row]) -> Result<Markup> {
    let label = |one_in: f64| {
        format!("{:.*}%", (one_in.log10().round() as usize).saturating_sub(2), 100.0 - 100.0 / one_in)
    };
    line_chart(rows, Axis { title: "percentile", log: Some(10.0), label }, LATENCY, |row| {
        row.ack_curve.iter().map(|&(quantile, micros)| (1.0 / (1.0 - quantile), micros)).collect()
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
    let lines = [line("max", 9, |it| it.max), line("p99", 8, |it| it.p99), line("p50", 0, |it| it.p50)];
    let seconds =
        Axis { title: "seconds", log: None, label: |seconds| ((seconds * 1e3).round() / 1e3).to_string() };
    charts::lines(SMALL, seconds, LATENCY, &lines, &round.rolls).map(PreEscaped)
}
