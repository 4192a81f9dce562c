//! One connection to a server, with many requests under way, driven by one thread.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::codec::Codec;
use super::error::{ClientError, check_success};
use crate::rocketmq::remoting::frame::Frame;

/// A server that has requests to answer and sends nothing for this long has failed.
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE: usize = 512 << 20;
const CHUNK: usize = 256 << 10;

#[derive(Debug)]
pub struct Client {
    stream: TcpStream,
    codec: Codec,
    chunk: Box<[u8]>,
    /// How many requests have no response yet.
    unanswered: usize,
    /// When the server last sent something, or else when it was given something to answer.
    silent_since: Instant,
}

impl Client {
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect_timeout(&address, TIMEOUT)
            .map_err(|cause| io::Error::new(cause.kind(), format!("cannot connect to {address}: {cause}")))?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            codec: Codec::new(MAX_RESPONSE),
            chunk: vec![0; CHUNK].into(),
            unanswered: 0,
            silent_since: Instant::now(),
        })
    }

    /// Queues a request, and returns the number that its response will carry.
    pub fn enqueue(&mut self, request: Frame) -> i32 {
        if self.unanswered == 0 {
            self.silent_since = Instant::now();
        }
        self.unanswered += 1;
        self.codec.encode(request)
    }

    /// Whether so much waits to be sent that the caller should queue no more for now.
    pub fn is_backed_up(&self) -> bool {
        self.codec.output.len() >= CHUNK
    }

    /// Sends what it can, and returns the responses that are there or come within `wait`.
    pub fn exchange(&mut self, mut wait: Duration) -> Result<Vec<Frame>, ClientError> {
        let was_backed_up = self.is_backed_up();
        if !self.codec.output.is_empty() {
            let written = unless_busy(self.stream.write(&self.codec.output))?;
            self.codec.output.drain(..written.unwrap_or(0));
        }
        if was_backed_up && !self.is_backed_up() {
            // The caller can queue more now.
            wait = Duration::ZERO;
        }
        let events =
            if self.codec.output.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
        let wait = Timespec::try_from(wait).map_err(io::Error::other)?;
        // If a signal interrupts the poll, the read finds nothing, and the caller tries again.
        let _ = poll(&mut [PollFd::new(&self.stream, events)], Some(&wait));
        match unless_busy(self.stream.read(&mut self.chunk))? {
            Some(0) => return Err(ClientError::Closed),
            Some(len) => {
                self.codec.input.extend(&self.chunk[..len]);
                self.silent_since = Instant::now();
            }
            None if self.unanswered > 0 && self.silent_since.elapsed() >= TIMEOUT => {
                return Err(ClientError::TimedOut(TIMEOUT));
            }
            None => {}
        }
        let responses = self.codec.decode()?;
        self.unanswered = self.unanswered.saturating_sub(responses.len());
        Ok(responses)
    }

    /// Sends a request while no other is under way, and waits for its response, which must be a success.
    pub fn call(&mut self, request: Frame) -> Result<Frame, ClientError> {
        debug_assert_eq!(self.unanswered, 0, "the next response must be this request's");
        self.enqueue(request);
        loop {
            if let Some(response) = self.exchange(Duration::from_secs(1))?.pop() {
                check_success(&response)?;
                return Ok(response);
            }
        }
    }
}

/// `None` if the socket was not ready.
fn unless_busy(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(cause) if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}
