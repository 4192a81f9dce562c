//! A TCP connection, on the ring or on epoll, and the runtime that goes with it.

use std::io;
use std::net::Shutdown;

use anyhow::{Context, Result};
use tokio::net::TcpStream;
use tokio::task::LocalSet;
use tokio_uring::buf::BoundedBuf;

const READ_SIZE: usize = 64 << 10;
const SUBMISSIONS: u32 = 256;
/// The oldest Linux that tokio-uring supports. The store's own ring works on older ones.
const RING_KERNEL: (u32, u32) = (5, 10);

pub enum Runtime {
    Ring(tokio_uring::Runtime),
    Plain(tokio::runtime::Runtime),
}

impl Runtime {
    pub fn ring(connections: u32) -> io::Result<Self> {
        // Without /proc the release is unknown, and the ring is tried.
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        check_kernel(release.trim())?;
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

/// Refuses a release, such as `5.8.0-63-generic`, that is too old for tokio-uring.
fn check_kernel(release: &str) -> io::Result<()> {
    let mut numbers = release.split(|character: char| !character.is_ascii_digit()).map(str::parse::<u32>);
    let (Some(Ok(major)), Some(Ok(minor))) = (numbers.next(), numbers.next()) else { return Ok(()) };
    if (major, minor) >= RING_KERNEL {
        return Ok(());
    }
    let (major, minor) = RING_KERNEL;
    let text = format!("it needs Linux {major}.{minor}, and this is {release}");
    Err(io::Error::new(io::ErrorKind::Unsupported, text))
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

#[test]
fn the_network_uses_the_ring_only_from_linux_5_10_on() {
    for release in ["4.19.325", "5.6.0", "5.9.16-200.fc33.x86_64", "5.9-rc1"] {
        let error = check_kernel(release).unwrap_err();
        assert_eq!(error.to_string(), format!("it needs Linux 5.10, and this is {release}"));
    }
    for release in ["5.10.0-33-amd64", "5.15", "6.1.0", "10.0.1", ""] {
        check_kernel(release).unwrap();
    }
}
