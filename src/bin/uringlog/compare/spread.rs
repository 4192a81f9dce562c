//! One figure over several rounds, and whether two differ by more than the noise.

use serde::{Deserialize, Serialize};

/// Medians that are closer than this fraction are a tie, however steady the rounds were.
const LEAST_DIFFERENCE: f64 = 0.05;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    pub fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.collect();
        values.sort_by(f64::total_cmp);
        let at = |at: usize| values.get(at).copied().unwrap_or_default();
        let last = values.len().saturating_sub(1);
        Self { median: at(last / 2).midpoint(at(values.len() / 2)), min: at(0), max: at(last) }
    }

    /// As [`of`](Self::of), for a figure that some rounds lack. `None` if all do.
    pub fn of_any(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values = values.peekable();
        values.peek()?;
        Some(Self::of(values))
    }

    /// Two figures tie if the ranges of their rounds overlap, or their medians are close.
    pub fn ties(self, other: Self) -> bool {
        let overlap = self.min <= other.max && other.min <= self.max;
        let close = (self.median - other.median).abs() <= LEAST_DIFFERENCE * self.median.max(other.median);
        overlap || close
    }
}

/// Ranks the figures, from 1. All that tie with the best share its place, and the rest are ranked
/// in the same way.
pub fn places(spreads: &[Spread], higher_is_better: bool) -> Vec<usize> {
    let mut order: Vec<usize> = (0..spreads.len()).collect();
    order.sort_by(|&a, &b| spreads[a].median.total_cmp(&spreads[b].median));
    if higher_is_better {
        order.reverse();
    }
    let mut places = vec![0; spreads.len()];
    while let Some(&best) = order.first() {
        let place = spreads.len() - order.len() + 1;
        for tied in order.extract_if(.., |at| spreads[*at].ties(spreads[best])) {
            places[tied] = place;
        }
    }
    places
}

#[test]
fn overlapping_rounds_and_close_medians_are_ties() {
    let rounds = [
        [80.0, 100.0, 120.0],
        [10.0, 11.0, 12.0],
        [110.0, 130.0, 140.0],
        [50.0, 50.0, 50.0],
        [51.0, 51.0, 51.0],
    ];
    let spreads = rounds.map(|rounds| Spread::of(rounds.into_iter()));
    assert_eq!(places(&spreads, true), [1, 5, 1, 3, 3]);
    assert_eq!(places(&spreads, false), [4, 1, 4, 2, 2]);
    assert_eq!(Spread::of([4.0, 1.0].into_iter()).median, 2.5);
}
