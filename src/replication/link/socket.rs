//! A connection's bytes, plain or encrypted, and the frames in them.

use std::io;
use std::sync::Arc;

use futures::future::{BoxFuture, FutureExt, pending};
use rustls::pki_types::ServerName;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::carrier::{Carrier, Socket};
use crate::Result;
use crate::certificates::{ClientSide, ServerSide, Watched};
use crate::log::MAX_UNACKNOWLEDGED;
use crate::replication::config::Tls;
use crate::replication::types::encode;

/// The bound on an answer without bytes of the log, and on any frame from outside the cluster.
pub const SMALL_FRAME: usize = 32 << 10;
/// The bound on a frame from a node of the cluster: the largest append, and the others that an entry can have.
pub const MAX_FRAME: usize = (256 << 20) + 2 * MAX_UNACKNOWLEDGED as usize;
/// A frame gets memory as its bytes come, beyond this much.
const TRUSTED_LEN: usize = 2 << 20;

/// Completes when new certificates no longer trust the other end of a connection, which must then be closed.
pub type Distrusted = BoxFuture<'static, ()>;

/// Makes the sockets of both ends, with the latest certificates.
#[derive(Clone)]
pub struct Sockets {
    carrier: Arc<dyn Carrier>,
    /// `None` if the link is plain.
    sides: Option<Watched<(ServerSide, ClientSide)>>,
}

impl Sockets {
    pub fn new(carrier: Arc<dyn Carrier>, tls: Option<&Tls>) -> Result<Self> {
        let Some(Tls { cert, key, ca }) = tls.cloned() else { return Ok(Self { carrier, sides: None }) };
        let files = vec![cert.clone(), key.clone(), ca.clone()];
        let load = move || {
            let server = ServerSide::load(&cert, &key, Some((&ca, false)))?;
            Ok((server, ClientSide::load(&cert, &key, &ca)?))
        };
        let sides = Watched::start(
            "certificates for nodes",
            move || files.clone(),
            load,
            |sides| sides.0.expiries.warn(),
        )?;
        Ok(Self { carrier, sides: Some(sides) })
    }

    #[cfg(feature = "server")]
    pub fn expiries(&self) -> crate::certificates::Expiries {
        self.sides.as_ref().map(|sides| sides.get().0.expiries.clone()).unwrap_or_default()
    }

    pub fn reload(&self) {
        if let Some(sides) = &self.sides {
            sides.reload().request();
        }
    }

    pub async fn accept(&self, stream: Socket) -> io::Result<(Socket, Distrusted)> {
        let Some(sides) = self.sides.clone() else { return Ok((stream, pending().boxed())) };
        let stream = TlsAcceptor::from(Arc::clone(&sides.get().0.config)).accept(stream).await?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let distrusted = async move { sides.until(|sides| !sides.0.trusts(&chain)).await };
        Ok((Box::new(stream), distrusted.boxed()))
    }

    pub async fn connect(&self, address: &str) -> io::Result<(Socket, Distrusted)> {
        let stream = self.carrier.connect(address).await?;
        let Some(sides) = self.sides.clone() else { return Ok((stream, pending().boxed())) };
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let connector = TlsConnector::from(Arc::clone(&sides.get().1.config));
        let stream = connector.connect(name.clone(), stream).await?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let distrusted = async move { sides.until(|sides| !sides.1.trusts(&chain, &name)).await };
        Ok((Box::new(stream), distrusted.boxed()))
    }
}

/// Memory is taken as the bytes arrive. A codec from `tokio-util` would reserve all that a frame claims.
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
    let mut bytes = encode(value, vec![0; 4]).map_err(io::Error::other)?;
    let len = bytes.len() as u32 - 4;
    bytes[..4].copy_from_slice(&len.to_be_bytes());
    output.write_all(&bytes).await?;
    output.flush().await
}
