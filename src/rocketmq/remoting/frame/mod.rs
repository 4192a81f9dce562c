//! RocketMQ's remoting frame: a length, the header's kind and length, the header, and the body.
//!
//! Invariant: no input makes the parser panic, or allocate for bytes that have not arrived.

mod fields;
mod language;

use std::fmt::Display;

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use fields::{Fields, number};
pub use language::Language;

/// Room for the longest legal properties, with every byte escaped.
const MAX_HEADER: usize = 256 << 10;
const RESPONSE: i32 = 1;
const ONE_WAY: i32 = 2;
/// The version that we claim: a release of RocketMQ 4.9. Peers use it only to detect older releases.
const VERSION: i32 = 401;

/// One request or response.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    /// What a request asks for, or the status of a response. `remoting/codes.rs` lists both.
    #[serde(deserialize_with = "number")]
    pub code: i32,
    #[serde(default)]
    pub language: Language,
    #[serde(default, deserialize_with = "number")]
    pub version: i32,
    /// Pairs a response with its request.
    #[serde(default, deserialize_with = "number")]
    pub opaque: i32,
    /// The bits `RESPONSE` and `ONE_WAY`.
    #[serde(default, deserialize_with = "number")]
    pub flag: i32,
    /// A text for people to read, such as the reason for an error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remark: Option<String>,
    #[serde(default, rename = "extFields")]
    pub fields: Fields,
    /// Whether the header is in the binary form, not in JSON.
    #[serde(skip)]
    pub binary: bool,
    #[serde(skip)]
    pub body: Vec<u8>,
}

/// What a frame's first bytes say of it.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    /// All its bytes.
    pub len: usize,
    pub header_len: usize,
    is_binary: bool,
}

impl Frame {
    pub fn new(code: i32) -> Self {
        Self { code, version: VERSION, ..Self::default() }
    }

    /// Adds a field to the header.
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        self.fields.push(name, value);
        self
    }

    pub fn with_body(self, body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..self }
    }

    /// Marks this request as one that gets no response.
    pub fn one_way(self) -> Self {
        Self { flag: self.flag | ONE_WAY, ..self }
    }

    /// Marks this frame as the response to `request`, with the same kind of header.
    pub fn answering(self, request: &Self) -> Self {
        Self { opaque: request.opaque, binary: request.binary, flag: RESPONSE, ..self }
    }

    pub fn is_response(&self) -> bool {
        self.flag & RESPONSE != 0
    }

    pub fn is_one_way(&self) -> bool {
        self.flag & ONE_WAY != 0
    }

    /// The value of a field of the header.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.fields.get(name)
    }

    /// The size of the frame at the start of `input`. `None` until the bytes that tell it are there.
    pub fn measure(input: &[u8], max_len: usize) -> Result<Option<Size>, String> {
        let mut rest = input;
        let Ok(len) = rest.try_get_u32().map(|len| len as usize) else { return Ok(None) };
        if !(4..=max_len).contains(&len) {
            return Err(format!("a frame claims {len} bytes; it must have from 4 to {max_len}"));
        }
        let Ok(word) = rest.try_get_u32() else { return Ok(None) };
        let kind = word >> 24;
        let header_len = word as usize & 0xFF_FFFF;
        if kind > 1 || header_len > MAX_HEADER.min(len - 4) {
            return Err(format!(
                "a frame of {len} bytes claims a header of kind {kind} and {header_len} bytes"
            ));
        }
        Ok(Some(Size { len: 4 + len, header_len, is_binary: kind == 1 }))
    }

    /// The frame at the start of `input`, and how many bytes it took. `None` until all of it is there.
    pub fn parse(input: &[u8], max_len: usize) -> Result<Option<(Self, usize)>, String> {
        let Some(size) = Self::measure(input, max_len)? else { return Ok(None) };
        let Some(content) = input.get(8..size.len) else { return Ok(None) };
        let (header, body) = content.split_at(size.header_len);
        let frame = match size.is_binary {
            // What follows the header's object, such as a line end or a C string's zero, is ignored.
            false => {
                Self::deserialize(&mut serde_json::Deserializer::from_str(&String::from_utf8_lossy(header)))
                    .map_err(|cause| format!("a JSON header is malformed: {cause}"))?
            }
            true => parse_binary(header).ok_or("a binary header is malformed")?,
        };
        Ok(Some((frame.with_body(body), size.len)))
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        self.encode_head(out);
        out.extend(&self.body);
    }

    /// Encodes all that comes before the body.
    pub fn encode_head(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_u64(0);
        if self.binary {
            self.encode_binary(out);
        } else {
            // Writing numbers and strings to a vector cannot fail.
            let _ = serde_json::to_writer(&mut *out, self);
        }
        let header_len = out.len() - start - 8;
        let mut lengths = &mut out[start..];
        lengths.put_u32((4 + header_len + self.body.len()) as u32);
        lengths.put_u32(u32::from(self.binary) << 24 | header_len as u32);
    }

    fn encode_binary(&self, out: &mut Vec<u8>) {
        let remark = self.remark.as_deref().unwrap_or_default();
        out.put_i16(self.code as i16);
        out.put_u8(self.language.number());
        out.put_i16(self.version as i16);
        out.put_i32(self.opaque);
        out.put_i32(self.flag);
        out.put_u32(remark.len() as u32);
        out.extend(remark.as_bytes());
        let fields_len: usize = self.fields.iter().map(|(name, value)| 6 + name.len() + value.len()).sum();
        out.put_u32(fields_len as u32);
        for (name, value) in self.fields.iter() {
            out.put_u16(name.len() as u16);
            out.extend(name.as_bytes());
            out.put_u32(value.len() as u32);
            out.extend(value.as_bytes());
        }
    }
}

