//! Sums over the last seconds, minutes and hours.

use std::collections::VecDeque;
use std::time::Duration;

/// Each period is counted in this many steps, and moves on by one at a time.
const STEPS: u64 = 10;

#[derive(Clone, Copy, Debug)]
pub enum Period {
    TenSeconds,
    Minute,
    TenMinutes,
    Hour,
    Day,
}

/// In the order of [`Period`].
const STEP_SECONDS: [u64; 5] = [1, 6, 60, 360, 8640];

/// What has been counted in one period, and how much that is in a second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Count {
    pub sum: u64,
    pub per_second: f64,
}

/// `N` counters. For each period, it has the numbers of the recent steps in which anything was added, and how much.
#[derive(Debug, Default)]
pub struct Meter<const N: usize>([VecDeque<(u64, [u64; N])>; 5]);

impl<const N: usize> Meter<N> {
    /// `now` is the time since counting began.
    pub fn add(&mut self, now: Duration, amounts: [u64; N]) {
        for (step, steps) in STEP_SECONDS.into_iter().zip(&mut self.0) {
            let current = now.as_secs() / step;
            match steps.back_mut() {
                Some((number, sums)) if *number == current => {
                    sums.iter_mut().zip(amounts).for_each(|(sum, amount)| *sum += amount)
                }
                _ => {
                    steps.retain(|(number, _)| number + STEPS >= current);
                    steps.push_back((current, amounts));
                }
            }
        }
    }

    pub fn get(&self, now: Duration, period: Period) -> [Count; N] {
        let step = STEP_SECONDS[period as usize];
        let first = (now.as_secs() / step).saturating_sub(STEPS);
        let seconds = now.as_secs_f64() - (first * step) as f64;
        std::array::from_fn(|counter| {
            let steps = self.0[period as usize].iter().filter(|(number, _)| *number >= first);
            let sum = steps.map(|(_, sums)| sums[counter]).sum();
            Count { sum, per_second: sum as f64 / seconds.max(1.0) }
        })
    }
}

#[test]
fn each_period_forgets_in_its_own_time() {
    let mut meter = Meter::default();
    meter.add(Duration::from_secs(1), [30]);
    meter.add(Duration::from_secs(95), [10]);
    let sum = |period| meter.get(Duration::from_secs(100), period)[0].sum;
    assert_eq!([Period::TenSeconds, Period::Minute, Period::TenMinutes].map(sum), [10, 10, 40]);
    assert_eq!(meter.get(Duration::from_secs(100), Period::TenSeconds)[0].per_second, 1.0);
}
