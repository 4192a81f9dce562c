//! The transactions that wait for a decision, as the writer sees them.
//!
//! A decision is a new record that names the prepared one. A commit carries the whole message again, and that
//! copy is what consumers get.

use std::collections::BTreeSet;

use crate::{Error, ErrorKind, LogOffset, Result, Transaction};

/// The offsets of the prepared records that no append has decided, whether or not it is acknowledged yet.
#[derive(Debug, Default)]
pub struct Undecided(pub BTreeSet<u64>);

impl Undecided {
    pub fn check(&self, prepared: LogOffset) -> Result<()> {
        if self.0.contains(&prepared.0) {
            return Ok(());
        }
        let text = format!(
            "there is no undecided transaction at log offset {prepared}; it may have been decided already"
        );
        Err(Error::new(ErrorKind::NotFound, text).at(prepared.0))
    }

    /// Fails if a record would decide a transaction that is not undecided.
    pub fn check_decision(&self, transaction: Transaction) -> Result<()> {
        let prepared = transaction.decides().filter(|&prepared| prepared != Transaction::ELSEWHERE);
        prepared.map_or(Ok(()), |prepared| self.check(prepared))
    }

    /// Takes account of a record that has been appended.
    pub fn note(&mut self, offset: u64, transaction: Transaction) {
        if let Some(prepared) = transaction.decides() {
            self.0.remove(&prepared.0);
        } else if transaction == Transaction::Prepared {
            self.0.insert(offset);
        }
    }
}
