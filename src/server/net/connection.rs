//! One connection from start to end: reading requests, and writing responses.
//!
//! Whatever goes wrong here ends this connection alone, after the requests before it have been answered.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::panics::catch_panic;
use super::peer::{Peer, Permit};
use super::service::Service;
use super::socket::Socket;
use super::tls::TlsSession;
use super::transport::Transport;
use crate::rocketmq::remoting::frame::Frame;

/// How long a closing connection waits for its open requests, and then for its responses to be taken.
const GRACE: Duration = Duration::from_secs(6);
/// How long it then waits for the peer to close. Closing with input unread would reset the connection, and
/// could cost the peer the last responses.
const LINGER: Duration = Duration::from_secs(1);
/// A read asks for at least this much, so that the rest of a TLS record does not come byte by byte.
const MIN_READ: usize = 4 << 10;
/// TLS gives out its bytes in whole records, of at most this length.
const TLS_RECORD: usize = 16 << 10;
/// Responses are encrypted in pieces of this length, so that there is no second copy of them all.
const TLS_PIECE: usize = 2 * TLS_RECORD;
/// A connection with this much input goes through the pacer, so that small requests of others are served first.
const BULK_INPUT: usize = 32 << 10;
/// The input that makes one unit of work for the pacer.
const BYTES_PER_UNIT: usize = 512;

/// Why a connection ends early.
enum Failure {
    /// The socket failed. That is not logged, since a client may simply go away.
    Socket,
    /// The client broke a rule, which the text names.
    Protocol(String),
}

impl From<io::Error> for Failure {
    fn from(_: io::Error) -> Self {
        Self::Socket
    }
}

/// What the reading half and the writing half of one connection share.
struct Connection<S> {
    transport: Rc<Transport>,
    service: Rc<S>,
    peer: Rc<Peer>,
    socket: Socket,
    /// `None` on a plain connection, and before the first byte has come.
    tls: RefCell<Option<TlsSession>>,
    /// Set when the outbox has all that will be sent.
    is_output_complete: Cell<bool>,
}

pub async fn serve(transport: Rc<Transport>, service: Rc<impl Service>, peer: Rc<Peer>, socket: Socket) {
    let connection = Connection {
        transport,
        service,
        peer,
        socket,
        tls: RefCell::new(None),
        is_output_complete: Cell::new(false),
    };
    tokio::select! {
        () = connection.read_and_drain() => {}
        () = connection.run_and_report(connection.write_responses()) => {}
        () = connection.peer.gone.cancelled() => {}
        () = connection.transport.tls.until_distrusted(&connection.tls) => {
            connection.report("its certificate is no longer trusted");
        }
    }
    // A client that has stalled gets no time, since the ring keeps its buffers until the socket is shut down.
    if !connection.peer.is_gone() {
        connection.close().await;
    }
    connection.leave().await;
}

impl<S: Service> Connection<S> {
    /// Reads requests to the end, and gives the open ones time to be answered. Normally the writing half then
    /// finishes, and this future is dropped. It returns only if the client does not take the last responses.
    async fn read_and_drain(&self) {
        self.run_and_report(self.read_requests()).await;
        self.peer.closing.cancel();
        self.service.disconnect(self.peer.id).await;
        let _ = timeout(GRACE, self.peer.all_answered()).await;
        self.is_output_complete.set(true);
        self.peer.has_output.notify_one();
        sleep(GRACE).await;
    }

    async fn close(&self) {
        self.peer.hang_up();
        self.service.disconnect(self.peer.id).await;
        self.socket.shut_down_writing();
        let room = self.transport.memory.buffer;
        let discard_input = async { while let Ok(1..) = self.socket.read(&mut Vec::new(), room).await {} };
        let _ = timeout(LINGER, discard_input).await;
    }

    async fn leave(self) {
        let Self { transport, service, peer, socket, .. } = self;
        drop(socket);
        service.disconnect(peer.id).await;
        // Its requests hold memory, so the connection counts against the limit until they are gone.
        peer.all_answered().await;
        transport.peers.remove(peer.id);
    }

