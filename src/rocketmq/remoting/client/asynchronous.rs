//! One connection to a server, with one request at a time, on tokio.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::codec::Codec;
use super::error::{ClientError, check_success};
use crate::rocketmq::remoting::frame::Frame;

const MAX_RESPONSE: usize = 1 << 20;

#[derive(Debug)]
pub struct AsyncClient {
    stream: TcpStream,
    codec: Codec,
}

impl AsyncClient {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, codec: Codec::new(MAX_RESPONSE) }
    }

    /// Sends a request and awaits its response, which must be a success. After an error, drop the client.
    pub async fn call(&mut self, request: Frame, timeout: Duration) -> Result<Frame, ClientError> {
        let exchanged = tokio::time::timeout(timeout, self.exchange(request)).await;
        let response = exchanged.map_err(|_| ClientError::TimedOut(timeout))??;
        check_success(&response)?;
        Ok(response)
    }

    /// Between calls, waits until the server closes the connection or sends something that nobody asked for.
    pub async fn broken(&mut self) {
        let _ = self.stream.read(&mut [0]).await;
    }

    async fn exchange(&mut self, request: Frame) -> Result<Frame, ClientError> {
        self.codec.encode(request);
        self.stream.write_all(&std::mem::take(&mut self.codec.output)).await?;
        loop {
            if self.stream.read_buf(&mut self.codec.input).await? == 0 {
                return Err(ClientError::Closed);
            }
            if let Some(response) = self.codec.decode()?.pop() {
                return Ok(response);
            }
        }
    }
}
