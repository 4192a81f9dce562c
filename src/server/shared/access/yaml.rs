//! Reading YAML so that each error has a line, and none quotes the file. A slip can put a secret anywhere in it.

use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

/// The text of the error that has ended the reading, if it is one of ours. The parser's own may quote the file.
#[derive(Default)]
pub struct Fault(Cell<Option<String>>);

impl Fault {
    /// Reads a whole file. It may be in UTF-16, with a byte-order mark.
    pub fn read<T>(
        &self,
        bytes: &[u8],
        root: impl for<'de> DeserializeSeed<'de, Value = T>,
    ) -> Result<T, String> {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        root.deserialize(serde_yaml_ng::Deserializer::from_str(&text)).map_err(|cause| {
            match (cause.location(), self.0.take()) {
                (Some(at), Some(fault)) => format!("line {}: {fault}", at.line()),
                (Some(at), None) => {
                    format!(
                        "line {}, column {} is not what an accounts file has there",
                        at.line(),
                        at.column()
                    )
                }
                (None, _) => "it is not one document of YAML".to_owned(),
            }
        })
    }

    /// The parser adds the place of the node whose visitor returns this error.
    pub fn raise<E: Error>(&self, text: String) -> E {
        self.0.set(Some(text));
        E::custom("")
    }

    /// The next key of a map. It must be one of `known`, and is added to `seen`.
    pub fn next_key<'de, M: MapAccess<'de>>(
        &self,
        map: &mut M,
        known: &[&'static str],
        seen: &mut Vec<&'static str>,
    ) -> Result<Option<&'static str>, M::Error> {
        let check = |text: &str| {
            let Some(&key) = known.iter().find(|key| **key == text) else {
                // Without a space after the colon, the value is a part of the key.
                let name = text.split([':', '=', ' ']).next().unwrap_or_default();
                return Err(format!("{name:.64} is unknown; the names here are {}", known.join(", ")));
            };
            if seen.contains(&key) {
                return Err(format!("{key} is given twice"));
            }
            seen.push(key);
            Ok(key)
        };
        map.next_key_seed(Scalar(self, check))
    }
}

/// A scalar, which the function gets as it is written, even if it looks like a number.
pub struct Scalar<'a, F>(pub &'a Fault, pub F);

impl<'de, T, F: FnOnce(&str) -> Result<T, String>> DeserializeSeed<'de> for Scalar<'_, F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<T, D::Error> {
        input.deserialize_str(self)
    }
}

impl<T, F: FnOnce(&str) -> Result<T, String>> Visitor<'_> for Scalar<'_, F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a scalar")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        self.1(text).map_err(|fault| self.0.raise(fault))
    }
}

/// What a [`List`] does with its items. It refuses the kind that it has no method for.
pub trait Items {
    fn scalar(&mut self, _text: &str) -> Result<(), String> {
        Err("names with values belong here, each with a space after its colon".to_owned())
    }

    fn map<'de, M: MapAccess<'de>>(&mut self, _map: M, fault: &Fault) -> Result<(), M::Error> {
        Err(fault.raise("no name with a colon belongs here".to_owned()))
    }
}

/// Any number of items: a list, one item without a list, or nothing.
pub struct List<'a, I>(pub &'a Fault, pub &'a mut I);

impl<'de, I: Items> DeserializeSeed<'de> for List<'_, I> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de, I: Items> Visitor<'de> for List<'_, I> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_none<E: Error>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        self.1.scalar(text).map_err(|fault| self.0.raise(fault))
    }

    fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<(), M::Error> {
        self.1.map(map, self.0)
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut items: S) -> Result<(), S::Error> {
        while items.next_element_seed(List(self.0, &mut *self.1))?.is_some() {}
        Ok(())
    }
}
