//! Why the server did not do what it was asked. Handlers choose a response code by the variant.

use std::fmt;
use std::time::Duration;

pub type ServeResult<T> = Result<T, ServeError>;

#[derive(Clone, Debug)]
pub enum ServeError {
    /// The store returned an error.
    Store(crate::Error),
    /// An append found no room in the store in this time. Nothing was written.
    Busy(Duration),
    /// An append got no segment in this time. Nothing was written.
    NoSegment(Duration),
    /// A message asks for something in a way that makes no sense.
    BadMessage(String),
    /// The topic may not be used in this way.
    Forbidden(String),
    /// The topic does not exist, and cannot be created.
    NoTopic(String),
    /// A subscription's filter cannot be used.
    BadFilter(String),
    /// Any other rule or limit was broken, or the topics could not be saved.
    Other(String),
}

impl fmt::Display for ServeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Store(error) => error.fmt(f),
            Self::Busy(waited) => {
                write!(f, "the store had no room for {} s; nothing was written", waited.as_secs())
            }
            Self::NoSegment(waited) => {
                write!(
                    f,
                    "the store had no room for {} s, for want of a segment; nothing was written",
                    waited.as_secs()
                )
            }
            Self::BadMessage(text)
            | Self::Forbidden(text)
            | Self::NoTopic(text)
            | Self::BadFilter(text)
            | Self::Other(text) => f.write_str(text),
        }
    }
}
