//! Putting a thinned copy in a segment's place.

use super::Thinner;
use crate::io::{Access, Io};
use crate::mapped::{THINNED_COPY, ballast_len, release_ballast};
use crate::store::thinning::copy::write_copy;
use crate::store::thinning::needs::Needs;
use crate::store::thinning::survey::Survey;
use crate::{Error, ErrorKind, IoBackend, Result};

/// What the filesystem and a checkpoint may need beside a copy.
const METADATA_ROOM: u64 = 256 << 10;

impl Thinner {
    /// Puts the copy that a survey describes in its segment's place. Says whether that was still there. It calls `pause` now and
    /// then, which can stop it.
    pub(super) fn rewrite(
        &self,
        survey: Survey,
        needs: &mut Needs<'_>,
        state_before: u64,
        pause: impl Fn() -> Result<()>,
    ) -> Result<bool> {
        let disk = self.state.disk();
        let segments = &self.state.log().segments;
        self.make_room(&survey)?;
        let restarts = self.state.log().offsets.restarts().get();
        needs.mark_erased(|queue, offsets| {
            self.maintenance.with(|it| it.mark_gone(queue, offsets, restarts))
        })?;
        let path = segments.dir().join(THINNED_COPY);
        disk.remove(&path)?;
        let copy = disk.open(&path, Access::Create)?;
        let mut io = Io::new(disk.clone(), IoBackend::Syscall)?;
        let replaced = write_copy(&mut io, segments, &survey, &copy, |_| pause())
            .map_err(spoils_only_the_copy)
            .and_then(|()| self.maintenance.with(|it| it.replace(survey.file, &copy, state_before)));
        if !matches!(replaced, Ok(true)) {
            // If this fails too, closing or the next recovery removes it.
            let _ = disk.remove(&path);
        }
        replaced
    }

    /// The copy may take the space that appends leave free, and the ballast, since it gives back more.
    fn make_room(&self, survey: &Survey) -> Result<()> {
        let disk = self.state.disk();
        let space = disk.space(self.state.log().segments.dir())?;
        let needed = survey.copy_len();
        if space.total == 0 || space.free >= needed + METADATA_ROOM {
            return Ok(());
        }
        if space.free + ballast_len(disk)? < needed {
            let text =
                format!("a thinned copy of {} needs {needed} free bytes", survey.file.path().display());
            return Err(Error::new(ErrorKind::NoSpace, text));
        }
        self.maintenance.with(|_| release_ballast(disk))
    }
}

/// Nothing depends on the copy yet, so a sync of it that has failed does not stop the store.
fn spoils_only_the_copy(error: Error) -> Error {
    match error.kind() {
        _ if error.raw_os_error() == Some(libc::ENOSPC) => Error::new(ErrorKind::NoSpace, error.to_string()),
        ErrorKind::Failed => Error::new(ErrorKind::Io, error.to_string()),
        _ => error,
    }
}
