//! Asking the kernel whether what was written to a pipe or a Unix socket has been read.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileTypeExt;

use rustix::net::{AddressFamily, sockopt};

pub enum Channel {
    Pipe,
    /// Node.js and some shells connect a child's output in this way.
    UnixSocket,
}

impl Channel {
    /// `None` if `out` is neither.
    pub fn of(out: &File) -> io::Result<Option<Self>> {
        let meta = out.metadata()?;
        if meta.file_type().is_fifo() {
            return Ok(Some(Self::Pipe));
        }
        if !meta.file_type().is_socket() || sockopt::socket_domain(out)? != AddressFamily::UNIX {
            return Ok(None);
        }
        // If the kernel does not answer, that must show before anything is printed.
        Self::UnixSocket.is_all_read(out)?;
        Ok(Some(Self::UnixSocket))
    }

    pub fn is_all_read(&self, out: &File) -> io::Result<bool> {
        if let Self::Pipe = self {
            return Ok(rustix::io::ioctl_fionread(out)? == 0);
        }
        let unread = uringlog::unread_output(out)?;
        // A reader that closes its socket empties it too. If it had not read all, it first leaves us an error.
        match sockopt::socket_error(out)? {
            Ok(()) => Ok(unread == 0),
            Err(_) => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }
}
