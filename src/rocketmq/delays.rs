//! When a message that asks for a delay is delivered. The store's timed delivery does the rest.

use std::time::Duration;

use super::batch::OwnedMessage;
use crate::{Error, Result};

/// The delay level that a message asks for.
pub const LEVEL: &str = "DELAY";
/// The time of delivery that a timer message has got.
pub const TIMER_OUT: &str = "TIMER_OUT_MS";
pub const TIMER_DELIVER: &str = "TIMER_DELIVER_MS";
/// The properties that ask for a timer, in a broker's order of precedence. Each has the milliseconds in its unit if
/// it is a delay, and `None` if it is a time.
const TIMERS: [(&str, Option<i64>); 4] = [
    ("TIMER_DELAY_SEC", Some(1000)),
    ("TIMER_DELAY_MS", Some(1)),
    (TIMER_DELIVER, None),
    ("__STARTDELIVERTIME", None),
];
/// Marks a timer message from which the delay that it asked for has been removed. A broker leaves that in, as an earlier
/// release did.
const DELAY_REMOVED: &str = "__TIMER#";

/// The delay of each level. Level 1 is the first, and a level beyond the last counts as that.
#[derive(Clone, Debug)]
pub struct Levels(pub Vec<Duration>);

impl Levels {
    /// The time at which a delay of this level ends, if it starts at `from_ms`.
    pub fn due_ms(&self, level: i32, from_ms: i64) -> i64 {
        let delay = self.0.get(level.max(1) as usize - 1).or(self.0.last()).copied().unwrap_or_default();
        from_ms.saturating_add(delay.as_millis() as i64)
    }

    /// The time that a message asks for, if any. Call [`forget_served`] first.
    ///
    /// Its properties become those that its consumers get. They hold no delay, since nobody could tell that from a new
    /// one if a consumer sends the message again.
    pub fn schedule(&self, message: &mut OwnedMessage, now_ms: i64) -> Result<Option<i64>> {
        let level = message.property(LEVEL).map(|text| number(LEVEL, text)).transpose()?;
        if let Some(level @ 1..) = level {
            remove_requests(message);
            return Ok(Some(self.due_ms(level.try_into().unwrap_or(i32::MAX), now_ms)));
        }
        let asked = TIMERS.iter().find_map(|&(name, unit)| Some((name, message.property(name)?, unit)));
        let Some((name, text, unit)) = asked else { return Ok(None) };
        let value = number(name, text)?;
        let due_ms = unit.map_or(value, |unit| now_ms.saturating_add(value.saturating_mul(unit)));
        remove_requests(message);
        if unit.is_none() {
            message.set_property_if_absent(name, due_ms);
        }
        message.set_property_if_absent(TIMER_OUT, due_ms);
        message.set_property_if_absent(DELAY_REMOVED, 1);
        Ok(Some(due_ms))
    }
}

/// Whether a message asks for a delay.
pub fn is_delayed(message: &OwnedMessage) -> bool {
    let has_level =
        message.property(LEVEL).is_some_and(|level| !level.parse().is_ok_and(|level: i64| level <= 0));
    has_level || TIMERS.iter().any(|(name, _)| message.property(name).is_some())
}

/// If a timer has delivered the message before, removes what asked for that timer and what tells of it.
pub fn forget_served(message: &mut OwnedMessage, now_ms: i64) {
    if message.property(TIMER_OUT).is_none() {
        return;
    }
    let has_old_delay = message.was_pulled() && message.property(DELAY_REMOVED).is_none();
    let has_passed =
        |name| message.property(name).and_then(|time| time.parse().ok()).is_some_and(|time| now_ms >= time);
    let served =
        TIMERS.iter().filter(|(name, unit)| if unit.is_some() { has_old_delay } else { has_passed(name) });
    let old = Vec::from_iter(served.map(|timer| timer.0).chain([TIMER_OUT, DELAY_REMOVED]));
    message.remove_properties(|name| old.contains(&name));
}

/// Removes all properties that ask for a delay, or tell of one.
pub fn remove_requests(message: &mut OwnedMessage) {
    message.remove_properties(|name| {
        [LEVEL, TIMER_OUT, DELAY_REMOVED].contains(&name) || TIMERS.iter().any(|timer| timer.0 == name)
    });
}

fn number(name: &str, text: &str) -> Result<i64> {
    text.parse()
        .map_err(|_| Error::invalid(format!("the property {name} must be a whole number, not {text:?}")))
}
