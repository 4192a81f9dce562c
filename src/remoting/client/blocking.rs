//! One connection to a server, with many requests under way, driven by one thread.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::server::codes::status;
use crate::server::frame::Frame;

/// A server that owes a response and sends nothing for this long has failed.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_RESPONSE: usize = 512 << 20;
const CHUNK: usize = 256 << 10;

#[derive(Debug)]
pub struct Client {
    stream: TcpStream,
    output: Vec<u8>,
    input: Vec<u8>,
    chunk: Box<[u8]>,
    opaque: i32,
    owed: usize,
    heard: Instant,
}

impl Client {
    pub fn connect(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect_timeout(&address, PATIENCE)
            .with_context(|| format!("cannot connect to {address}"))?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let chunk = vec![0; CHUNK].into();
        Ok(Self {
            stream,
            output: Vec::new(),
            input: Vec::new(),
            chunk,
            opaque: 0,
            owed: 0,
            heard: Instant::now(),
        })
    }

    /// Queues a request, and returns the number that its response will carry.
    pub fn post(&mut self, request: Frame) -> i32 {
        if self.owed == 0 {
            self.heard = Instant::now();
        }
        (self.opaque, self.owed) = (self.opaque.wrapping_add(1), self.owed + 1);
        Frame { opaque: self.opaque, ..request }.encode(&mut self.output);
        self.opaque
    }

    pub fn is_backed_up(&self) -> bool {
        self.output.len() >= CHUNK
    }

    /// Sends what it can, and returns the responses that are there or come within `wait`.
    pub fn exchange(&mut self, wait: Duration) -> Result<Vec<Frame>> {
        let was_backed_up = self.is_backed_up();
        if !self.output.is_empty() {
            let written = unless_busy(self.stream.write(&self.output))?;
            self.output.drain(..written.unwrap_or(0));
        }
        let events = if self.output.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
        let wait = if was_backed_up && !self.is_backed_up() { Duration::ZERO } else { wait };
        // After a signal, the read finds nothing, and the caller comes back.
        let _ = poll(&mut [PollFd::new(&self.stream, events)], Some(&Timespec::try_from(wait)?));
        match unless_busy(self.stream.read(&mut self.chunk))? {
            Some(0) => bail!("the server closed the connection"),
            Some(len) => {
                self.input.extend(&self.chunk[..len]);
                self.heard = Instant::now();
            }
            None => ensure!(
                self.owed == 0 || self.heard.elapsed() < PATIENCE,
                "the server has not answered for {PATIENCE:?}"
            ),
        }
        let (mut responses, mut used) = (Vec::new(), 0);
        while let Some((frame, len)) = Frame::parse(&self.input[used..], MAX_RESPONSE)
            .map_err(|cause| anyhow!("the server does not speak RocketMQ's protocol: {cause}"))?
        {
            used += len;
            responses.extend(Some(frame).filter(Frame::is_response));
        }
        self.input.drain(..used);
        self.owed = self.owed.saturating_sub(responses.len());
        Ok(responses)
    }

    /// One request, while no other is under way. It must succeed.
    pub fn call(&mut self, request: Frame) -> Result<Frame> {
        self.post(request);
        loop {
            if let Some(response) = self.exchange(Duration::from_secs(1))?.pop() {
                return check(&response).map(|()| response);
            }
        }
    }
}

pub fn check(response: &Frame) -> Result<()> {
    ensure!(
        response.code == status::SUCCESS,
        "the server answered {}: {}",
        response.code,
        response.remark.as_deref().unwrap_or_default()
    );
    Ok(())
}

fn unless_busy(result: io::Result<usize>) -> Result<Option<usize>> {
    match result {
        Err(cause) if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
            Ok(None)
        }
        // Not the error itself: a broken pipe would pass for that of standard output.
        result => result.map(Some).map_err(|cause| anyhow!("the connection failed: {cause}")),
    }
}
