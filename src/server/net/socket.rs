//! A TCP connection, on the ring or on epoll.

use std::io;
use std::net::Shutdown;

use bytes::BufMut;
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio_uring::buf::BoundedBuf;

/// The most that the kernel takes beyond what is on its way to the client. Without this bound it wakes a writer only
/// once a third of its buffer of several MiB has drained, and a steady reader would seem to have stalled.
const MAX_UNSENT: u32 = 128 << 10;

/// Sets the options of a connection that carries responses.
pub(super) fn tune(stream: &TcpStream) -> io::Result<()> {
    // A kernel that lacks this option can still serve.
    let _ = SockRef::from(stream).set_tcp_notsent_lowat(MAX_UNSENT);
    stream.set_nodelay(true)
}

pub enum Socket {
    Ring(tokio_uring::net::TcpStream),
    Epoll(TcpStream),
}

impl Socket {
    pub fn new(stream: TcpStream, on_ring: bool) -> io::Result<Self> {
        tune(&stream)?;
        if !on_ring {
            return Ok(Self::Epoll(stream));
        }
        let stream = stream.into_std()?;
        // Otherwise some kernels complete a read with EAGAIN, rather than wait for data.
        stream.set_nonblocking(false)?;
        Ok(Self::Ring(tokio_uring::net::TcpStream::from_std(stream)))
    }

    /// Adds to `buffer` up to `room` bytes that have arrived, and returns how many. The ring owns the buffer during a
    /// read, so dropping the future may leave `buffer` empty.
    pub async fn read(&self, buffer: &mut Vec<u8>, room: usize) -> io::Result<usize> {
        // A socket that always has data would otherwise keep the thread to itself.
        tokio::task::coop::consume_budget().await;
        buffer.reserve_exact(room);
        match self {
            Self::Ring(stream) => {
                let len = buffer.len();
                let (read, slice) = stream.read(std::mem::take(buffer).slice(len..len + room)).await;
                *buffer = slice.into_inner();
                read
            }
            Self::Epoll(stream) => loop {
                stream.readable().await?;
                match stream.try_read_buf(&mut buffer.limit(room)) {
                    Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                    read => return read,
                }
            },
        }
    }

    /// Writes some of `buffer` from `from` on, and returns how much.
    pub async fn write(&self, buffer: &mut Vec<u8>, from: usize) -> io::Result<usize> {
        match self {
            Self::Ring(stream) => {
                let (written, slice) = stream.write(std::mem::take(buffer).slice(from..)).submit().await;
                *buffer = slice.into_inner();
                written
            }
            Self::Epoll(stream) => loop {
                stream.writable().await?;
                match stream.try_write(&buffer[from..]) {
                    Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                    written => return written,
                }
            },
        }
    }

    /// Ends the outgoing stream. It can fail only if the peer has gone already, which does no harm.
    pub fn shut_down_writing(&self) {
        match self {
            Self::Ring(stream) => {
                let _ = stream.shutdown(Shutdown::Write);
            }
            Self::Epoll(stream) => {
                let _ = rustix::net::shutdown(stream, rustix::net::Shutdown::Write);
            }
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // A request on the ring holds the descriptor open until it completes, even if its future is gone.
        if let Self::Ring(stream) = self {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}
