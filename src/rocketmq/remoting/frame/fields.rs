//! A header's named values. All share one string, since a send has a dozen, and allocating each would cost
//! more than storing the message.

use std::fmt::{self, Display, Write};

use serde::de::{self, DeserializeSeed, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fields {
    text: String,
    /// Where each name starts, where its value does, and where that ends.
    spans: Vec<[usize; 3]>,
}

impl Fields {
    pub fn push(&mut self, name: &str, value: impl Display) {
        let start = self.begin();
        // Writing to a `String` cannot fail.
        let _ = write!(self.text, "{name}{value}");
        self.spans.push([start, start + name.len(), self.text.len()]);
    }

    /// If a name occurs twice, the last value is returned.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().rfind(|field| field.0 == name).map(|field| field.1)
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> + ExactSizeIterator {
        self.spans.iter().map(|&[name, value, end]| (&self.text[name..value], &self.text[value..end]))
    }

    /// Returns where the next name will start. The first call reserves room for a typical header.
    fn begin(&mut self) -> usize {
        if self.spans.is_empty() {
            self.text.reserve(256);
            self.spans.reserve(16);
        }
        self.text.len()
    }
}

impl Serialize for Fields {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Fields {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let mut start = self.begin();
        while map.next_key_seed(Append(&mut self.text))?.is_some() {
            let value = self.text.len();
            if map.next_value_seed(Append(&mut self.text))? {
                self.spans.push([start, value, self.text.len()]);
                start = self.text.len();
            }
            self.text.truncate(start);
        }
        Ok(self)
    }
}

/// One of a header's own numbers, which may be in quotes. Null counts as 0.
pub fn number<'de, D: Deserializer<'de>>(input: D) -> Result<i32, D::Error> {
    let mut text = String::new();
    if Append(&mut text).deserialize(input)? { text.parse().map_err(de::Error::custom) } else { Ok(0) }
}

/// Appends a JSON value to the string as text, and returns false if it is null.
/// Java's clients send only strings, but not all others do.
struct Append<'a>(&'a mut String);

impl<'de> DeserializeSeed<'de> for Append<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<bool, D::Error> {
        input.deserialize_any(self)
    }
}

impl Visitor<'_> for Append<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string, a number or a boolean")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<bool, E> {
        self.0.push_str(text);
        Ok(true)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<bool, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<bool, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<bool, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_bool<E: de::Error>(self, truth: bool) -> Result<bool, E> {
        self.visit_str(&truth.to_string())
    }

    fn visit_unit<E: de::Error>(self) -> Result<bool, E> {
        Ok(false)
    }
}

#[test]
fn values_of_any_plain_type_become_text_and_null_is_left_out() {
    let fields: Fields = serde_json::from_str(r#"{"a":"é\u0001","b":null,"c":-1,"d":true,"c":2}"#).unwrap();
    assert_eq!(
        ["a", "b", "c", "d"].map(|name| fields.get(name)),
        [Some("é\x01"), None, Some("2"), Some("true")]
    );
    assert!(serde_json::from_str::<Fields>(r#"{"a":[]}"#).is_err());
}
