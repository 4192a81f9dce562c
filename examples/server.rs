//! A program that serves its own store: a client sends a message over the network, and the program reads it.
//! Run it with `cargo run --example server`.

use std::error::Error;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};

use uringlog::server::{Config, Server};
use uringlog::{Options, Start, Store};

fn main() -> Result<(), Box<dyn Error>> {
    // Bind first. Message ids hold the server's address, so the store is opened with it.
    let server = Server::bind(Config::default().listen("127.0.0.1:0".parse()?))?;
    let address = server.advertised_addr();
    let dir = tempfile::tempdir()?;
    let store = Store::open(dir.path(), Options::default().segment_size(1 << 20).store_host(address))?;
    let running = server.start(store.clone())?;
    println!("RocketMQ clients can use {address} as their NameServer address");

    send_as_a_client(address, "two coffees")?;

    let record = store.reader("orders", 0, Start::Earliest)?.next_blocking()?;
    println!("{} sent {}", record.born_host(), String::from_utf8_lossy(record.body()));

    running.stop()?;
    Ok(store.close()?)
}

/// Stands in for a RocketMQ producer. It writes one frame: a one-way send to queue 0 of `orders`.
fn send_as_a_client(server: SocketAddr, body: &str) -> io::Result<()> {
    let header = r#"{"code": 10, "flag": 2, "extFields":
        {"topic": "orders", "queueId": "0", "flag": "0", "sysFlag": "0", "bornTimestamp": "0"}}"#;
    let frame_len = (4 + header.len() + body.len()) as u32;
    let header_len = header.len() as u32;
    let frame = [&frame_len.to_be_bytes(), &header_len.to_be_bytes(), header.as_bytes(), body.as_bytes()];
    TcpStream::connect(server)?.write_all(&frame.concat())
}
