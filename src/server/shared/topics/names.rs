//! Which topics clients may have.

use crate::Message;
use crate::rocketmq::topics::is_system;
use crate::server::shared::error::{ServeError, ServeResult};

pub fn check_deletable(name: &str) -> ServeResult<()> {
    if is_system(name) {
        return Err(ServeError::Forbidden(format!("the system topic {name} cannot be deleted")));
    }
    Ok(())
}

/// Checks that clients may have a topic of this name.
pub fn check_name(name: &str) -> ServeResult<()> {
    if is_system(name) {
        return Err(ServeError::Forbidden(format!("the system topic {name} is not supported by uringlog")));
    }
    Message::new(name, b"").validate().map_err(|error| ServeError::NoTopic(error.to_string()))
}
