//! Keeps a panic within the request, connection or task that had it.

use std::fmt;
use std::panic::AssertUnwindSafe;

use futures::FutureExt;

/// A panic's message. The panic hook has printed it already.
#[derive(Debug)]
pub struct Panicked(String);

impl fmt::Display for Panicked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "panicked: {}", self.0)
    }
}

/// Runs a future, and turns a panic in it into an error.
pub async fn catch_panic<T>(work: impl Future<Output = T>) -> Result<T, Panicked> {
    AssertUnwindSafe(work).catch_unwind().await.map_err(|panic| {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or(panic.downcast_ref::<&str>().copied());
        Panicked(message.unwrap_or("no message").to_owned())
    })
}
