//! A network in memory, whose links can be cut in either direction.
//!
//! As with TCP, what is sent over a cut link arrives when that is back, and a connection ends with either of its nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker, ready};

use futures::future::BoxFuture;
use futures::{StreamExt, stream};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::replication::link::{Callers, Carrier, Socket};

/// The id under which an operator is connected.
pub const OPERATOR: u64 = 99;

#[derive(Clone, Debug, Default)]
pub struct Network(Arc<Mutex<State>>);

#[derive(Debug, Default)]
pub struct State {
    /// Each sender and receiver between which nothing passes.
    pub cut: BTreeSet<(u64, u64)>,
    /// The nodes without power. They do not even refuse a connection.
    pub silent: BTreeSet<u64>,
    /// How often each node has died.
    pub deaths: BTreeMap<u64, u64>,
    listeners: BTreeMap<u64, UnboundedSender<Socket>>,
    waiting: Vec<Waker>,
}

/// One life of a node.
#[derive(Clone, Debug)]
struct Plug {
    network: Network,
    node: u64,
    deaths: u64,
}

/// One end of a connection.
struct End {
    stream: DuplexStream,
    own: Plug,
    other: Plug,
}

pub fn address(node: u64) -> String {
    format!("127.0.0.1:{node}")
}

impl Network {
    pub fn plug(&self, node: u64) -> Arc<dyn Carrier> {
        Arc::new(self.life_of(node))
    }

    pub fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state();
        change(&mut state);
        let waiting = std::mem::take(&mut state.waiting);
        drop(state);
        waiting.into_iter().for_each(Waker::wake);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    fn life_of(&self, node: u64) -> Plug {
        let deaths = *self.state().deaths.entry(node).or_default();
        Plug { network: self.clone(), node, deaths }
    }
}

impl Plug {
    /// Ready when bytes from `sender` can get here, or when that is never again.
    fn poll_link(&self, sender: &Self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.network.state();
        let is_dead = |plug: &Self| state.deaths[&plug.node] != plug.deaths;
        let is_open = !state.cut.contains(&(sender.node, self.node)) && !state.silent.contains(&sender.node);
        if is_dead(self) || (is_open && is_dead(sender)) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        if is_open {
            return Poll::Ready(Ok(()));
        }
        state.waiting.push(context.waker().clone());
        Poll::Pending
    }
}

impl Carrier for Plug {
    fn listen(&self, addresses: &[SocketAddr]) -> io::Result<Callers> {
        let (sender, mut receiver) = unbounded_channel();
        self.network.state().listeners.insert(self.node, sender);
        let address = addresses[0];
        Ok(stream::poll_fn(move |context| receiver.poll_recv(context))
            .map(move |it| Ok((it, address)))
            .boxed())
    }

    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Socket>> {
        Box::pin(async move {
            let node = address.parse::<SocketAddr>().unwrap().port().into();
            std::future::poll_fn(|context| self.poll_link(&self.network.life_of(node), context)).await?;
            let other = self.network.life_of(node);
            let (near, far) = tokio::io::duplex(64 << 10);
            let far = Box::new(End { stream: far, own: other.clone(), other: self.clone() });
            let accepted = self.network.state().listeners.get(&node).and_then(|it| it.send(far).ok());
            accepted.ok_or(io::ErrorKind::ConnectionRefused)?;
            Ok(Box::new(End { stream: near, own: self.clone(), other }) as Socket)
        })
    }
}

impl AsyncRead for End {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.own.poll_link(&self.other, context))?;
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for End {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.own.network.life_of(self.own.node).deaths != self.own.deaths {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
