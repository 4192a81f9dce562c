//! The distribution of body sizes.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Serialize, Serializer};

use crate::units;

/// Ranges of sizes, each with a weight above zero.
#[derive(Clone, Debug, Default)]
pub struct Sizes(Vec<(RangeInclusive<u64>, u32)>);

impl Sizes {
    pub fn max(&self) -> u64 {
        self.0.iter().map(|(sizes, _)| *sizes.end()).max().unwrap_or(0)
    }

    pub fn mean(&self) -> u64 {
        let weighted =
            self.0.iter().map(|(sizes, weight)| (sizes.start() + sizes.end()) / 2 * u64::from(*weight));
        weighted.sum::<u64>() / self.total_weight()
    }

    fn total_weight(&self) -> u64 {
        self.0.iter().map(|(_, weight)| u64::from(*weight)).sum::<u64>().max(1)
    }

    pub fn pick(&self, random: &mut fastrand::Rng) -> u64 {
        if let [(sizes, _)] = &self.0[..] {
            return random.u64(sizes.clone());
        }
        let mut draw = random.u64(..self.total_weight());
        for (sizes, weight) in &self.0 {
            match draw.checked_sub((*weight).into()) {
                Some(rest) => draw = rest,
                None => return random.u64(sizes.clone()),
            }
        }
        self.max()
    }
}

impl FromStr for Sizes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let part = |part: &str| {
            let (sizes, weight) = part.split_once(':').unwrap_or((part, "1"));
            let (low, high) = sizes.split_once("..").unwrap_or((sizes, sizes));
            // Otherwise "1,024" would be read as two sizes.
            if text.contains(',') && !part.contains(':') {
                return Err("in a mix, each size needs a weight, as in 128:9,64KiB:1".to_owned());
            }
            let sizes = units::size(low.trim())?..=units::size(high.trim())?;
            match weight.trim().parse() {
                _ if sizes.is_empty() => Err("a range goes from the smaller size to the larger".to_owned()),
                Ok(weight @ 1..) => Ok((sizes, weight)),
                _ => Err("a weight is a whole number above zero".to_owned()),
            }
        };
        text.split(',').map(part).collect::<Result<_, _>>().map(Self)
    }
}

impl Serialize for Sizes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, (sizes, weight)) in self.0.iter().enumerate() {
            write!(f, "{}{}", if at > 0 { "," } else { "" }, sizes.start())?;
            if sizes.end() > sizes.start() {
                write!(f, "..{}", sizes.end())?;
            }
            if self.0.len() > 1 {
                write!(f, ":{weight}")?;
            }
        }
        Ok(())
    }
}

#[test]
fn sizes_follow_their_weights_and_ranges() {
    let sizes: Sizes = "10:3, 1KiB..2KiB:1".parse().unwrap();
    assert_eq!((sizes.to_string(), sizes.max()), ("10:3,1024..2048:1".into(), 2048));
    let random = &mut fastrand::Rng::with_seed(1);
    let (small, large): (Vec<u64>, Vec<u64>) =
        (0..4000).map(|_| sizes.pick(random)).partition(|&size| size == 10);
    assert!((2850..3150).contains(&small.len()) && large.iter().all(|size| (1024..=2048).contains(size)));
    assert!(["", "2..1", "1:0", "1,024", "big"].iter().all(|text| text.parse::<Sizes>().is_err()));
}
