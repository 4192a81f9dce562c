//! Recalling a delayed message before its time.

use base64::prelude::{BASE64_URL_SAFE, Engine};

use super::request::Request;
use super::response::{ErrorResponse, Reply, success};
use crate::format::properties::{self, UNIQ_KEY};
use crate::rocketmq::remoting::codes::status;
use crate::server::shared::{Shared, Work};
use crate::{ErrorKind, LogOffset, Store};

/// The handle for a message's send to return. The proxy reads the first five words, which are those of a broker's.
pub fn handle(shared: &Shared, topic: &str, due_ms: i64, unique_key: &str, offset: LogOffset) -> String {
    BASE64_URL_SAFE.encode(format!("v1 {topic} {} {due_ms} {unique_key} {offset}", shared.identity.name))
}

pub async fn recall(shared: &Shared, request: &Request) -> Reply {
    let topic: String = request.field("topic")?;
    let handle: String = request.field("recallHandle")?;
    let (unique_key, offset) = parse(&handle, &topic).ok_or_else(|| {
        ErrorResponse::new(
            status::ILLEGAL_OPERATION,
            format_args!("this server gave no such handle for topic {topic}"),
        )
    })?;
    let key = unique_key.clone();
    let cancel = move |store: &Store| {
        let waiting = store.waiting_at(offset)?;
        let message = waiting.as_ref().and_then(|waiting| waiting.message());
        if !message
            .is_some_and(|it| it.topic() == topic && properties::get(it.properties(), UNIQ_KEY) == Some(&key))
        {
            return Ok(None);
        }
        match store.cancel(offset) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            cancelled => cancelled.map(Some),
        }
    };
    let Some(ticket) = shared.store.run(Work::Lookup, cancel).await? else {
        let remark = "no such message is waiting; it may have been delivered or recalled";
        return Err(ErrorResponse::new(status::ILLEGAL_OPERATION, remark));
    };
    shared.store.acknowledged(ticket).await?;
    Ok(success().with("msgId", unique_key))
}

/// The message's unique key, and the log offset of its append.
fn parse(handle: &str, topic: &str) -> Option<(String, LogOffset)> {
    let text = String::from_utf8(BASE64_URL_SAFE.decode(handle).ok()?).ok()?;
    let (words, offset) = text.rsplit_once(' ')?;
    let ["v1", named, _, _, unique_key] = Vec::from_iter(words.splitn(5, ' '))[..] else { return None };
    (named == topic).then_some((unique_key.to_owned(), LogOffset(offset.parse().ok()?)))
}
