//! The ratio of two figures with its confidence interval, and what may be said of it.
//!
//! All work is on logarithms, so that half and twice weigh the same. The estimate is Hodges and Lehmann's, and the 95%
//! interval is that of Wilcoxon's test. Neither assumes a distribution, and a run that the host has disturbed moves them little.

use std::fmt;

use serde::Serialize;

use crate::spread::Spread;

/// Two figures are the same if the whole interval lies within this factor.
pub const SAME: f64 = 1.05;
/// They differ if it lies beyond this one. The margin keeps false claims rare although the interval is looked at after
/// each pair. And since it is less than `SAME`, enough pairs decide any ratio.
pub const DIFFERENT: f64 = 1.025;
/// A strategy is worth a change only if the whole interval lies beyond this one. A ratio itself moves by several percent
/// with the state of the host, so the next comparison might not find a smaller gain again.
const WORTH_A_CHANGE: f64 = 1.1;
/// An interval is narrow enough once its ends lie within this factor of each other.
const NARROW: f64 = 1.25;
/// Wilcoxon's test needs this many pairs.
const MIN_PAIRS: usize = 6;
/// For fewer, Student's t takes its place. These are its 97.5% points, from two pairs on.
const STUDENT: [f64; MIN_PAIRS - 2] = [12.706, 4.303, 3.182, 2.776];
const NORMAL: f64 = 1.96;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Ratio {
    pub median: f64,
    pub low: f64,
    pub high: f64,
    pub pairs: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Better,
    Worse,
    Same,
    Undecided,
}

impl Ratio {
    /// That of a figure to itself.
    pub const ONE: Self = Self { median: 1.0, low: 1.0, high: 1.0, pairs: 0 };

    /// Of each pair's first to its second. A pair with a zero does not count, and `None` means that none does.
    pub fn of_pairs(pairs: impl Iterator<Item = (f64, f64)>) -> Option<Self> {
        let logs: Vec<f64> =
            pairs.map(|(ours, theirs)| (ours / theirs).ln()).filter(|log| log.is_finite()).collect();
        let count = logs.len() as f64;
        if logs.len() >= MIN_PAIRS {
            let averages = (0..logs.len()).flat_map(|at| logs[at..].iter().map(move |log| (at, log)));
            let variance = count * (count + 1.0) * (2.0 * count + 1.0) / 24.0;
            return Self::of_ranks(
                averages.map(|(at, log)| log.midpoint(logs[at])).collect(),
                variance,
                logs.len(),
            );
        }
        let mean = logs.iter().sum::<f64>() / count;
        let error = (logs.iter().map(|log| (log - mean).powi(2)).sum::<f64>() / (count - 1.0) / count).sqrt();
        let half = logs.len().checked_sub(2).map_or(0.0, |at| STUDENT[at] * error);
        let [median, low, high] = [mean, mean - half, mean + half].map(f64::exp);
        (!logs.is_empty()).then_some(Self { median, low, high, pairs: logs.len() })
    }

    /// As [`of_pairs`](Self::of_pairs), for runs that cannot be paired: Wilcoxon's test for two samples. With few runs,
    /// the interval spans all that they allow.
    pub fn of_samples(ours: &[f64], theirs: &[f64]) -> Option<Self> {
        let logs = ours.iter().flat_map(|ours| theirs.iter().map(move |theirs| (ours / theirs).ln()));
        let variance = (ours.len() * theirs.len() * (ours.len() + theirs.len() + 1)) as f64 / 12.0;
        Self::of_ranks(logs.filter(|log| log.is_finite()).collect(), variance, ours.len().min(theirs.len()))
    }

    /// `variance` is that of the test's statistic, which says how many of the logarithms lie outside the interval.
    fn of_ranks(mut logs: Vec<f64>, variance: f64, pairs: usize) -> Option<Self> {
        logs.sort_by(f64::total_cmp);
        let median = Spread::of_any(logs.iter().copied())?.median.exp();
        let outside = (logs.len() as f64 / 2.0 - NORMAL * variance.sqrt() - 0.5).max(0.0) as usize;
        Some(Self { median, low: logs[outside].exp(), high: logs[logs.len() - 1 - outside].exp(), pairs })
    }

    /// For a figure of which less is better.
    pub fn inverse(self) -> Self {
        Self { median: 1.0 / self.median, low: 1.0 / self.high, high: 1.0 / self.low, ..self }
    }

    /// More is better.
    pub fn verdict(self) -> Verdict {
        match self {
            Self { pairs: ..2, .. } => Verdict::Undecided,
            Self { low, high, .. } if low >= 1.0 / SAME && high <= SAME => Verdict::Same,
            Self { low, .. } if low > DIFFERENT => Verdict::Better,
            Self { high, .. } if high < 1.0 / DIFFERENT => Verdict::Worse,
            _ => Verdict::Undecided,
        }
    }

    pub fn is_narrow(self) -> bool {
        self.pairs >= MIN_PAIRS && self.high / self.low <= NARROW
    }

    pub fn is_worth_a_change(self) -> bool {
        self.pairs >= 2 && self.low > WORTH_A_CHANGE
    }

