//! JSON values that take little more memory than their text, whatever a line holds.
//!
//! Two things would take many times more: a list of millions of short strings, and an error message that
//! quotes a long string with each character escaped.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserializer, Error, IntoDeserializer, MapAccess, SeqAccess, Visitor};

/// The most that a record's tag, keys and properties can take together. The store checks the exact sum.
const MAX_BYTES: usize = i16::MAX as usize;
/// From here on, a number with a decimal point may have been rounded to another whole number. It is 2⁵³.
const MAX_EXACT: f64 = 9_007_199_254_740_992.0;

fn check_size<E: Error>(what: &str, bytes: usize) -> Result<(), E> {
    if bytes > MAX_BYTES {
        return Err(E::custom(format_args!("there are more than {MAX_BYTES} bytes in {what}")));
    }
    Ok(())
}

/// A topic, a tag or a producer.
#[derive(Debug)]
pub struct Name(pub String);

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        check_size("the topic, the tag or the producer", text.len())?;
        Ok(Self(text))
    }
}

#[derive(Debug, Default)]
pub struct Keys(pub Vec<String>);

impl<'de> Deserialize<'de> for Keys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Keys {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of keys")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        let mut bytes = 0;
        while let Some(key) = list.next_element::<String>()? {
            bytes += key.len() + 1;
            check_size("the keys", bytes)?;
            self.0.push(key);
        }
        Ok(self)
    }
}

#[derive(Debug, Default)]
pub struct Properties(pub BTreeMap<String, String>);

impl<'de> Deserialize<'de> for Properties {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Properties {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of properties")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut object: A) -> Result<Self, A::Error> {
        let mut bytes = 0;
        while let Some((name, value)) = object.next_entry::<String, String>()? {
            let overhead = name.len() + 2;
            bytes += overhead + value.len();
            if let Some(replaced) = self.0.insert(name, value) {
                bytes -= overhead + replaced.len();
            }
            check_size("the properties", bytes)?;
        }
        Ok(self)
    }
}

/// Reads null, or a `T` that is not a string. A string is refused without being quoted.
pub fn not_string<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Option<T>, D::Error> {
    input.deserialize_any(NotString(PhantomData))
}

struct NotString<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for NotString<T> {
    type Value = Option<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number, a list or an object")
    }

    fn visit_str<E: Error>(self, _: &str) -> Result<Self::Value, E> {
        Err(E::custom("this field cannot be a string"))
    }

    fn visit_unit<E: Error>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<Self::Value, E> {
        T::deserialize(value.into_deserializer()).map(Some)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Self::Value, E> {
        T::deserialize(value.into_deserializer()).map(Some)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Self::Value, E> {
        T::deserialize(value.into_deserializer()).map(Some)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Self::Value, E> {
        // JSON has one kind of number, and some tools write 1 as 1.0.
        if value.fract() == 0.0 && value.abs() < MAX_EXACT {
            return self.visit_i64(value as i64);
        }
        T::deserialize(value.into_deserializer()).map(Some)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        T::deserialize(SeqAccessDeserializer::new(list)).map(Some)
    }

    fn visit_map<A: MapAccess<'de>>(self, object: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(object)).map(Some)
    }
}
