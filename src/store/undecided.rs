//! The transactions that wait for a decision, as the writer sees them.
//!
//! A decision is a new record that names the prepared one. A commit carries the whole message again, and that
//! copy is what consumers get.

use std::collections::BTreeSet;
use std::slice;
use std::sync::Mutex;

use crate::format::record::View;
use crate::log::{Attempt, Sequencer};
use crate::sync::lock;
use crate::{Error, ErrorKind, LogOffset, Message, Result, Transaction};

/// The offsets of the prepared records that no append has decided, whether or not it is acknowledged yet.
#[derive(Debug)]
pub struct Undecided(Mutex<BTreeSet<u64>>);

impl Undecided {
    pub fn new(offsets: BTreeSet<u64>) -> Self {
        Self(Mutex::new(offsets))
    }

    pub fn check(&self, prepared: LogOffset) -> Result<()> {
        check_in(&lock(&self.0), prepared)
    }

    /// Tries to append a message that prepares or decides a transaction.
    pub fn try_append(&self, sequencer: &Sequencer, message: &Message<'_>) -> Result<Attempt> {
        // The lock is held across the append, so that each transaction is decided once.
        let mut undecided = lock(&self.0);
        let decides = decided_by(message.transaction);
        if let Some(prepared) = decides.filter(|&prepared| prepared != Transaction::ELSEWHERE) {
            check_in(&undecided, prepared)?;
        }
        let attempt = sequencer.try_append(slice::from_ref(message))?;
        if let Attempt::Appended(receipt) = attempt {
            record(&mut undecided, receipt.offset.0, message.transaction);
        }
        Ok(attempt)
    }

    /// Takes account of the records that `attempt` copies from another log, if it does.
    pub fn try_copy(
        &self,
        records: &[View<'_>],
        attempt: impl FnOnce() -> Result<Attempt>,
    ) -> Result<Attempt> {
        let mut undecided = lock(&self.0);
        let attempt = attempt()?;
        if matches!(attempt, Attempt::Appended(_)) {
            for view in records {
                record(&mut undecided, view.offset(), view.transaction());
            }
        }
        Ok(attempt)
    }

    /// Takes account of a record that the log had when it was opened, and that is not acknowledged.
    pub fn take_in(&self, view: View<'_>) {
        record(&mut lock(&self.0), view.offset(), view.transaction());
    }
}

fn decided_by(transaction: Transaction) -> Option<LogOffset> {
    match transaction {
        Transaction::Committed(prepared) | Transaction::RolledBack(prepared) => Some(prepared),
        Transaction::None | Transaction::Prepared => None,
    }
}

fn record(undecided: &mut BTreeSet<u64>, offset: u64, transaction: Transaction) {
    if let Some(prepared) = decided_by(transaction) {
        undecided.remove(&prepared.0);
    } else if transaction == Transaction::Prepared {
        undecided.insert(offset);
    }
}

fn check_in(undecided: &BTreeSet<u64>, prepared: LogOffset) -> Result<()> {
    if undecided.contains(&prepared.0) {
        return Ok(());
    }
    let text = format!(
        "there is no undecided transaction at log offset {prepared}; it may have been decided already"
    );
    Err(Error::new(ErrorKind::NotFound, text).at(prepared.0))
}
