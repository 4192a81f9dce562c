//! What the writer knows beyond the state: the effects of the appends that have not been applied yet.

use super::pending::Pending;
use super::undecided::Undecided;
use super::watchers::Watchers;
use crate::Result;
use crate::format::record::View;
use crate::format::state;
use crate::state::State;
use crate::state::tables::{self, FirstRecord, Place};

#[derive(Debug, Default)]
pub struct Overlay {
    pub pending: Pending,
    pub undecided: Undecided,
    pub watchers: Watchers,
}

impl Overlay {
    /// Notes what a record that was not made here will do.
    pub fn note(
        &mut self,
        state: &State,
        view: View<'_>,
        first_at: impl Fn(u64) -> Option<FirstRecord>,
    ) -> Result<()> {
        self.undecided.note(view.offset(), view.transaction());
        if state::is_state(view) {
            self.note_changes(state, view.body(), Place::of(view), first_at)?;
        }
        Ok(())
    }

    /// Notes what the state record with this body will do.
    pub fn note_changes(
        &mut self,
        state: &State,
        body: &[u8],
        place: Place,
        first_at: impl Fn(u64) -> Option<FirstRecord>,
    ) -> Result<()> {
        let changes = tables::decode(body, place.at)?;
        changes.iter().for_each(|change| self.watchers.note(change));
        if self.pending.note(&state.tables(), changes, place, first_at) {
            state.urgent().advance(place.end);
        }
        Ok(())
    }
}
