//! Just enough HTTP for the metrics and the health checks: one request on each connection, without TLS.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

use super::listener::accept;
use super::transport::Transport;

const MAX_SCRAPERS: usize = 16;
const MAX_REQUEST: usize = 16 << 10;
/// The time for a whole scrape, from its first byte to its last.
const TIMEOUT: Duration = Duration::from_secs(5);
const HEADERS: &str = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Page {
    Metrics,
    Health,
    Ready,
}

/// Answers requests until the server stops. `render` makes a page, or else says what is wrong.
pub async fn serve_pages(
    listener: TcpListener,
    transport: Rc<Transport>,
    render: impl AsyncFn(Page) -> Result<String, String> + 'static,
) {
    let render = Rc::new(render);
    let mut scrapers = JoinSet::new();
    let mut oldest_first: VecDeque<AbortHandle> = VecDeque::new();
    while let Some((stream, _)) = accept(&listener, &transport).await {
        while scrapers.try_join_next().is_some() {}
        oldest_first.retain(|scraper| !scraper.is_finished());
        // Connections that say nothing must not keep a health check out.
        if oldest_first.len() >= MAX_SCRAPERS
            && let Some(oldest) = oldest_first.pop_front()
        {
            oldest.abort();
        }
        let render = Rc::clone(&render);
        oldest_first
            .push_back(scrapers.spawn_local(async move { timeout(TIMEOUT, answer(stream, &*render)).await }));
    }
}

async fn answer(
    mut stream: TcpStream,
    render: &impl AsyncFn(Page) -> Result<String, String>,
) -> io::Result<()> {
    let (page, wants_body) = read_request(&mut stream).await?;
    let (status, body) = match page {
        None => ("404 Not Found", "GET /metrics, /health or /ready\n".to_owned()),
        Some(page) => match render(page).await {
            Ok(text) => ("200 OK", text),
            Err(error) if page == Page::Metrics => ("500 Internal Server Error", format!("{error}\n")),
            Err(reason) => ("503 Service Unavailable", format!("{reason}\n")),
        },
    };
    let sent = if wants_body { &body } else { "" };
    let response = format!("HTTP/1.1 {status}\r\n{HEADERS}\r\nContent-Length: {}\r\n\r\n{sent}", body.len());
    stream.write_all(response.as_bytes()).await
}

/// Reads the head of a request. Returns the page that it asks for, and whether it wants the body.
async fn read_request(stream: &mut TcpStream) -> io::Result<(Option<Page>, bool)> {
    let mut input = Vec::new();
    loop {
        if stream.read_buf(&mut input).await? == 0 || input.len() > MAX_REQUEST {
            return Err(io::Error::other("no request came"));
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&input).map_err(io::Error::other)?.is_complete() {
            let page = match request.path.and_then(|path| path.split('?').next()) {
                _ if !matches!(request.method, Some("GET" | "HEAD")) => None,
                Some("/metrics") => Some(Page::Metrics),
                Some("/health") => Some(Page::Health),
                Some("/ready") => Some(Page::Ready),
                _ => None,
            };
            return Ok((page, request.method != Some("HEAD")));
        }
    }
}
