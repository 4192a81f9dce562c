//! Passing a client's connection on to another server. One with TLS goes byte for byte, and `upstream` takes a plain one.
//!
//! A line in HAProxy's PROXY format goes first, with the client's address. Anyone can send one, so that address is only
//! for people to read.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;

use super::tls::HANDSHAKE;

/// No frame and no TLS handshake starts with this byte.
const FIRST_BYTE: u8 = b'P';
const MAX_LINE: usize = 107;

/// Each direction gets a buffer of this length. Returns when either end has closed its connection.
pub async fn relay(
    mut client: TcpStream,
    from: SocketAddr,
    mut server: TcpStream,
    buffer: usize,
) -> io::Result<()> {
    super::socket::tune(&client)?;
    introduce(&mut server, from).await?;
    copy_bidirectional_with_sizes(&mut client, &mut server, buffer, buffer).await?;
    SockRef::from(&client).set_linger(None)
}

/// Has the kernel reset a connection if this process dies, or drops it. After a plain close, the Java client 4.9 would wait
/// out the timeouts of its open requests.
pub fn reset_when_dropped(stream: &TcpStream) -> io::Result<()> {
    SockRef::from(stream).set_linger(Some(Duration::ZERO))
}

pub(super) async fn introduce(server: &mut TcpStream, from: SocketAddr) -> io::Result<()> {
    server.set_nodelay(true)?;
    let to = server.peer_addr()?;
    let family = if from.is_ipv4() { "TCP4" } else { "TCP6" };
    let line = format!("PROXY {family} {} {} {} {}\r\n", from.ip(), to.ip(), from.port(), to.port());
    server.write_all(line.as_bytes()).await
}

/// Waits for a connection's first bytes. If it has been passed on, this takes its line, and returns the client's address.
pub async fn origin(stream: &mut TcpStream) -> io::Result<Option<SocketAddr>> {
    let mut first = [0];
    if stream.peek(&mut first).await? == 0 || first != [FIRST_BYTE] {
        return Ok(None);
    }
    let mut line = Vec::new();
    while !line.ends_with(b"\r\n") && line.len() < MAX_LINE {
        line.push(stream.read_u8().await?);
    }
    parse(&line).map(Some).ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// Waits for the client's first byte, and leaves it in the stream.
pub async fn starts_tls(stream: &TcpStream) -> io::Result<bool> {
    let mut first = [0];
    stream.peek(&mut first).await?;
    Ok(first == [HANDSHAKE])
}

fn parse(line: &[u8]) -> Option<SocketAddr> {
    let words: Vec<&str> = str::from_utf8(line).ok()?.strip_suffix("\r\n")?.split(' ').collect();
    let ["PROXY", _, ip, _, port, _] = words[..] else { return None };
    Some(SocketAddr::new(ip.parse().ok()?, port.parse().ok()?))
}

#[test]
fn only_a_whole_line_gives_an_address() {
    assert_eq!(parse(b"PROXY TCP6 ::1 ::2 7 8\r\n"), Some("[::1]:7".parse().unwrap()));
    for line in ["PROXY TCP4 1.2.3.4 5.6.7.8 7 8", "PROXY UNKNOWN\r\n", "PROXY TCP4 1.2.3 5.6.7.8 7 8\r\n"] {
        assert_eq!(parse(line.as_bytes()), None);
    }
}
