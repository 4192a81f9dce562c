//! Whether spacing the syncs slows the producers.
//!
//! Clients that each wait for an answer over a network look like a steady load, but send less the longer a sync is put off.
//! Only trying tells them apart. So a few syncs in each round are made the other way, and the rates of appends compared.

use std::time::Instant;

const ROUND: u32 = 192;
/// The last syncs of a round are the trial. As many before them are what it is compared with.
const TRIAL: u32 = 24;
/// Spacing may cost this share of the rate. Less than that cannot be told from noise.
const MAX_LOSS: f64 = 0.05;

#[derive(Debug, Default)]
pub struct Spacing {
    /// The syncs in this round so far.
    syncs: u32,
    /// The time, and the count of all appends, when the present stretch began.
    mark: Option<(Instant, u64)>,
    usual_rate: f64,
    /// What spacing has cost in the last rounds, as a moving average.
    loss: f64,
}

impl Spacing {
    pub fn is_on(&self) -> bool {
        (self.loss <= MAX_LOSS) != (self.syncs >= ROUND - TRIAL)
    }

    /// Counts a sync that began at this time and with this count of all appends.
    pub fn count(&mut self, began: Instant, appends: u64) {
        self.syncs = (self.syncs + 1) % ROUND;
        if ![ROUND - 2 * TRIAL, ROUND - TRIAL, 0].contains(&self.syncs) {
            return;
        }
        let Some((then, before)) = self.mark.replace((began, appends)) else { return };
        let rate = appends.saturating_sub(before).max(1) as f64 / (began - then).as_secs_f64().max(1e-9);
        let usual_rate = std::mem::replace(&mut self.usual_rate, rate);
        if self.syncs == 0 {
            let factor = if self.is_on() { rate / usual_rate } else { usual_rate / rate };
            // One stall must not decide it.
            self.loss += (factor.ln().clamp(-0.3, 0.3) - self.loss) / 8.0;
        }
    }
}
