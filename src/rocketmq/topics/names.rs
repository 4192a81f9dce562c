//! Topic names that have a meaning in RocketMQ.

pub use crate::format::broker_topics::{ABANDONED, DEAD_LETTER_PREFIX, RETRY_PREFIX, TEMPLATE, is_system};

/// Where clients send their traces.
pub const TRACES: &str = "RMQ_SYS_TRACE_TOPIC";
