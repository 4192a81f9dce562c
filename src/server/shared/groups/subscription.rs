//! Which messages of a topic a consumer wants.

use crate::Filter;
use crate::server::shared::error::{ServeError, ServeResult};

const MAX_EXPRESSION: usize = 8 << 10;

#[derive(Debug)]
pub struct Subscription {
    pub topic: String,
    /// Such as `paid || shipped`, or `*`.
    pub expression: String,
    /// Only `TAG` is supported, which is also the default.
    pub expression_type: Option<String>,
    /// The client raises this when it changes the subscription.
    pub version: i64,
}

impl Subscription {
    pub fn filter(&self) -> ServeResult<Filter> {
        parse_filter(self.expression_type.as_deref(), &self.expression)
    }

    /// The bytes of memory that it takes.
    pub(super) fn size(&self) -> usize {
        let type_len = self.expression_type.as_ref().map_or(0, String::len);
        size_of::<Self>() + self.topic.len() + self.expression.len() + type_len
    }
}

pub fn parse_filter(expression_type: Option<&str>, expression: &str) -> ServeResult<Filter> {
    let kind = expression_type.unwrap_or_default();
    if !matches!(kind, "" | "TAG") {
        return Err(ServeError::BadFilter(format!("a filter of type {kind} is not supported by uringlog")));
    }
    if expression.len() > MAX_EXPRESSION {
        return Err(ServeError::BadFilter(format!("a tag expression may have {MAX_EXPRESSION} bytes")));
    }
    expression.parse::<Filter>().map_err(|error| ServeError::BadFilter(error.to_string()))
}
