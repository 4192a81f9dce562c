//! One connection from start to end: reading requests, and writing responses.
//!
//! Whatever goes wrong here ends this connection alone, after the requests before it have been answered.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::Shutdown;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::frame::Frame;
use super::node::Node;
use super::peer::Peer;
use super::socket::Socket;
use super::tasks::catch_panic;
use super::tls::Session;
use super::{groups, requests};

/// How long a closing connection waits for its open requests, and then for its responses to be taken.
const GRACE: Duration = Duration::from_secs(6);
/// How long it then waits for the peer to close. Closing with input unread would reset the connection, and
/// could cost the peer the last responses.
const LINGER: Duration = Duration::from_secs(1);
/// An input buffer that a large frame has grown beyond this is given back.
const KEPT_BUFFER: usize = 256 << 10;
/// With this much input, a connection takes turns with others that have much. Smaller requests go ahead of them.
const BULK_INPUT: usize = 32 << 10;
/// The input that makes one unit of work for the pacer.
const BYTES_PER_UNIT: usize = 512;

struct Connection {
    node: Rc<Node>,
    peer: Rc<Peer>,
    socket: Socket,
    tls: RefCell<Option<Session>>,
    /// Set when nothing more will be posted.
    finished: Cell<bool>,
}

pub async fn serve(node: Rc<Node>, peer: Rc<Peer>, socket: Socket) {
    let connection = Connection { node, peer, socket, tls: RefCell::new(None), finished: Cell::new(false) };
    let Connection { node, peer, socket, .. } = &connection;
    tokio::select! {
        () = connection.read_to_end() => {}
        () = connection.run_and_report(connection.write()) => {}
    }
    peer.hang_up();
    groups::leave_all(node, peer).await;
    socket.shut(Shutdown::Write);
    let discard = async { while let Ok(1..) = socket.read(&mut Vec::new()).await {} };
    let _ = timeout(LINGER, discard).await;
    // Its requests hold memory, so the connection counts until they are gone.
    peer.answered().await;
    node.peers.borrow_mut().remove(&peer.id);
}

impl Connection {
    async fn read_to_end(&self) {
        self.run_and_report(self.read()).await;
        self.peer.closing.cancel();
        groups::leave_all(&self.node, &self.peer).await;
        let _ = timeout(GRACE, self.peer.answered()).await;
        self.finished.set(true);
        self.peer.posted.notify_one();
        sleep(GRACE).await;
    }

    async fn read(&self) -> Result<()> {
        let Self { node, peer, .. } = self;
        let (mut input, mut is_first) = (Vec::new(), true);
        let mut deadline = Instant::now() + node.args.idle_timeout;
        loop {
            let arrival = timeout_at(deadline, self.receive(&mut input, std::mem::take(&mut is_first)));
            let is_open = match peer.closing.run_until_cancelled(arrival).await {
                Some(Ok(is_open)) => is_open?,
                None | Some(Err(_)) => return Ok(()),
            };
            if input.len() >= BULK_INPUT {
                node.input_pacer.admit(input.len() / BYTES_PER_UNIT).await;
            }
            let mut used = 0;
            while let Some((frame, len)) = Frame::parse(&input[used..], node.args.max_frame_size as usize)
                .map_err(|cause| anyhow!(cause))?
            {
                used += len;
                let Some(share) = peer.closing.run_until_cancelled(peer.admit(&frame, len)).await else {
                    return Ok(());
                };
                requests::begin(node, share, frame).await;
            }
            if !is_open {
                return Ok(());
            }
            if used > 0 {
                deadline = Instant::now() + node.args.idle_timeout;
                input.drain(..used);
                input.shrink_to(KEPT_BUFFER);
            }
        }
    }

    /// Adds plain bytes to `input`. Returns false at the end of the stream.
    async fn receive(&self, input: &mut Vec<u8>, is_first: bool) -> Result<bool> {
        let before = input.len();
        if self.socket.read(input).await? == 0 {
            return Ok(false);
        }
        let mut tls = self.tls.borrow_mut();
        if is_first {
            *tls = self.node.tls.accept(input[0])?;
        }
        let Some(session) = &mut *tls else { return Ok(true) };
        // TLS may have something of its own to send now.
        self.peer.posted.notify_one();
        session.open(&input.split_off(before), input)
    }

    async fn write(&self) -> Result<()> {
        loop {
            self.peer.posted.notified().await;
            let (mut bytes, is_last) = (self.peer.take_outbox(), self.finished.get());
            let (len, mut done) = (bytes.len(), 0);
            if let Some(session) = &mut *self.tls.borrow_mut() {
                bytes = session.seal(&bytes)?;
                if is_last {
                    session.close();
                    bytes.extend(session.seal(&[])?);
                }
            }
            while done < bytes.len() {
                let written = timeout(self.node.args.idle_timeout, self.socket.write(&mut bytes, done)).await;
                done += written.ok().context("it has stopped taking responses")??;
            }
            self.peer.note_written(len);
            if is_last {
                return Ok(());
            }
        }
    }

    /// Runs the reading or the writing half. A panic in it is reported as its errors are.
    async fn run_and_report(&self, half: impl Future<Output = Result<()>>) {
        let (Ok(Err(error)) | Err(error)) = catch_panic(half).await else { return };
        // A peer may simply go away.
        if !error.is::<io::Error>() {
            self.node.warn(format_args!("closing the connection from {}: {error:#}", self.peer.address));
        }
    }
}
