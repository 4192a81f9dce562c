//! Runs at chosen rates: the sweep, and the search for the highest rate that meets a latency objective.

use anyhow::Result;

use super::objective::Objective;
use super::results::{Advice, Probe, Row};
use crate::load::{Outcome, Report};

/// The sweep's rates, as shares of what a strategy does at full speed.
const SWEEP: [f64; 6] = [0.03, 0.1, 0.3, 0.5, 0.7, 0.9];
/// The search halves, so often, the range from this share of full speed up to all of it.
const LOWEST: f64 = 0.005;
const HALVINGS: usize = 6;
/// The search's last step is about 9%, so rates closer than this are a tie.
const TIE: f64 = 0.1;

/// Runs a strategy at a rate. `None` once the user has interrupted.
pub type Runner<'a> = dyn FnMut(&'static str, u64) -> Result<Option<Report>> + 'a;

pub fn sweep(rows: &mut [Row], run: &mut Runner<'_>) -> Result<()> {
    for share in SWEEP {
        for row in rows.iter_mut() {
            let rate = rate(row.msgs_per_sec.median * share);
            let Some(Report { outcome: Outcome { messages, msgs_per_sec, ack_us, .. }, .. }) =
                run(row.strategy, rate)?
            else {
                return Ok(());
            };
            row.sweep.extend((messages > 0).then_some(Probe { rate, msgs_per_sec, ack_us }));
        }
    }
    Ok(())
}

/// A rate passes if most of `rounds` runs keep it within the objective. `None` if the user interrupted.
pub fn search(
    rows: &mut [Row],
    objective: Objective,
    rounds: u32,
    run: &mut Runner<'_>,
) -> Result<Option<Advice>> {
    let mut ranges: Vec<(f64, f64)> =
        rows.iter().map(|row| (row.msgs_per_sec.median * LOWEST, row.msgs_per_sec.median)).collect();
    for _ in 0..HALVINGS {
        for (row, (low, high)) in rows.iter_mut().zip(&mut ranges) {
            let middle = (*low * *high).sqrt();
            let (mut passed, mut failed) = (0, 0);
            while passed * 2 <= rounds && failed * 2 < rounds {
                let Some(report) = run(row.strategy, rate(middle))? else { return Ok(None) };
                *if objective.is_met_by(&report) { &mut passed } else { &mut failed } += 1;
            }
            if passed * 2 > rounds {
                (*low, row.slo_rate) = (middle, Some(rate(middle)));
            } else {
                *high = middle;
            }
        }
    }
    let rates: Vec<_> =
        rows.iter().filter_map(|row| Some((row.strategy, row.durable, row.slo_rate?))).collect();
    Ok(Some(advise(objective, &rates)))
}

/// Takes each passing strategy's name, whether it is durable, and its rate. Durability comes before speed.
fn advise(objective: Objective, rates: &[(&'static str, bool, u64)]) -> Advice {
    let (durable, best) = rates.iter().map(|&(_, durable, rate)| (durable, rate)).max().unwrap_or_default();
    let mut leaders =
        rates.iter().filter(|it| it.1 == durable && it.2 as f64 >= best as f64 * (1.0 - TIE)).map(|it| it.0);
    Advice { objective, recommended: leaders.next(), tied_with: leaders.collect() }
}

fn rate(per_second: f64) -> u64 {
    (per_second as u64).max(1)
}

#[test]
fn the_advice_is_the_fastest_durable_strategy_and_the_earliest_of_a_tie() {
    let objective = "p999=2ms".parse().unwrap();
    let rates = [("slow", true, 50), ("first", true, 95), ("best", true, 100), ("lossy", false, 900)];
    let advice = advise(objective, &rates);
    assert_eq!((advice.recommended, advice.tied_with), (Some("first"), vec!["best"]));
    assert_eq!(advise(objective, &rates[3..]).recommended, Some("lossy"));
    assert_eq!((advise(objective, &[]).recommended, objective.to_string()), (None, "p99.9=2ms".into()));
    assert!(
        ["p99", "99=1s", "p101=1s", "pNaN=1s", "p99=0s"]
            .iter()
            .all(|text| text.parse::<Objective>().is_err())
    );
}
