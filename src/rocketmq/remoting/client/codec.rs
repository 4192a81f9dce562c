//! Numbers and encodes requests, and decodes responses. It does no I/O.

use super::error::ClientError;
use crate::rocketmq::remoting::frame::Frame;

#[derive(Debug)]
pub struct Codec {
    /// Encoded requests. The caller removes what it has written to the socket.
    pub output: Vec<u8>,
    /// The caller adds what it has read from the socket.
    pub input: Vec<u8>,
    last_opaque: i32,
    max_response: usize,
}

impl Codec {
    pub fn new(max_response: usize) -> Self {
        Self { output: Vec::new(), input: Vec::new(), last_opaque: 0, max_response }
    }

    /// Adds a request to `output`, and returns the number that its response will carry.
    pub fn encode(&mut self, request: Frame) -> i32 {
        self.last_opaque = self.last_opaque.wrapping_add(1);
        Frame { opaque: self.last_opaque, ..request }.encode(&mut self.output);
        self.last_opaque
    }

    /// Takes all whole frames from `input`, and returns the responses. The server's own requests are dropped.
    pub fn decode(&mut self) -> Result<Vec<Frame>, ClientError> {
        let mut responses = Vec::new();
        let mut used = 0;
        while let Some((frame, len)) =
            Frame::parse(&self.input[used..], self.max_response).map_err(ClientError::Malformed)?
        {
            used += len;
            if frame.is_response() {
                responses.push(frame);
            }
        }
        self.input.drain(..used);
        Ok(responses)
    }
}
