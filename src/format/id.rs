//! RocketMQ's offset message id: store address, port and log offset, in upper-case hex.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use super::cursor::{Reader, Writer};
use super::encode::put_host;
use crate::error::excerpt;
use crate::{Error, LogOffset};

/// Names a record by the store's address and its log offset. Prints as 32 hex digits, or 56 with IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MessageId {
    host: SocketAddr,
    offset: LogOffset,
}

impl MessageId {
    pub(crate) fn new(host: SocketAddr, offset: u64) -> Self {
        // Rebuilt, since an IPv6 scope is not stored and must not make ids differ.
        Self { host: SocketAddr::new(host.ip(), host.port()), offset: LogOffset(offset) }
    }

    /// Where the record starts in the log.
    pub fn offset(&self) -> LogOffset {
        self.offset
    }

    fn parse(text: &str) -> Option<Self> {
        let mut bytes = [0; 28];
        let bytes = bytes.get_mut(..text.len() / 2).filter(|_| matches!(text.len(), 32 | 56))?;
        for (at, digit) in text.chars().enumerate() {
            bytes[at / 2] = bytes[at / 2] << 4 | digit.to_digit(16)? as u8;
        }
        let mut reader = Reader(bytes);
        let ip: IpAddr =
            if text.len() == 32 { reader.array::<4>()?.into() } else { reader.array::<16>()?.into() };
        Some(Self::new(SocketAddr::new(ip, reader.u32()?.try_into().ok()?), reader.u64()?))
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = [0; 28];
        let mut out = Writer::new(&mut bytes);
        put_host(&mut out, self.host);
        let (words, _) = out.written().as_chunks();
        words.iter().try_for_each(|word| write!(f, "{:08X}", u32::from_be_bytes(*word)))?;
        write!(f, "{:016X}", self.offset.0)
    }
}

impl FromStr for MessageId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text).ok_or_else(|| {
            Error::invalid(format!("{:?} is no message id: one has 32 or 56 hex digits", excerpt(text)))
        })
    }
}
