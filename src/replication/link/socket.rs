//! A connection's bytes, plain or encrypted, and the frames in them.

use std::io;
use std::sync::Arc;

use rustls::pki_types::ServerName;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::Result;
use crate::certificates::{client_config, server_config};
use crate::log::MAX_UNACKNOWLEDGED;
use crate::replication::config::Tls;
use crate::replication::types::encode;

/// The bound on an answer, and on any frame from outside the group.
pub const SMALL_FRAME: usize = 16 << 10;
/// The bound on a frame from a node of the group: the largest append, and the others that an entry can have.
pub const MAX_FRAME: usize = (256 << 20) + 2 * MAX_UNACKNOWLEDGED as usize;
/// A frame gets memory as its bytes come, beyond this much.
const TRUSTED_LEN: usize = 2 << 20;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub type Socket = Box<dyn Stream>;

#[derive(Clone)]
pub struct Acceptor(Option<TlsAcceptor>);

impl Acceptor {
    pub fn new(tls: Option<&Tls>) -> Result<Self> {
        let config = tls.map(|tls| server_config(&tls.cert, &tls.key, Some((&tls.ca, false)))).transpose()?;
        Ok(Self(config.map(|config| Arc::new(config).into())))
    }

    pub async fn accept(&self, stream: TcpStream) -> io::Result<Socket> {
        stream.set_nodelay(true)?;
        match &self.0 {
            Some(acceptor) => Ok(Box::new(acceptor.accept(stream).await?)),
            None => Ok(Box::new(stream)),
        }
    }
}

#[derive(Clone)]
pub struct Connector(Option<TlsConnector>);

impl Connector {
    pub fn new(tls: Option<&Tls>) -> Result<Self> {
        let config = tls.map(|tls| client_config(&tls.cert, &tls.key, &tls.ca)).transpose()?;
        Ok(Self(config.map(|config| Arc::new(config).into())))
    }

    pub async fn connect(&self, address: &str) -> io::Result<Socket> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let Some(connector) = &self.0 else { return Ok(Box::new(stream)) };
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        Ok(Box::new(connector.connect(name, stream).await?))
    }
}

pub async fn read_frame<T: DeserializeOwned>(
    input: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> io::Result<T> {
    let malformed = |text: String| io::Error::new(io::ErrorKind::InvalidData, text);
    let len = input.read_u32().await? as usize;
    if len > limit {
        return Err(malformed(format!(
            "a frame claims {len} bytes, and the limit is {limit}; do both ends use TLS?"
        )));
    }
    let mut bytes = Vec::with_capacity(len.min(TRUSTED_LEN));
    let mut content = input.take(len as u64);
    while bytes.len() < len {
        if content.read_buf(&mut bytes).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    postcard::from_bytes(&bytes).map_err(|cause| malformed(format!("a frame is malformed: {cause}")))
}

pub async fn write_frame(output: &mut (impl AsyncWrite + Unpin), value: &impl Serialize) -> io::Result<()> {
    let mut bytes = encode(value, vec![0; 4]);
    let len = bytes.len() as u32 - 4;
    bytes[..4].copy_from_slice(&len.to_be_bytes());
    output.write_all(&bytes).await?;
    output.flush().await
}