/// Takes a big-endian length of `width` bytes, and then that many bytes.
pub fn sized<'a>(input: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let len = input.try_get_uint(width).ok()?;
    input.split_off(..len as usize)
}

/// As [`sized`], for UTF-8.
pub fn sized_text<'a>(input: &mut &'a [u8], width: usize) -> Option<&'a str> {
    str::from_utf8(sized(input, width)?).ok()
}

fn parse_binary(mut header: &[u8]) -> Option<Frame> {
    let code = header.try_get_i16().ok()?.into();
    let language = Language::from_number(header.try_get_u8().ok()?);
    let version = header.try_get_i16().ok()?.into();
    let opaque = header.try_get_i32().ok()?;
    let flag = header.try_get_i32().ok()?;
    let remark = Some(String::from_utf8_lossy(sized(&mut header, 4)?).into_owned())
        .filter(|remark| !remark.is_empty());
    let mut pairs = sized(&mut header, 4)?;
    let mut fields = Fields::default();
    while !pairs.is_empty() {
        let name = sized_text(&mut pairs, 2)?;
        fields.push(name, String::from_utf8_lossy(sized(&mut pairs, 4)?));
    }
    Some(Frame { code, language, version, opaque, flag, remark, fields, binary: true, body: Vec::new() })
}

/// For fuzzing: whatever parses must be the same frame after it is encoded. Returns whether it parsed.
#[cfg(any(test, fuzzing))]
pub fn exercise(input: &[u8]) -> bool {
    let Ok(Some((frame, len))) = Frame::parse(input, 32 << 10) else { return false };
    assert_eq!(Frame::parse(&input[..len - 1], 32 << 10), Ok(None));
    let mut again = Vec::new();
    frame.encode(&mut again);
    assert_eq!(Frame::parse(&again, usize::MAX), Ok(Some((frame, again.len()))));
    true
}

#[test]
fn damaged_frames_parse_or_give_an_error() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut parsed = 0;
    for _ in 0..20_000 {
        let mut bytes = Vec::new();
        let frame = Frame { binary: rng.bool(), remark: Some("é".into()), ..Frame::new(310) };
        frame.with("b", "topic").with("i", "TAGS\x01a\x02").with_body("body").encode(&mut bytes);
        assert!(exercise(&bytes));
        for _ in 0..rng.u8(1..4) {
            let at = rng.usize(..bytes.len());
            bytes[at] = if rng.bool() { rng.u8(..) } else { bytes[at] ^ 1 };
        }
        parsed += usize::from(exercise(&bytes));
    }
    assert!((2000..18_000).contains(&parsed), "{parsed}");
}

#[test]
fn a_header_that_is_not_utf_8_is_read_as_a_broker_reads_it() {
    let header = b"{\"code\":10,\"extFields\":{\"k\":\"a\xb6\"}}";
    let lengths = [header.len() as u32 + 4, header.len() as u32].map(u32::to_be_bytes);
    let (frame, _) = Frame::parse(&[lengths.as_flattened(), header].concat(), 1024).unwrap().unwrap();
    assert_eq!(frame.text("k"), Some("a\u{fffd}"));
}
