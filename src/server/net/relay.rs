//! Passing a client's connection on to another server, byte for byte. So TLS and signatures reach that unchanged.
//!
//! A line in HAProxy's PROXY format goes first, with the client's address. Anyone can send one, so that address is only
//! for people to read.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;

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
    server.set_nodelay(true)?;
    let to = client.local_addr()?;
    let family = if from.is_ipv4() { "TCP4" } else { "TCP6" };
    let line = format!("PROXY {family} {} {} {} {}\r\n", from.ip(), to.ip(), from.port(), to.port());
    server.write_all(line.as_bytes()).await?;
    copy_bidirectional_with_sizes(&mut client, &mut server, buffer, buffer).await.map(drop)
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
