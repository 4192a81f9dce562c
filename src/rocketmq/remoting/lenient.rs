//! Reading values and JSON as leniently as a broker does. Every header field, body and broker's file comes through here.
//!
//! A broker's JSON has numbers as keys without quotes. Clients put numbers in quotes, write booleans as 0 and 1,
//! write null for an empty list, and differ in the case of names.

use serde_json::Value;

/// A type that a header field can have.
pub trait FromField: Sized {
    fn from_field(text: &str) -> Option<Self>;
}

impl FromField for String {
    fn from_field(text: &str) -> Option<Self> {
        Some(text.to_owned())
    }
}

impl FromField for bool {
    fn from_field(text: &str) -> Option<Self> {
        Some(text == "1" || text.eq_ignore_ascii_case("true"))
    }
}

macro_rules! numbers {
    ($($type:ty),+) => {$(
        impl FromField for $type {
            fn from_field(text: &str) -> Option<Self> {
                text.parse().ok()
            }
        }
    )+};
}
numbers!(i32, u32, i64, u64, usize);

/// Parses JSON. What follows the first value, such as a line end or a C string's zero, is ignored.
pub fn parse(bytes: &[u8]) -> serde_json::Result<Value> {
    let quoted = quote_number_keys(bytes);
    let (text, _) = encoding_rs::UTF_8.decode_with_bom_removal(&quoted);
    serde::Deserialize::deserialize(&mut serde_json::Deserializer::from_str(&text))
}

fn quote_number_keys(mut rest: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(rest.len() + 16);
    while let Some(&first) = rest.first() {
        let digits = rest.iter().take_while(|byte| byte.is_ascii_digit() || **byte == b'-').count();
        let len = if first == b'"' { string_len(rest) } else { digits.max(1) };
        let (token, after) = rest.split_at(len);
        if digits > 0 && after.trim_ascii_start().starts_with(b":") {
            out.extend([b"\"", token, b"\""].concat());
        } else {
            out.extend(token);
        }
        rest = after;
    }
    out
}

/// The length of the string at the start of `text`, with its quotes. One that is not closed takes all of it.
fn string_len(text: &[u8]) -> usize {
    let mut at = 1;
    while let Some(&byte) = text.get(at) {
        at += if byte == b'\\' { 2 } else { 1 };
        if byte == b'"' {
            break;
        }
    }
    at.min(text.len())
}

/// Lenient access to parsed JSON.
pub trait Lenient {
    /// An object's member, whatever the case of its name. It is null if it is missing.
    fn member(&self, name: &str) -> &Value;

    /// A string, a number or a boolean as any of those. `None` if it is something else.
    fn convert<T: FromField>(&self) -> Option<T>;

    /// An object's names and values. Anything else has none.
    fn members(&self) -> impl Iterator<Item = (&str, &Value)>;

    fn field<T: FromField>(&self, name: &str) -> Option<T> {
        self.member(name).convert()
    }

    /// A member that is one of these values of an enum, given by its name or by its number.
    fn one_of(&self, name: &str, values: &[&'static str]) -> Option<&'static str> {
        let text: String = self.field(name)?;
        let by_number = || values.get(text.parse::<usize>().ok()?);
        values.iter().find(|value| **value == text).or_else(by_number).copied()
    }

    /// A member that is a list. If it is anything else, it is empty.
    fn list(&self, name: &str) -> &[Value] {
        self.member(name).as_array().map_or(&[], Vec::as_slice)
    }
}

impl Lenient for Value {
    fn member(&self, name: &str) -> &Value {
        let in_any_case =
            || self.members().find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value);
        self.get(name).or_else(in_any_case).unwrap_or(&Value::Null)
    }

    fn convert<T: FromField>(&self) -> Option<T> {
        match self {
            Value::String(text) => T::from_field(text),
            Value::Number(_) | Value::Bool(_) => T::from_field(&self.to_string()),
            _ => None,
        }
    }

    fn members(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.as_object().into_iter().flatten().map(|(name, value)| (name.as_str(), value))
    }
}

/// For fuzzing: strict JSON must mean the same here.
#[cfg(any(test, fuzzing))]
pub fn exercise(input: &[u8]) {
    let lenient = parse(input).ok();
    if let Ok(strict) = serde_json::from_slice::<Value>(input) {
        assert_eq!(lenient, Some(strict));
    }
}

#[test]
fn a_brokers_and_other_clients_spellings_are_read() {
    let text = "\u{FEFF}{\"t@g\":{0:150,\n\t-1 : 7},\"a\\\"1:\":\"2:\",\"SubVersion\":\"17\",\"on\":1,\"off\":\"0\",\"list\":null}\n\0";
    let value = parse(text.as_bytes()).unwrap();
    assert_eq!((value["t@g"].field("0"), value["t@g"].field("-1")), (Some(150_u64), Some(7_u64)));
    assert_eq!((value.field("a\"1:"), value.field("subVersion")), (Some("2:".to_owned()), Some(17_i64)));
    assert_eq!(
        (value.field("on"), value.field("off"), value.list("list").len()),
        (Some(true), Some(false), 0)
    );
    for input in [r#"{"a":[1,-2.5e3,"\\"],"1":{}}"#, "{\"a\\", "{1:", ""] {
        exercise(input.as_bytes());
    }
}
