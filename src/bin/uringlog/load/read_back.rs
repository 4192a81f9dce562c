//! Reading a run's messages back.

use anyhow::{Context, Result, ensure};
use uringlog::{LogOffset, Record, Start, Store};

use super::messages::Messages;

/// One record in this many is also looked up in its queue and by its key.
const SAMPLE_EVERY: usize = 20_011;

/// Fails unless the store holds each producer's `sent` messages, once, in order and unchanged.
/// If retention has deleted the oldest, it must hold all the later ones.
pub fn check(store: &Store, mut messages: Messages, sent: &[u64]) -> Result<()> {
    let nothing_deleted = store.trim()?.min_offset == LogOffset(0);
    // Each producer's next number. After retention it is unknown until the producer's first record is seen.
    let mut next = vec![nothing_deleted.then_some(0); sent.len()];
    for (at, record) in store.scan_all().enumerate() {
        let record = record?;
        let unknown = || format!("the record at {} is none that was sent", record.offset());
        let (producer, number) = messages.identify(&record).with_context(unknown)?;
        let next_number = next.get_mut(producer as usize).with_context(unknown)?;
        let expected = next_number.unwrap_or(number);
        *next_number = Some(number + 1);
        ensure!(number == expected, "producer {producer}: message {number} stands where {expected} should");
        if at % SAMPLE_EVERY == 0 {
            look_up(store, &record)?;
        }
    }
    ensure!(
        next.iter().zip(sent).all(|(next, sent)| next.is_none_or(|next| next == *sent)),
        "the last messages are missing"
    );
    let queued: u64 = store.queues()?.iter().map(|queue| queue.max_offset.0).sum();
    let total: u64 = sent.iter().sum();
    ensure!(queued == total, "{total} messages were sent, but the queues have {queued}");
    Ok(())
}

fn look_up(store: &Store, record: &Record) -> Result<()> {
    let by_queue =
        store.reader(record.topic(), record.queue(), Start::At(record.queue_offset()))?.try_next()?;
    let by_key = store.find(record.topic(), record.keys().next().unwrap_or_default(), .., 2)?;
    let found: Vec<LogOffset> = by_queue.iter().chain(&by_key).map(Record::offset).collect();
    ensure!(
        found == [record.offset(); 2],
        "the record at {} is not found by its queue offset and key",
        record.offset()
    );
    Ok(())
}
