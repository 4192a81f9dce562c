//! Asking the kernel whether what was written to a pipe or a Unix socket has been read.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use rustix::net::{AddressFamily, SocketType, netlink, sockopt};

pub enum Channel {
    Pipe,
    /// Node.js and some shells connect a child's output in this way.
    UnixSocket {
        diagnostics: File,
        inode: u32,
    },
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
        let diagnostics =
            rustix::net::socket(AddressFamily::NETLINK, SocketType::DGRAM, Some(netlink::SOCK_DIAG))?;
        let channel = Self::UnixSocket { diagnostics: diagnostics.into(), inode: meta.ino() as u32 };
        // If the kernel does not answer, that must show before anything is printed.
        channel.is_all_read(out)?;
        Ok(Some(channel))
    }

    pub fn is_all_read(&self, out: &File) -> io::Result<bool> {
        let Self::UnixSocket { diagnostics, inode } = self else {
            return Ok(rustix::io::ioctl_fionread(out)? == 0);
        };
        let unread = unread_bytes(diagnostics, *inode)?;
        // A reader that closes its socket empties it too. If it had not read all, it first leaves us an error.
        match sockopt::socket_error(out)? {
            Ok(()) => Ok(unread == 0),
            Err(_) => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }
}

/// The memory that a Unix socket's unread output takes. sock_diag(7) describes the request and its answer.
fn unread_bytes(mut diagnostics: &File, inode: u32) -> io::Result<u32> {
    const BY_FAMILY: u16 = 20;
    const SHOW_QUEUE_LENGTHS: u32 = 0x10;
    const NO_COOKIE: [u8; 8] = [0xFF; 8];
    let request = [
        &40_u32.to_ne_bytes()[..],
        &BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[libc::AF_UNIX as u8, 0, 0, 0],
        &u32::MAX.to_ne_bytes(),
        &inode.to_ne_bytes(),
        &SHOW_QUEUE_LENGTHS.to_ne_bytes(),
        &NO_COOKIE,
    ];
    diagnostics.write_all(&request.concat())?;
    let mut answer = [0; 128];
    let len = diagnostics.read(&mut answer)?;
    // After the headers come the lengths of the input, and then of the output.
    match answer[..len].get(40..44).and_then(|bytes| bytes.try_into().ok()) {
        Some(bytes) if answer[4..6] == BY_FAMILY.to_ne_bytes() => Ok(u32::from_ne_bytes(bytes)),
        _ => Err(io::Error::other("the kernel gives no diagnostics for this Unix socket")),
    }
}
