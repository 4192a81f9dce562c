//! The single-threaded runtime of the network thread: tokio-uring, or tokio on epoll.

use std::io;

use tokio::task::LocalSet;

const SUBMISSIONS: u32 = 256;
/// The oldest Linux that tokio-uring supports. The store's own ring works on older ones.
const RING_KERNEL: (u32, u32) = (5, 10);

pub enum Runtime {
    Ring(tokio_uring::Runtime),
    Epoll(tokio::runtime::Runtime),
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

    pub fn epoll() -> io::Result<Self> {
        tokio::runtime::Builder::new_current_thread().enable_all().build().map(Self::Epoll)
    }

    pub fn is_ring(&self) -> bool {
        matches!(self, Self::Ring(_))
    }

    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        match self {
            Self::Ring(runtime) => runtime.block_on(work),
            Self::Epoll(runtime) => LocalSet::new().block_on(runtime, work),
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
