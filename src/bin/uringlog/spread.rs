//! One figure over several rounds.

use serde::{Deserialize, Serialize};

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
}

#[test]
fn the_median_of_an_even_count_lies_between_two() {
    let Spread { median, min, max } = Spread::of([4.0, 1.0].into_iter());
    assert_eq!([median, min, max], [2.5, 1.0, 4.0]);
}
