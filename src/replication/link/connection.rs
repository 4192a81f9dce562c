//! The calling end of a connection. Several requests can be under way, and a caller may give up at any time.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::BufReader;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::carrier::{Carrier, Socket};
use super::socket::{Distrusted, MAX_FRAME, SMALL_FRAME, Sockets, read_frame, write_frame};
use super::wire::{Answer, Change, Hello, Identity, PROTOCOL, Request};
use crate::replication::config::Tls;
use crate::{Error, ErrorKind, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// The leader gives up on a change sooner than this.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(15);
/// The other end closes a connection that is silent for long, which would delay the first append after a quiet spell.
const PING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Dialer(Sockets);

impl Dialer {
    pub fn new(carrier: Arc<dyn Carrier>, tls: Option<&Tls>) -> Result<Self> {
        Sockets::new(carrier, tls).map(Self)
    }

    pub fn sockets(&self) -> &Sockets {
        &self.0
    }

    /// Connects, and returns what the other end says of itself.
    pub async fn dial(
        &self,
        address: &str,
        from: Option<Identity>,
        to: Option<u64>,
    ) -> Result<(Connection, Identity)> {
        let greet = async {
            let (mut socket, distrusted) = self.0.connect(address).await?;
            write_frame(&mut socket, &Hello { protocol: PROTOCOL, from, to }).await?;
            let answer: Answer = read_frame(&mut socket, SMALL_FRAME).await?;
            io::Result::Ok((socket, distrusted, answer))
        };
        let greeted = timeout(CONNECT_TIMEOUT, greet).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        match greeted.map_err(|cause| unreachable(address, &cause))? {
            (socket, distrusted, Answer::Welcome(identity)) => {
                Ok((Connection::new(socket, distrusted, address), identity))
            }
            (.., other) => {
                let refusal = other.into_error();
                Err(Error::new(refusal.kind(), format!("the node at {address} refuses the link: {refusal}")))
            }
        }
    }

    /// Asks for a change at one node, and then at the leader if that is another.
    pub async fn ask_leader(&self, address: &str, from: Option<Identity>, change: Change) -> Result<Answer> {
        let ask = async |address: &str| {
            let (connection, _) = self.dial(address, from.clone(), None).await?;
            connection.call(Request::Change(change.clone()), CHANGE_TIMEOUT).await
        };
        match ask(address).await? {
            Answer::AskLeader(leader) => ask(&leader).await,
            answer => Ok(answer),
        }
    }
}

/// It is closed when its last clone is dropped.
#[derive(Clone, Debug)]
pub struct Connection {
    calls: UnboundedSender<Call>,
    address: String,
}

#[derive(Debug)]
struct Call {
    request: Request,
    /// How long the answer may take, once those before it have come.
    patience: Duration,
    answer: oneshot::Sender<Answer>,
}

impl Connection {
    fn new(socket: Socket, distrusted: Distrusted, address: &str) -> Self {
        let (calls, queued) = unbounded_channel();
        tokio::spawn(run(socket, distrusted, queued));
        Self { calls, address: address.to_owned() }
    }

    pub fn is_broken(&self) -> bool {
        self.calls.is_closed()
    }

    /// Sends the request at once. If `patience` runs out, the connection breaks.
    pub fn call(
        &self,
        request: Request,
        patience: Duration,
    ) -> impl Future<Output = Result<Answer>> + use<'_> {
        let (answer, answered) = oneshot::channel();
        // If the connection is broken, the call is dropped, and its caller learns of that.
        let _ = self.calls.send(Call { request, patience, answer });
        async { answered.await.map_err(|_| unreachable(&self.address, &"it has stopped answering")) }
    }
}

async fn run(socket: Socket, distrusted: Distrusted, mut calls: UnboundedReceiver<Call>) {
    let (input, mut output) = tokio::io::split(socket);
    let (sent, mut open) = unbounded_channel();
    let write = async {
        let ping = |_| {
            Some(Call { request: Request::Status, patience: CHANGE_TIMEOUT, answer: oneshot::channel().0 })
        };
        while let Some(Call { request, patience, answer }) =
            timeout(PING_INTERVAL, calls.recv()).await.unwrap_or_else(ping)
        {
            let limit = if matches!(request, Request::Bytes { .. }) { MAX_FRAME } else { SMALL_FRAME };
            // The patience covers the write too.
            let _ = sent.send((patience, limit, answer));
            write_frame(&mut output, &request).await?;
        }
        io::Result::Ok(())
    };
    let read = async {
        let mut input = BufReader::new(input);
        while let Some((patience, limit, answer)) = open.recv().await {
            let _ = oneshot::Sender::send(answer, timeout(patience, read_frame(&mut input, limit)).await??);
        }
        std::future::pending::<io::Result<Infallible>>().await
    };
    tokio::select! {
        _ = write => {}
        _ = read => {}
        () = distrusted => {}
    }
}

fn unreachable(address: &str, cause: &dyn std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot reach the node at {address}: {cause}"))
}
