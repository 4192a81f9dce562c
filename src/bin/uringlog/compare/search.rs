//! Runs at chosen rates: the sweep, and the search for the highest rate that meets a latency objective.

use anyhow::Result;

use super::objective::Objective;
use super::results::{Row, SloResult, SweepPoint};
use crate::load::{Outcome, Report};

/// The sweep's rates, as fractions of a strategy's full speed.
const SWEEP: [f64; 6] = [0.03, 0.1, 0.3, 0.5, 0.7, 0.9];
/// The search begins with the range from this fraction of full speed up to full speed.
const LOWEST: f64 = 0.005;
/// How often the search halves that range, on a logarithmic scale.
const HALVINGS: usize = 6;
/// The search's last step is about 9%, so rates closer than this are a tie.
const TIE: f64 = 0.1;

/// Runs a strategy at a rate. `None` once the user has interrupted.
pub type AtRate<'a> = dyn FnMut(&'static str, u64) -> Result<Option<Report>> + 'a;

pub fn sweep(rows: &mut [Row], run: &mut AtRate<'_>) -> Result<()> {
    for fraction in SWEEP {
        for row in rows.iter_mut() {
            let rate = rate(row.msgs_per_sec.median * fraction);
            let Some(report) = run(row.strategy, rate)? else { return Ok(()) };
            let Outcome { messages, msgs_per_sec, rate_missed, ack_us, .. } = report.outcome;
            if messages > 0 {
                row.sweep.push(SweepPoint { rate, msgs_per_sec, rate_missed, ack_us });
            }
        }
    }
    Ok(())
}

/// Finds each strategy's highest rate that meets the objective, by bisection. A rate passes if most of
/// `rounds` runs meet it. Returns `None` if the user interrupted.
pub fn search(
    rows: &mut [Row],
    objective: Objective,
    rounds: u32,
    run: &mut AtRate<'_>,
) -> Result<Option<SloResult>> {
    let mut ranges: Vec<(f64, f64)> =
        rows.iter().map(|row| (row.msgs_per_sec.median * LOWEST, row.msgs_per_sec.median)).collect();
    for _ in 0..HALVINGS {
        for (row, (low, high)) in rows.iter_mut().zip(&mut ranges) {
            let middle = (*low * *high).sqrt();
            let mut passed = 0;
            let mut failed = 0;
            while passed * 2 <= rounds && failed * 2 < rounds {
                let Some(report) = run(row.strategy, rate(middle))? else { return Ok(None) };
                if objective.is_met_by(&report) {
                    passed += 1;
                } else {
                    failed += 1;
                }
            }
            if passed * 2 > rounds {
                *low = middle;
                row.slo_rate = Some(rate(middle));
            } else {
                *high = middle;
            }
        }
    }
    let rates: Vec<_> =
        rows.iter().filter_map(|row| Some((row.strategy, row.durable, row.slo_rate?))).collect();
    Ok(Some(recommend(objective, &rates)))
}

/// Takes each passing strategy's name, whether it is durable, and its rate. A durable strategy wins
/// over any that is not, however fast that is.
fn recommend(objective: Objective, rates: &[(&'static str, bool, u64)]) -> SloResult {
    let (best_is_durable, best_rate) =
        rates.iter().map(|&(_, durable, rate)| (durable, rate)).max().unwrap_or_default();
    let mut leaders = rates
        .iter()
        .filter(|&&(_, durable, rate)| {
            durable == best_is_durable && rate as f64 >= best_rate as f64 * (1.0 - TIE)
        })
        .map(|&(name, ..)| name);
    SloResult { objective, recommended: leaders.next(), tied_with: leaders.collect() }
}

fn rate(per_second: f64) -> u64 {
    (per_second as u64).max(1)
}

#[test]
fn the_advice_is_the_fastest_durable_strategy_and_the_earliest_of_a_tie() {
    let objective = "p999=2ms".parse().unwrap();
    let rates = [("slow", true, 50), ("first", true, 95), ("best", true, 100), ("lossy", false, 900)];
    let advice = recommend(objective, &rates);
    assert_eq!((advice.recommended, advice.tied_with), (Some("first"), vec!["best"]));
    assert_eq!(recommend(objective, &rates[3..]).recommended, Some("lossy"));
    assert_eq!((recommend(objective, &[]).recommended, objective.to_string()), (None, "p99.9=2ms".into()));
    assert!(
        ["p99", "99=1s", "p101=1s", "pNaN=1s", "p99=0s"]
            .iter()
            .all(|text| text.parse::<Objective>().is_err())
    );
}
