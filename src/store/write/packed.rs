//! Packing the bodies of an append, for the topics that ask for it. It holds no lock.

use std::borrow::Cow;

use crate::format::packing;
use crate::state::Topics;
use crate::{Compression, Message};

/// For each message, its packed body and the marks for that, if it has one. It is empty if none has.
#[derive(Debug, Default)]
pub struct Packed(Vec<Option<(Vec<u8>, u32)>>);

impl Packed {
    /// A body of more than `max_body` bytes stays as it is, so that it is refused.
    pub fn new(topics: &Topics, messages: &[Message<'_>], max_body: u64) -> Self {
        if !topics.may_pack() {
            return Self::default();
        }
        Self::with(messages, |message| {
            let may_pack = (packing::MIN_LEN..=max_body as usize).contains(&message.body.len());
            if may_pack { topics.settings(message.topic).compress } else { Compression::None }
        })
    }

    pub fn with(messages: &[Message<'_>], compression_for: impl Fn(&Message<'_>) -> Compression) -> Self {
        let mut bodies = Vec::new();
        for (index, message) in messages.iter().enumerate().filter(|(_, it)| !packing::is_packed(it.sys_flag))
        {
            if let packed @ Some(_) = packing::pack(compression_for(message), message.body) {
                bodies.resize(messages.len(), None);
                bodies[index] = packed;
            }
        }
        Self(bodies)
    }

    /// The messages that this was made for, as they are to be stored.
    pub fn apply<'a>(&'a self, messages: &'a [Message<'a>]) -> Cow<'a, [Message<'a>]> {
        if self.0.is_empty() {
            return Cow::Borrowed(messages);
        }
        let stored = |(message, packed): (&Message<'a>, &'a Option<(Vec<u8>, u32)>)| match packed {
            Some((body, marks)) => {
                Message { body, sys_flag: packing::plain_flag(message.sys_flag) | marks, ..message.clone() }
            }
            None => message.clone(),
        };
        messages.iter().zip(&self.0).map(stored).collect()
    }
}
