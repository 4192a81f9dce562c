//! Telling clients where topics are: by answering them, or through NameServers.

use std::net::{SocketAddr, ToSocketAddrs};
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::codes::request::{REGISTER_BROKER, UNREGISTER_BROKER};
use super::codes::status;
use super::frame::Frame;
use super::node::{Node, now_ms};
use super::pool::Pool;
use super::requests::{Refusal, Reply, Request, success};
use super::topics::{MAX_QUEUES, TEMPLATE, Topic};

/// A NameServer forgets a broker after 120 s of silence, or at once when its connection closes.
const RENEW: Duration = Duration::from_secs(30);
const PATIENCE: Duration = Duration::from_secs(3);
/// The least time between two attempts, so that many new topics make one registration.
const PAUSE: Duration = Duration::from_millis(200);
const RECONNECT: Duration = Duration::from_secs(1);
const MAX_RESPONSE: usize = 1 << 20;

#[derive(Debug)]
pub struct NameServer {
    address: String,
    /// Resolves the host's name, for which tokio would start a new thread each time.
    resolver: Pool,
}

impl NameServer {
    pub fn new(address: &str) -> Result<Self> {
        Ok(Self { address: address.to_owned(), resolver: Pool::start("resolve", 1)? })
    }

    async fn connect(&self) -> io::Result<TcpStream> {
        let address = self.address.clone();
        let resolved: Vec<SocketAddr> = self.resolver.run(move || address.to_socket_addrs()).await?.collect();
        TcpStream::connect(&resolved[..]).await
    }
}

impl fmt::Display for NameServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.address)
    }
}

pub fn route(request: &Request) -> Reply {
    let (node, name): (_, String) = (&*request.node, request.field("topic")?);
    if !node.args.namesrv.is_empty() {
        return Err(Refusal::unsupported(
            status::NOT_SUPPORTED,
            "a route lookup at a node that has a NameServer",
        ));
    }
    let topic = if name == TEMPLATE { node.topics.template() } else { node.topics.peek(&name)? };
    let route = json!({
        "brokerDatas": [{ "cluster": node.args.cluster, "brokerName": node.name, "brokerAddrs": { "0": node.address } }],
        "queueDatas": [describe(topic, "brokerName", &node.name)],
        "filterServerTable": {},
    });
    Ok(success().with_body(route.to_string()))
}

pub async fn create_topic(request: &Request) -> Reply {
    let topic = Topic {
        read_queues: request.field("readQueueNums")?,
        write_queues: request.field("writeQueueNums")?,
        perm: request.field("perm")?,
    };
    if topic.read_queues.max(topic.write_queues) > MAX_QUEUES || topic.perm > 7 {
        return Err(Refusal::error(format_args!(
            "a topic has at most {MAX_QUEUES} queues, and a perm of at most 7"
        )));
    }
    let served = ["", "+message.type=NORMAL", "+message.type=FIFO", "+message.type=TRANSACTION"];
    if let Some(attributes) =
        request.frame.text("attributes").filter(|attributes| !served.contains(attributes))
    {
        return Err(Refusal::unsupported(status::NOT_SUPPORTED, format_args!("a topic with {attributes}")));
    }
    request.node.topics.set(request.field("topic")?, topic).await?;
    Ok(success())
}

fn describe(topic: Topic, label: &str, name: &str) -> Value {
    json!({ label: name, "readQueueNums": topic.read_queues, "writeQueueNums": topic.write_queues, "perm": topic.perm, "topicSysFlag": 0 })
}

/// Keeps the node registered with one NameServer, until the server stops.
pub async fn keep_registered(node: Rc<Node>, name_server: NameServer) {
    let mut has_warned = false;
    loop {
        let Err(error) = register(&node, &name_server, &mut has_warned).await else { return };
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!("not registered with the NameServer {name_server}, and trying again: {error:#}");
        }
        if !node.pause(RECONNECT).await {
            return;
        }
    }
}

async fn register(node: &Node, name_server: &NameServer, has_warned: &mut bool) -> Result<()> {
    let mut stream = timeout(PATIENCE, name_server.connect()).await.context("it does not answer")??;
    let mut changes = node.topics.changes.subscribe();
    let about = |code: i32| {
        let names = Frame::new(code).with("brokerName", &node.name).with("clusterName", &node.args.cluster);
        names.with("brokerAddr", node.address).with("brokerId", 0)
    };
    while !node.stopping.is_cancelled() {
        let version = *changes.borrow_and_update();
        // A NameServer turns away a new broker that has just one topic. A broker's own name is always another.
        let own = Topic { read_queues: 1, write_queues: 1, perm: 0 };
        let fixed = [(TEMPLATE, node.topics.template()), (&node.name[..], own)];
        let table: Map<String, Value> =
            (fixed.into_iter().chain(node.topics.all().iter().map(|(name, topic)| (&name[..], *topic))))
                .map(|(name, topic)| (name.to_owned(), describe(topic, "topicName", name)))
                .collect();
        let body = json!({
            "filterServerList": [],
            "topicConfigSerializeWrapper": { "dataVersion": { "counter": version, "timestamp": now_ms() }, "topicConfigTable": table },
        });
        call(
            &mut stream,
            about(REGISTER_BROKER)
                .with("haServerAddr", node.address)
                .with("compressed", false)
                .with_body(body.to_string()),
        )
        .await?;
        *has_warned = false;
        node.pause(PAUSE).await;
        let mut unexpected = [0];
        tokio::select! {
            () = sleep(RENEW) => {}
            () = node.stopping.cancelled() => {}
            _ = changes.changed() => {}
            _ = stream.read(&mut unexpected) => bail!("it closed the connection"),
        }
    }
    call(&mut stream, about(UNREGISTER_BROKER)).await
}

async fn call(stream: &mut TcpStream, request: Frame) -> Result<()> {
    let exchange = async {
        let mut bytes = Vec::new();
        request.encode(&mut bytes);
        stream.write_all(&bytes).await?;
        bytes.clear();
        loop {
            ensure!(stream.read_buf(&mut bytes).await? > 0, "it closed the connection");
            if let Some((response, _)) = Frame::parse(&bytes, MAX_RESPONSE).map_err(|cause| anyhow!(cause))? {
                ensure!(
                    response.code == status::SUCCESS,
                    "it answered {}: {}",
                    response.code,
                    response.remark.unwrap_or_default()
                );
                return Ok(());
            }
        }
    };
    timeout(PATIENCE, exchange).await.context("it does not answer")?
}
