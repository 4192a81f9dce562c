//! How a rate is spread over time.

use std::fmt;
use std::str::FromStr;

use crate::units;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrivals {
    Steady,
    Poisson,
    /// This many messages at once, then a pause.
    Burst(u32),
}

impl FromStr for Arrivals {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text, text.strip_prefix("burst:").map(units::count_in(1..=u32::MAX))) {
            ("steady", _) => Ok(Self::Steady),
            ("poisson", _) => Ok(Self::Poisson),
            (_, Some(Ok(size))) => Ok(Self::Burst(size)),
            _ => Err("expected steady, poisson, or a burst's size as in burst:100"),
        }
    }
}

impl fmt::Display for Arrivals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Steady => f.write_str("steady"),
            Self::Poisson => f.write_str("poisson"),
            Self::Burst(size) => write!(f, "burst:{size}"),
        }
    }
}