    async fn read_requests(&self) -> Result<(), Failure> {
        let Self { transport, peer, .. } = self;
        let buffer = transport.memory.buffer;
        let session = Rc::default();
        let mut input = Vec::new();
        // The permit of a request that is longer than the buffer, and its length, until all of it has come.
        let mut unfinished: Option<(Permit, usize)> = None;
        let mut is_first = true;
        let mut deadline = Instant::now() + transport.idle_timeout;
        loop {
            let wanted = unfinished.as_ref().map_or(buffer, |(_, len)| *len);
            let room = wanted.saturating_sub(input.len()).max(MIN_READ.min(buffer));
            let receive = timeout_at(deadline, self.receive(&mut input, room, is_first));
            let Some(Ok(received)) = peer.closing.run_until_cancelled(receive).await else {
                // The server is stopping, or the client has been idle for too long.
                return Ok(());
            };
            let is_open = received?;
            is_first = false;
            if input.len() >= BULK_INPUT {
                transport.input_pacer.admit(input.len() / BYTES_PER_UNIT).await;
            }
            let mut used = 0;
            let mut has_admitted = false;
            while let Some(size) =
                Frame::measure(&input[used..], transport.max_frame_size).map_err(Failure::Protocol)?
            {
                // A long request gets its memory only when it has filled the buffer, so a mere claim costs nothing.
                let needed = if unfinished.is_some() { size.len } else { size.len.min(buffer) };
                if input.len() - used < needed {
                    break;
                }
                let admitted = match unfinished.take() {
                    Some((permit, _)) => Some(permit),
                    None => peer.closing.run_until_cancelled(peer.admit(size)).await,
                };
                let Some(permit) = admitted else { return Ok(()) };
                has_admitted = true;
                let Some((frame, len)) = Frame::parse(&input[used..], size.len).map_err(Failure::Protocol)?
                else {
                    input.reserve_exact(size.len + MIN_READ + TLS_RECORD - (input.len() - used));
                    unfinished = Some((permit, size.len));
                    peer.receiving.start();
                    break;
                };
                used += len;
                if len > buffer {
                    // The permit covers the frame, and not a second copy here.
                    input = input.split_off(std::mem::take(&mut used));
                    peer.receiving.stop();
                }
                permit.settle(size, &frame);
                self.service.begin(&session, frame, permit).await;
            }
            if !is_open {
                return Ok(());
            }
            if has_admitted {
                deadline = Instant::now() + transport.idle_timeout;
                input.drain(..used);
            }
        }
    }

    /// Adds what has arrived to `input`, decrypted if need be. Returns false at the end of the stream.
    async fn receive(&self, input: &mut Vec<u8>, room: usize, is_first: bool) -> Result<bool, Failure> {
        let before = input.len();
        let len = self.socket.read(input, room).await?;
        if len == 0 {
            return Ok(false);
        }
        self.peer.receiving.advance(len);
        let mut tls = self.tls.borrow_mut();
        if is_first {
            *tls = self.transport.tls.accept(input[0]).map_err(Failure::Protocol)?;
            self.peer.is_encrypted.set(tls.is_some());
        }
        let Some(session) = &mut *tls else { return Ok(true) };
        // TLS may have something of its own to send now, such as its part of the handshake.
        self.peer.has_output.notify_one();
        let encrypted = input.split_off(before);
        // Otherwise the buffer would double.
        input.reserve_exact(len + TLS_RECORD);
        session.decrypt(&encrypted, input).map_err(Failure::Protocol)
    }

    async fn write_responses(&self) -> Result<(), Failure> {
        loop {
            self.peer.has_output.notified().await;
            let is_last = self.is_output_complete.get();
            let is_plain = self.tls.borrow().is_none();
            self.peer.sending.start();
            for chunk in self.peer.take_outbox() {
                let len = chunk.len();
                if is_plain {
                    self.write(chunk).await?;
                } else {
                    for piece in chunk.chunks(TLS_PIECE) {
                        self.write(self.with_tls(|session| session.encrypt(piece))?).await?;
                    }
                }
                self.peer.mark_written(len);
            }
            let own_bytes =
                self.with_tls(|session| if is_last { session.close() } else { session.encrypt(&[]) })?;
            self.write(own_bytes).await?;
            self.peer.sending.stop();
            if is_last {
                return Ok(());
            }
        }
    }

    /// The bytes that the TLS session gives. A plain connection has none.
    fn with_tls(&self, call: impl FnOnce(&mut TlsSession) -> io::Result<Vec<u8>>) -> io::Result<Vec<u8>> {
        self.tls.borrow_mut().as_mut().map_or(Ok(Vec::new()), call)
    }

    async fn write(&self, mut bytes: Vec<u8>) -> Result<(), Failure> {
        let mut done = 0;
        while done < bytes.len() {
            let write = timeout(self.transport.idle_timeout, self.socket.write(&mut bytes, done));
            let Ok(written) = write.await else {
                return Err(Failure::Protocol("it has stopped taking responses".into()));
            };
            let written = written?;
            self.peer.sending.advance(written);
            done += written;
        }
        Ok(())
    }

    /// Runs the reading or the writing half, and logs a broken rule or a panic.
    async fn run_and_report(&self, half: impl Future<Output = Result<(), Failure>>) {
        let reason = match catch_panic(half).await {
            Ok(Ok(()) | Err(Failure::Socket)) => return,
            Ok(Err(Failure::Protocol(reason))) => reason,
            Err(panic) => panic.to_string(),
        };
        self.report(&reason);
    }

    fn report(&self, reason: &str) {
        let address = self.peer.address;
        self.transport.warnings.warn(format_args!("closing the connection from {address}: {reason}"));
    }
}
