//! The rules for the names of groups and clients.

use crate::Message;
use crate::error::excerpt;
use crate::format::broker_topics::TAKE_OVER_GROUP;
use crate::rocketmq::topics::DEAD_LETTER_PREFIX;
use crate::server::shared::error::{ServeError, ServeResult};

const MAX_CLIENT_ID: usize = 512;
const MAX_PRODUCER_GROUP: usize = 255;

/// One queue as one consumer group uses it. Positions and locks are kept under this key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupQueue {
    pub group: String,
    pub topic: String,
    pub queue: u32,
}

/// A consumer group's name becomes a part of its dead-letter topic's name, which must be legal.
pub fn check_consumer_group(group: &str) -> ServeResult<()> {
    if group == TAKE_OVER_GROUP {
        return Err(ServeError::Other(format!("the group {group} is reserved for the server")));
    }
    let dead_letter_topic = [DEAD_LETTER_PREFIX, group].concat();
    if group.is_empty() || Message::new(&dead_letter_topic, b"").validate().is_err() {
        return Err(ServeError::Other(format!(
            "{:?} is no legal name for a group: 1 to 122 of A-Z a-z 0-9 % | _ -",
            excerpt(group)
        )));
    }
    Ok(())
}

pub fn check_producer_group(group: &str) -> ServeResult<()> {
    if group.len() > MAX_PRODUCER_GROUP {
        return Err(ServeError::Other(format!(
            "a producer group's name may have {MAX_PRODUCER_GROUP} bytes"
        )));
    }
    Ok(())
}

pub fn check_client_id(client: &str) -> ServeResult<()> {
    if !(1..=MAX_CLIENT_ID).contains(&client.len()) {
        return Err(ServeError::Other(format!("a client's id has from 1 to {MAX_CLIENT_ID} bytes")));
    }
    Ok(())
}