    /// Whether more pairs would add nothing.
    pub fn is_settled(self) -> bool {
        self.is_narrow()
            && self.verdict() != Verdict::Undecided
            && !(self.low..self.high).contains(&WORTH_A_CHANGE)
    }

    /// About how many pairs in all would bring a verdict, if the estimate stays where it is.
    pub fn pairs_needed(self) -> usize {
        let half_width = (self.high / self.low).ln() / 2.0;
        let distance = self.median.ln().abs();
        let allowed = (SAME.ln() - distance).max(distance - DIFFERENT.ln());
        let needed = self.pairs as f64 * (half_width / allowed).powi(2);
        (needed.ceil() as usize).max(self.pairs + 1).max(MIN_PAIRS)
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = if self.median < 0.1 { 3 } else { 2 };
        write!(f, "{:.digits$}×", self.median)?;
        if self.pairs > 1 { write!(f, " ({:.digits$} to {:.digits$})", self.low, self.high) } else { Ok(()) }
    }
}

#[cfg(test)]
pub mod tests {
    use fastrand::Rng;

    use super::*;

    /// One run's figure. It is off by about `noise`, and one run in twenty is disturbed and far slower.
    pub fn run(random: &mut Rng, truth: f64, noise: f64) -> f64 {
        let normal: f64 = (0..12).map(|_| random.f64() - 0.5).sum();
        truth * (normal * noise).exp() * if random.u8(..20) == 0 { 0.5 } else { 1.0 }
    }

    /// Adds pairs as `compare` does, on a host whose speed drifts.
    fn compare(random: &mut Rng, truth: f64, noise: f64, most: usize) -> Ratio {
        let mut pairs = Vec::new();
        let mut host = 1.0;
        loop {
            host *= 0.8 + 0.45 * random.f64();
            pairs.push((run(random, host * truth, noise), run(random, host, noise)));
            let ratio = Ratio::of_pairs(pairs.iter().copied()).unwrap();
            if ratio.is_settled() || pairs.len() == most {
                return ratio;
            }
        }
    }

    fn count(truth: f64, noise: f64, most: usize, holds: impl Fn(Ratio) -> bool) -> usize {
        (0..200).filter(|&seed| holds(compare(&mut Rng::with_seed(seed), truth, noise, most))).count()
    }

    #[test]
    fn a_strategy_is_seldom_said_to_differ_from_itself() {
        for noise in [0.02, 0.05, 0.1, 0.2] {
            let claims =
                count(1.0, noise, 30, |ratio| matches!(ratio.verdict(), Verdict::Better | Verdict::Worse));
            assert!(claims <= 10, "{claims} of 200 at {noise}");
        }
        assert!(count(1.0, 0.02, 30, |ratio| ratio.verdict() == Verdict::Same) >= 190);
    }

    #[test]
    fn a_fall_of_a_fifth_is_found() {
        for noise in [0.02, 0.05, 0.1] {
            let found = count(0.8, noise, 30, |ratio| ratio.verdict() == Verdict::Worse);
            assert!(found >= 190, "{found} of 200 at {noise}");
        }
    }

    #[test]
    fn a_gain_of_a_few_percent_is_never_worth_a_change_and_one_of_a_quarter_is() {
        assert!(count(1.06, 0.1, 40, Ratio::is_worth_a_change) <= 4);
        assert!(count(1.25, 0.1, 40, Ratio::is_worth_a_change) >= 190);
    }

    #[test]
    fn the_same_is_said_only_when_it_was_shown() {
        assert!(count(1.1, 0.05, 30, |ratio| ratio.verdict() == Verdict::Same) <= 2);
        assert!(count(1.0, 0.2, 8, |ratio| ratio.verdict() == Verdict::Undecided) >= 190);
    }

    #[test]
    fn the_interval_holds_the_truth_nineteen_times_in_twenty() {
        for pairs in [2, 3, 5, 6, 10, 40] {
            let holds = |seed: &u64| {
                let random = &mut Rng::with_seed(*seed);
                let ratio =
                    Ratio::of_pairs((0..pairs).map(|_| (run(random, 1.3, 0.1), run(random, 1.0, 0.1))));
                ratio.is_some_and(|ratio| (ratio.low..=ratio.high).contains(&1.3))
            };
            let held = (0..1000).filter(holds).count();
            assert!((930..=990).contains(&held), "{held} of 1,000 with {pairs} pairs");
        }
    }

    #[test]
    fn one_pair_decides_nothing_and_a_zero_is_no_pair() {
        let ratio = Ratio::of_pairs([(1.0, 10.0), (0.0, 5.0)].into_iter()).unwrap();
        assert_eq!(
            (ratio.verdict(), ratio.pairs_needed(), ratio.to_string()),
            (Verdict::Undecided, 6, "0.10×".into())
        );
        assert_eq!(Ratio::of_pairs([(0.0, 0.0)].into_iter()), None);
        assert_eq!(Ratio { median: 1.0, low: 1.0 / 1.1, high: 1.1, pairs: 10 }.pairs_needed(), 39);
    }
}
