//! Who has sent a request, and whether that account may make it.
//!
//! Invariant: with accounts, no request reaches its handler without a valid signature. One that is not listed here
//! is for administrators. A handler checks the topics and groups that only a body or a stored record names.

use std::collections::BTreeMap;

use super::request::Request;
use super::response::{ErrorResponse, Reply};
use crate::certificates::Watched;
use crate::rocketmq::remoting::codes::request::*;
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::frame::Frame;
use crate::server::shared::Shared;
use crate::server::shared::access::{Accounts, Right, Signer};

const SIGNATURE: &str = "Signature";
/// Clients up to 4.9.3 add this field after they have signed.
const UNSIGNED_FIELD: &str = "_UNIQUE_KEY_QUERY";

/// Notes the request's signer in it, and checks the rights that its header calls for.
pub fn admit(shared: &Shared, request: &mut Request) -> Reply<()> {
    let Some(accounts) = &shared.accounts else { return Ok(()) };
    request.signer = Some(authenticate(accounts, &request.frame)?);
    let request = &*request;
    let text = |name: &str| request.frame.text(name).unwrap_or_default();
    let topic = |name: &str, right: Right| request.check_topic(text(name), right);
    match request.frame.code {
        SEND | RECALL => topic("topic", Right::Publish),
        SEND_V2 | SEND_BATCH => topic("b", Right::Publish),
        PULL | LITE_PULL | POP | QUERY_POSITION | UPDATE_POSITION => {
            topic("topic", Right::Subscribe).and(request.check_group(text("consumerGroup")))
        }
        QUERY_BY_KEY => topic("topic", Right::Subscribe),
        MIN_OFFSET | MAX_OFFSET | SEARCH_BY_TIME | EARLIEST_TIME | TOPIC_STATS | TOPIC_CONFIG
        | TOPIC_CONSUMERS => topic("topic", Right::Subscribe).or_else(|_| topic("topic", Right::Publish)),
        SEND_BACK | GROUP_CONFIG => request.check_group(text("group")),
        LIST_CONSUMERS | CONSUME_STATS | CONSUMER_CONNECTIONS => request.check_group(text("consumerGroup")),
        // Their handlers check what they name.
        HEARTBEAT | LOCK_QUEUES | UNLOCK_QUEUES | END_TRANSACTION | VIEW_BY_ID => Ok(()),
        ACK | BATCH_ACK | CHANGE_INVISIBLE_TIME => Ok(()),
        // They change only the caller's own connection, or tell what any NameServer would.
        UNREGISTER_CLIENT | CHECK_SUBSCRIPTION | ROUTE | CLUSTER_INFO => Ok(()),
        code => request.check_account(
            |account| account.is_admin,
            format_args!("make request {code}, which needs an administrator"),
        ),
    }
}

fn authenticate(accounts: &Watched<Accounts>, frame: &Frame) -> Reply<Signer> {
    let Some((access_key, signature)) = frame.text("AccessKey").zip(frame.text(SIGNATURE)) else {
        return Err(denied("the request is not signed, and this server needs an account"));
    };
    // What is signed is the values of all other fields in the order of their names, and then the body.
    let mut fields: BTreeMap<&str, &str> =
        frame.fields.iter().filter(|(name, _)| *name != SIGNATURE).collect();
    let verify = |fields: &BTreeMap<&str, &str>| {
        let parts: Vec<&[u8]> =
            fields.values().map(|value| value.as_bytes()).chain([&frame.body[..]]).collect();
        Signer::verify(accounts, access_key, signature, &parts.concat())
    };
    let signer = verify(&fields).or_else(|| fields.remove(UNSIGNED_FIELD).and_then(|_| verify(&fields)));
    signer.ok_or_else(|| denied("the access key is unknown, or the signature is wrong"))
}

fn denied(remark: impl std::fmt::Display) -> ErrorResponse {
    ErrorResponse::new(status::NO_PERMISSION, remark)
}
