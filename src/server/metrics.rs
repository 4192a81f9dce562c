//! Prometheus metrics over HTTP.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::accept::accept;
use super::node::Node;

const MAX_SCRAPERS: usize = 16;
const MAX_REQUEST: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(5);

pub async fn serve(node: Rc<Node>, listener: TcpListener) {
    let mut scrapers = JoinSet::new();
    while let Some((stream, _)) = accept(&node, &listener).await {
        while scrapers.try_join_next().is_some() {}
        if scrapers.len() < MAX_SCRAPERS {
            scrapers.spawn_local(timeout(PATIENCE, answer(Rc::clone(&node), stream)));
        }
    }
}

async fn answer(node: Rc<Node>, mut stream: TcpStream) -> Result<()> {
    let mut input = Vec::new();
    let is_scrape = loop {
        ensure!(stream.read_buf(&mut input).await? > 0 && input.len() <= MAX_REQUEST, "no request came");
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&input)?.is_complete() {
            break request.method == Some("GET")
                && request.path.and_then(|path| path.split('?').next()) == Some("/metrics");
        }
    };
    let (status, body) = match is_scrape {
        true => page(&node).await.map_or_else(
            |error| ("500 Internal Server Error", format!("{error}\n")),
            |page| ("200 OK", page),
        ),
        false => ("404 Not Found", "GET /metrics\n".to_owned()),
    };
    let head = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close";
    Ok(stream
        .write_all(
            format!("HTTP/1.1 {status}\r\n{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes(),
        )
        .await?)
}

async fn page(node: &Node) -> Result<String> {
    let rendered = node.on_store(&node.pools.listings, |store| store.to_prometheus(&[])).await;
    let mut page = rendered.map_err(|refusal| anyhow!(refusal.remark))?;
    for (name, kind, help, value) in [
        ("connections", "gauge", "Open connections.", node.peers.borrow().len() as u64),
        ("topics", "gauge", "Topics.", node.topics.all().len() as u64),
        ("requests_total", "counter", "Requests taken.", node.requests.get()),
        ("refusals_total", "counter", "Requests that ended in an error.", node.refusals.get()),
    ] {
        page += &format!(
            "# HELP uringlog_server_{name} {help}\n# TYPE uringlog_server_{name} {kind}\nuringlog_server_{name} {value}\n"
        );
    }
    Ok(page)
}
