//! A request as its handler gets it.

use std::rc::Rc;
use std::str::FromStr;

use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, MutexGuard};

use super::response::{ErrorResponse, Reply};
use crate::remoting::frame::Frame;
use crate::server::net::{Peer, Permit};

/// JSON takes several times its length once it is parsed.
const MAX_JSON_BODY: usize = 1 << 20;

/// The locks that the requests of one connection share.
#[derive(Debug, Default)]
pub struct Session {
    /// Held by a request that reads or updates a position, so that those take effect in the order they came.
    pub position_order: Mutex<()>,
    /// Held by a request while it has a copy of a stored message, so that there is one such copy at most.
    pub message_copy: Mutex<()>,
}

/// A frame, with its connection's session and the permit that counts its memory.
#[derive(Debug)]
pub struct Request {
    pub frame: Frame,
    pub session: Rc<Session>,
    pub permit: Permit,
}

impl Request {
    /// The connection that it came on.
    pub fn peer(&self) -> &Peer {
        self.permit.peer()
    }

    /// Call this before reading messages for the response. See [`Peer::reserve_large_response`].
    pub async fn reserve_large_response(&self) -> Reply<MutexGuard<'_, ()>> {
        let guard = self.peer().reserve_large_response().await;
        guard.ok_or_else(|| ErrorResponse::system("the connection is closed"))
    }

    /// A field that the header must have.
    pub fn field<T: FromStr>(&self, name: &str) -> Reply<T> {
        let value = self.optional(name)?;
        value.ok_or_else(|| ErrorResponse::system(format_args!("the header lacks the field {name}")))
    }

    /// A field that the header may have.
    pub fn optional<T: FromStr>(&self, name: &str) -> Reply<Option<T>> {
        let Some(text) = self.frame.text(name) else { return Ok(None) };
        match text.parse() {
            Ok(value) => Ok(Some(value)),
            Err(_) => Err(ErrorResponse::system(format_args!("the field {name} cannot be {text:?}"))),
        }
    }

    pub fn json_body<T: DeserializeOwned>(&self) -> Reply<T> {
        if self.frame.body.len() > MAX_JSON_BODY {
            return Err(ErrorResponse::system(format_args!(
                "the body of this request may have {MAX_JSON_BODY} bytes"
            )));
        }
        serde_json::from_slice(&self.frame.body)
            .map_err(|cause| ErrorResponse::system(format_args!("the body is malformed: {cause}")))
    }
}
