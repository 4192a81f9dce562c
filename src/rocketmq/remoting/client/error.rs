//! Why a call to a server failed.

use std::time::Duration;
use std::{fmt, io};

use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::frame::Frame;

#[derive(Debug)]
pub enum ClientError {
    Io(io::Error),
    Closed,
    TimedOut(Duration),
    Malformed(String),
    /// The response has a code other than success.
    Response {
        code: i32,
        remark: String,
    },
}

impl ClientError {
    /// The error as a sentence, in which the other end is called `server`.
    pub fn describe(&self, server: &str) -> String {
        match self {
            Self::Io(cause) => format!("the connection failed: {cause}"),
            Self::Closed => format!("{server} closed the connection"),
            Self::TimedOut(time) => format!("{server} has not answered for {time:?}"),
            Self::Malformed(cause) => format!("{server} does not speak RocketMQ's protocol: {cause}"),
            Self::Response { code, remark } => format!("{server} answered {code}: {remark}"),
        }
    }
}

impl fmt::Display for ClientError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.describe("the server"))
    }
}

impl std::error::Error for ClientError {}

impl From<io::Error> for ClientError {
    fn from(cause: io::Error) -> Self {
        Self::Io(cause)
    }
}

/// Turns a response that is not a success into an error.
pub fn check_success(response: &Frame) -> Result<(), ClientError> {
    if response.code == status::SUCCESS {
        return Ok(());
    }
    Err(ClientError::Response { code: response.code, remark: response.remark.clone().unwrap_or_default() })
}
