//! A TCP connection, on the ring or on epoll, and the runtime that goes with it.

use std::io;
use std::net::Shutdown;

use anyhow::{Context, Result};
use tokio::net::TcpStream;
use tokio::task::LocalSet;
use tokio_uring::buf::BoundedBuf;

const READ_SIZE: usize = 64 << 10;
const SUBMISSIONS: u32 = 256;

pub enum Runtime {
    Ring(tokio_uring::Runtime),
    Plain(tokio::runtime::Runtime),
}

impl Runtime {
    pub fn ring(connections: u32) -> io::Result<Self> {
        // Each connection has a read and a write under way at most.
        let completions = (2 * connections).max(2 * SUBMISSIONS);
        let mut ring = tokio_uring::uring_builder();
        ring.setup_cqsize(completions);
        tokio_uring::Runtime::new(tokio_uring::builder().entries(SUBMISSIONS).uring_builder(&ring))
            .map(Self::Ring)
    }

    pub fn plain() -> Result<Self> {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map(Self::Plain)
            .context("cannot start tokio")
    }

    pub fn is_ring(&self) -> bool {
        matches!(self, Self::Ring(_))
    }

    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        match self {
            Self::Ring(runtime) => runtime.block_on(work),
            Self::Plain(runtime) => LocalSet::new().block_on(runtime, work),
        }
    }
}

pub enum Socket {
    Ring(tokio_uring::net::TcpStream),
    Plain(TcpStream),
}

impl Socket {
    pub fn new(stream: TcpStream, on_ring: bool) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        if !on_ring {
            return Ok(Self::Plain(stream));
        }
        let stream = stream.into_std()?;
        // Otherwise some kernels complete a read with EAGAIN, rather than wait for data.
        stream.set_nonblocking(false)?;
        Ok(Self::Ring(tokio_uring::net::TcpStream::from_std(stream)))
    }

    /// Adds to `buffer` what has arrived, and returns how much. If the future is dropped, so is the buffer's content.
    pub async fn read(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        // A socket that always has data would otherwise keep the thread to itself.
        tokio::task::coop::consume_budget().await;
        buffer.reserve(READ_SIZE);
        match self {
            Self::Ring(stream) => {
                let len = buffer.len();
                let (read, slice) = stream.read(std::mem::take(buffer).slice(len..)).await;
                *buffer = slice.into_inner();
                read
            }
            Self::Plain(stream) => loop {
                stream.readable().await?;
                match stream.try_read_buf(buffer) {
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
            Self::Plain(stream) => loop {
                stream.writable().await?;
                match stream.try_write(&buffer[from..]) {
                    Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                    written => return written,
                }
            },
        }
    }

    /// The only failure is that the peer has gone already.
    pub fn shut(&self, how: Shutdown) {
        match (self, how) {
            (Self::Ring(stream), _) => drop(stream.shutdown(how)),
            (Self::Plain(stream), Shutdown::Write) => {
                _ = rustix::net::shutdown(stream, rustix::net::Shutdown::Write);
            }
            (Self::Plain(_), _) => {}
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // A request on the ring holds the descriptor open until it completes, even if its future is gone.
        self.shut(Shutdown::Both);
    }
}
