//! What a handler returns, and which response code each error gets.

use std::fmt::Display;

use crate::ErrorKind;
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::frame::Frame;
use crate::server::shared::ServeError;

/// A remark may quote the request, so it is cut to this many characters.
const MAX_REMARK: usize = 500;

/// A handler's result. The router turns an error into a response too.
pub type Reply<T = Frame> = Result<T, ErrorResponse>;

pub fn success() -> Frame {
    Frame::new(status::SUCCESS)
}

#[derive(Debug)]
pub struct ErrorResponse {
    pub code: i32,
    /// The reason, for people to read.
    pub remark: String,
}

impl ErrorResponse {
    pub fn new(code: i32, remark: impl Display) -> Self {
        Self { code, remark: format!("{:.MAX_REMARK$}", remark.to_string()) }
    }

    /// With RocketMQ's code for errors that have no code of their own.
    pub fn system(remark: impl Display) -> Self {
        Self::new(status::SYSTEM_ERROR, remark)
    }

    pub fn unsupported(code: i32, what: impl Display) -> Self {
        Self::new(code, format_args!("{what} is not supported by uringlog"))
    }

    pub fn into_frame(self) -> Frame {
        Frame { remark: Some(self.remark), ..Frame::new(self.code) }
    }
}

impl From<ServeError> for ErrorResponse {
    fn from(error: ServeError) -> Self {
        let code = match &error {
            ServeError::Store(error) => match error.kind() {
                ErrorKind::InvalidInput => status::MESSAGE_ILLEGAL,
                ErrorKind::WouldBlock => status::SYSTEM_BUSY,
                ErrorKind::NoSpace | ErrorKind::Closed | ErrorKind::Failed | ErrorKind::NotLeader => {
                    status::SERVICE_NOT_AVAILABLE
                }
                _ => status::SYSTEM_ERROR,
            },
            ServeError::Busy(_) => status::SYSTEM_BUSY,
            ServeError::BadMessage(_) => status::MESSAGE_ILLEGAL,
            ServeError::Forbidden(_) => status::NO_PERMISSION,
            ServeError::NoTopic(_) => status::TOPIC_NOT_EXIST,
            ServeError::BadFilter(_) => status::SUBSCRIPTION_PARSE_FAILED,
            // Clients of 4.9 try another node after this code, and not after `SYSTEM_BUSY`.
            ServeError::NoSegment(_) | ServeError::Other(_) => status::SYSTEM_ERROR,
        };
        Self::new(code, error)
    }
}
