//! Checking messages and measuring their records, which needs no lock.

use std::slice;

use super::Sequencer;
use crate::format::encode::{BodyCrc, Placement, RecordEncoder};
use crate::format::validate;
use crate::{Error, Message, Result};

impl Sequencer {
    /// The length of a valid message's record.
    pub fn record_len(&self, message: &Message<'_>, continues_batch: bool) -> u64 {
        RecordEncoder::new(message, &self.store_host, continues_batch).size as u64
    }

    /// Checks a message, and encodes it as a record that has no place in the log.
    pub fn encode_apart(&self, message: &Message<'_>, store_ms: i64) -> Result<Vec<u8>> {
        message.validate()?;
        let (encoder, size) = self.measure(slice::from_ref(message))?;
        // It is delivered as part of a batch, whose mark takes room among the properties.
        RecordEncoder::new(message, &self.store_host, true).check_properties_len()?;
        let mut record = vec![0; size];
        encoder.write(&mut record, Placement::apart(0, store_ms), BodyCrc::of(message.body));
        Ok(record)
    }

    /// Checks all but the first message's topic. Returns its encoder, and the size of all the records.
    #[inline(always)]
    pub(super) fn measure<'a>(&'a self, messages: &'a [Message<'a>]) -> Result<(RecordEncoder<'a>, usize)> {
        let Some(first) = messages.first() else { return Err(Error::invalid("a batch must hold a message")) };
        let first_encoder = self.encoder(messages, 0);
        validate::check_content(first, first_encoder.keys, first_encoder.properties, self.max_body)?;
        first_encoder.check_properties_len()?;
        let size = first_encoder.size + if messages.len() > 1 { self.measure_others(messages)? } else { 0 };
        let limit = self.max_append;
        if size > limit {
            let what = if messages.len() > 1 { "batch" } else { "record" };
            return Err(Error::invalid(format!(
                "the {what} takes {size} bytes; the segment size and the maximum message size allow {limit}"
            )));
        }
        Ok((first_encoder, size))
    }

    fn measure_others(&self, messages: &[Message<'_>]) -> Result<usize> {
        let mut size = 0;
        for (at, message) in messages.iter().enumerate().skip(1) {
            let before = &messages[at - 1];
            if !message.is_state && (message.topic != before.topic || before.is_state) {
                validate::check_topic(message.topic)?;
            }
            validate::check_content(message, &message.keys, &message.properties, self.max_body)?;
            let encoder = self.encoder(messages, at);
            encoder.check_properties_len()?;
            size += encoder.size;
        }
        Ok(size)
    }

    #[inline(always)]
    pub(super) fn encoder<'a>(&'a self, messages: &'a [Message<'a>], at: usize) -> RecordEncoder<'a> {
        let continues_batch = at + 1 < messages.len();
        RecordEncoder::new(&messages[at], &self.store_host, continues_batch)
    }
}
