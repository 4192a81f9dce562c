//! Just enough HTTP to answer `GET /metrics`: one request on each connection, without TLS.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::listener::accept;
use super::transport::Transport;

const MAX_SCRAPERS: usize = 16;
const MAX_REQUEST: usize = 16 << 10;
/// The time for a whole scrape, from its first byte to its last.
const TIMEOUT: Duration = Duration::from_secs(5);
const HEADERS: &str = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close";

/// Answers scrapes until the server stops. `render` makes the page, or else the text of an error.
pub async fn serve_metrics(
    listener: TcpListener,
    transport: Rc<Transport>,
    render: impl AsyncFn() -> Result<String, String> + 'static,
) {
    let render = Rc::new(render);
    let mut scrapers = JoinSet::new();
    while let Some((stream, _)) = accept(&listener, &transport).await {
        while scrapers.try_join_next().is_some() {}
        if scrapers.len() < MAX_SCRAPERS {
            let render = Rc::clone(&render);
            scrapers.spawn_local(async move { timeout(TIMEOUT, answer(stream, &*render)).await });
        }
    }
}

async fn answer(mut stream: TcpStream, render: &impl AsyncFn() -> Result<String, String>) -> io::Result<()> {
    let (status, body) = if asks_for_metrics(&mut stream).await? {
        match render().await {
            Ok(page) => ("200 OK", page),
            Err(error) => ("500 Internal Server Error", format!("{error}\n")),
        }
    } else {
        ("404 Not Found", "GET /metrics\n".to_owned())
    };
    let response = format!("HTTP/1.1 {status}\r\n{HEADERS}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stream.write_all(response.as_bytes()).await
}

/// Reads the head of a request.
async fn asks_for_metrics(stream: &mut TcpStream) -> io::Result<bool> {
    let mut input = Vec::new();
    loop {
        if stream.read_buf(&mut input).await? == 0 || input.len() > MAX_REQUEST {
            return Err(io::Error::other("no request came"));
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&input).map_err(io::Error::other)?.is_complete() {
            let path = request.path.and_then(|path| path.split('?').next());
            return Ok(request.method == Some("GET") && path == Some("/metrics"));
        }
    }
}
