//! RocketMQ's offset message id: store address, port and log offset, in upper-case hex.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use bytes::Buf;

use crate::error::excerpt;
use crate::{Error, LogOffset};

/// Names a record by the store's address and its log offset. Prints as 32 hex digits, or 56 with IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MessageId {
    host: SocketAddr,
    offset: LogOffset,
}

impl MessageId {
    #[inline]
    pub(crate) fn with_offset(self, offset: u64) -> Self {
        Self { offset: LogOffset(offset), ..self }
    }

    pub(crate) fn new(host: SocketAddr, offset: u64) -> Self {
        // This drops an IPv6 scope, which is not stored and must not make ids differ.
        Self { host: SocketAddr::new(host.ip(), host.port()), offset: LogOffset(offset) }
    }

    /// Where the record starts in the log.
    pub fn offset(&self) -> LogOffset {
        self.offset
    }

    fn parse(text: &str) -> Option<Self> {
        if !matches!(text.len(), 32 | 56) {
            return None;
        }
        let mut buffer = [0; 28];
        let bytes = &mut buffer[..text.len() / 2];
        for (at, digit) in text.chars().enumerate() {
            bytes[at / 2] = bytes[at / 2] << 4 | digit.to_digit(16)? as u8;
        }
        let mut reader = &bytes[..];
        let ip: IpAddr = match text.len() {
            32 => Ipv4Addr::from_bits(reader.try_get_u32().ok()?).into(),
            _ => Ipv6Addr::from_bits(reader.try_get_u128().ok()?).into(),
        };
        let port = reader.try_get_u32().ok()?.try_into().ok()?;
        Some(Self::new(SocketAddr::new(ip, port), reader.try_get_u64().ok()?))
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.ip() {
            IpAddr::V4(ip) => write!(f, "{:08X}", ip.to_bits())?,
            IpAddr::V6(ip) => write!(f, "{:032X}", ip.to_bits())?,
        }
        write!(f, "{:08X}{:016X}", self.host.port(), self.offset.0)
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
