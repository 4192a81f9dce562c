//! The language of the client that has sent a frame. A JSON header has its name, and a binary one its number.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

const NAMES: [&str; 13] = [
    "JAVA", "CPP", "DOTNET", "PYTHON", "DELPHI", "ERLANG", "RUBY", "OTHER", "HTTP", "GO", "PHP", "OMS",
    "RUST",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Language(u8);

impl Language {
    pub const CPP: Self = Self(1);
    /// Every release knows this one, so it is ours.
    const OTHER: Self = Self(7);

    pub fn from_number(number: u8) -> Self {
        if usize::from(number) < NAMES.len() { Self(number) } else { Self::OTHER }
    }

    pub fn number(self) -> u8 {
        self.0
    }
}

impl Default for Language {
    fn default() -> Self {
        Self::OTHER
    }
}

impl Serialize for Language {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(NAMES[usize::from(self.0)])
    }
}

impl<'de> Deserialize<'de> for Language {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(input)?;
        let by_name = NAMES.iter().position(|name| value.as_str() == Some(name)).map(|at| at as u64);
        let number = by_name.or(value.as_u64()).and_then(|number| number.try_into().ok());
        Ok(number.map_or(Self::OTHER, Self::from_number))
    }
}
