//! What to use, and why.

use std::time::Duration;

use super::ratio::{Ratio, SAME, Verdict};
use super::results::{Recommendation, Row, SloResult};
use super::strategy::DEFAULT;

/// The first row is the reference.
pub fn recommend(rows: &[Row], is_at_rate: bool, slo: Option<&SloResult>) -> Recommendation {
    let reference = name(&rows[0]);
    let within_bound =
        slo.and_then(|slo| Some((slo, rows.iter().find(|row| Some(row.strategy) == slo.recommended)?)));
    let candidates: Vec<Candidate> = rows.iter().map(|row| (row.durable, row.score)).collect();
    let row = within_bound.map_or(&rows[choose(&candidates)], |(_, row)| row);
    let gain = match (within_bound, row.against_default, row.p99_against_default) {
        (Some((slo, _)), ..) => {
            let other = format!(" against {} for {reference}", rows[0].show_slo_rate());
            let other = if row.strategy == rows[0].strategy { "" } else { &other };
            format!("it kept {} up to {} messages a second{other}", slo.objective, row.show_slo_rate())
        }
        _ if row.strategy == rows[0].strategy => no_gain(rows, is_at_rate),
        (None, _, Some(p99)) if is_at_rate => format!("its p99 is {p99} that of {reference}"),
        (None, Some(throughput), _) => format!("its throughput is {throughput} that of {reference}"),
        (None, None, _) => "it is the first durable strategy that has run".to_owned(),
    };
    let chosen = if row.strategy == DEFAULT.name {
        format!("the default, {}", row.strategy)
    } else {
        row.strategy.to_owned()
    };
    let reason = format!("Use {chosen}: {gain}, and a power cut loses {}.", row.power_cut_loses);
    Recommendation { strategy: row.strategy, flags: row.flags.clone(), rust: row.rust.clone(), reason }
}

/// What the text calls the reference.
pub fn name(reference: &Row) -> &'static str {
    if reference.strategy == DEFAULT.name { "the default" } else { reference.strategy }
}

fn no_gain(rows: &[Row], is_at_rate: bool) -> String {
    let class = if rows[0].durable { "durable " } else { "" };
    let rivals = || rows[1..].iter().filter(|row| row.durable == rows[0].durable);
    let better =
        if is_at_rate { "have a p99 that is more than 10% lower" } else { "be more than 10% faster" };
    match rivals().next() {
        None => format!("it is the only {class}strategy that has run"),
        Some(_) => format!("no other {class}strategy was shown to {better}"),
    }
}

/// Whether a strategy is durable, and its score against the reference.
type Candidate = (bool, Option<Ratio>);

/// A strategy replaces the reference only if it was shown to be worth that, and one that can lose messages replaces none
/// that cannot. Of those within 5% of the best, the earliest wins.
fn choose(candidates: &[Candidate]) -> usize {
    let is_better = |&(durable, score): &Candidate| {
        durable == candidates[0].0 && score.is_some_and(Ratio::is_worth_a_change)
    };
    let median = |(_, score): &Candidate| score.map_or(0.0, |score| score.median);
    let best = candidates.iter().filter(|it| is_better(it)).map(median).fold(0.0, f64::max);
    candidates.iter().position(|it| is_better(it) && median(it) * SAME >= best).unwrap_or(0)
}

/// A sentence on the strategies that are neither better, worse nor the same, and on what would decide them.
pub fn undecided(rows: &[Row], time_per_run: Duration) -> Option<String> {
    let open: Vec<&Row> = rows
        .iter()
        .filter(|row| row.verdict == Some(Verdict::Undecided) && row.durable == rows[0].durable)
        .collect();
    let needed = |row: &Row| row.score.unwrap_or(Ratio::ONE).pairs_needed();
    let most = open.iter().map(|row| needed(row)).max()?;
    let runs = open.iter().map(|row| needed(row)).sum::<usize>() + most * open.len().div_ceil(2);
    let seconds = (time_per_run.as_secs_f64() * runs as f64 / 10.0).ceil() * 10.0;
    let each: Vec<String> =
        open.iter().map(|row| format!("{} needs about {} pairs", row.strategy, needed(row))).collect();
    let names: Vec<&str> = open.iter().map(|row| row.strategy).collect();
    Some(format!(
        "Undecided: {}. To decide, run again with --strategies {},{} --budget {seconds}s.",
        each.join(", "),
        rows[0].strategy,
        names.join(",")
    ))
}

#[test]
fn only_a_strategy_that_was_shown_to_be_better_replaces_the_default() {
    let scored = |durable, low, median, high| (durable, Some(Ratio { median, low, high, pairs: 10 }));
    let default = (true, Some(Ratio::ONE));
    let (same, undecided) = (scored(true, 1.03, 1.04, 1.05), scored(true, 0.9, 1.3, 1.8));
    let (better, close, best) =
        (scored(true, 1.11, 1.15, 1.2), scored(true, 1.2, 1.27, 1.3), scored(true, 1.2, 1.3, 1.4));
    let slight = scored(true, 1.05, 1.1, 1.15);
    let lossy = scored(false, 2.0, 3.0, 4.0);
    assert_eq!(choose(&[default, same, slight, undecided, lossy, (true, None)]), 0);
    assert_eq!(choose(&[default, undecided, better, lossy]), 2);
    assert_eq!(choose(&[default, better, close, best]), 2);
    assert_eq!(choose(&[(false, Some(Ratio::ONE)), lossy]), 1);
}
