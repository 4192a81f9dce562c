//! What carries the bytes between nodes. That is TCP, unless a test simulates the network.

use std::fmt::Debug;
use std::io;
use std::net::SocketAddr;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub type Socket = Box<dyn Stream>;

/// The connections that come in, each with its caller's address.
pub type Callers = BoxStream<'static, io::Result<(Socket, SocketAddr)>>;

pub trait Carrier: Debug + Send + Sync {
    /// Takes one of the addresses at once. It needs no runtime until the result is polled.
    fn listen(&self, addresses: &[SocketAddr]) -> io::Result<Callers>;

    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Socket>>;
}

#[derive(Debug)]
pub struct Tcp;

impl Carrier for Tcp {
    fn listen(&self, addresses: &[SocketAddr]) -> io::Result<Callers> {
        let listener = std::net::TcpListener::bind(addresses)?;
        listener.set_nonblocking(true)?;
        let accept_all = |listener: TcpListener| {
            let streams = stream::poll_fn(move |context| listener.poll_accept(context).map(Some));
            streams.map(|accepted| accepted.and_then(|(stream, address)| Ok((socket(stream)?, address))))
        };
        Ok(stream::once(async move { TcpListener::from_std(listener).map(accept_all) }).try_flatten().boxed())
    }

    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Socket>> {
        Box::pin(async move { socket(TcpStream::connect(address).await?) })
    }
}

fn socket(stream: TcpStream) -> io::Result<Socket> {
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}
