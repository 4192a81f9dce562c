//! Reading a run's messages back.

use anyhow::{Context, Result, ensure};
use uringlog::{LogOffset, Store};

use super::messages::Messages;

/// Fails unless the store holds each producer's `sent` messages, once, in order and unchanged.
pub fn read_back(store: &Store, mut messages: Messages, sent: &[u64]) -> Result<()> {
    let mut next = vec![0; sent.len()];
    for record in store.scan(LogOffset(0)) {
        let record = record?;
        let unknown = || format!("the record at {} is none that was sent", record.offset());
        let (producer, number) = messages.identify(&record).with_context(unknown)?;
        let next = next.get_mut(producer as usize).with_context(unknown)?;
        ensure!(number == *next, "producer {producer}: message {number} stands where {next} should");
        *next += 1;
    }
    ensure!(
        next == sent,
        "{} messages were sent, but {} read back",
        sent.iter().sum::<u64>(),
        next.iter().sum::<u64>()
    );
    Ok(())
}
