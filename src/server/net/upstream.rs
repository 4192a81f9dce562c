//! Passing a plain connection's requests on to another server, frame by frame.
//!
//! The client's connection outlives that server. Otherwise the Java client 5.x would ask the next address in its list for
//! routes, which may be the dead server's, and then not ask again for 30 s.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Buf;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::task::spawn_local;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::peer::{Peer, Permit};
use super::relay::introduce;
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::frame::Frame;

const READ_LEN: usize = 16 << 10;

/// For each request that has no response yet, by its number: whether its header is binary, and its permit.
type OpenRequests = RefCell<HashMap<i32, (bool, Permit)>>;

#[derive(Debug)]
pub struct Upstream {
    output: OwnedWriteHalf,
    open: Rc<OpenRequests>,
    lost: CancellationToken,
}

impl Upstream {
    /// What the server sends goes to `peer`. When the server closes, or `is_lost` completes, the open requests fail.
    pub async fn start(
        mut server: TcpStream,
        peer: &Rc<Peer>,
        is_lost: impl Future<Output = ()> + 'static,
    ) -> io::Result<Self> {
        introduce(&mut server, peer.address).await?;
        let (input, output) = server.into_split();
        let this = Self { output, open: Rc::default(), lost: peer.gone.child_token() };
        let peer = Rc::clone(peer);
        let open = Rc::clone(&this.open);
        let lost = this.lost.clone();
        spawn_local(async move {
            tokio::select! {
                _ = pass_back(input, &peer, &open) => {}
                () = is_lost => {}
                () = lost.cancelled() => {}
            }
            lost.cancel();
            for (opaque, (binary, _permit)) in open.take() {
                let remark = Some("the leader was lost before it answered".to_owned());
                let response = Frame { remark, ..Frame::new(status::SERVICE_NOT_AVAILABLE) };
                peer.send(response.answering(&Frame { opaque, binary, ..Frame::default() }));
            }
        });
        Ok(this)
    }

    pub fn is_lost(&self) -> bool {
        self.lost.is_cancelled()
    }

    /// Has the server answer the open requests, and close. Those that it does not answer in time fail.
    pub async fn finish(self, patience: Duration) {
        drop(self.output);
        let _ = timeout(patience, self.lost.cancelled()).await;
        self.lost.cancel();
    }

    /// It must not be [lost](Self::is_lost). The client gets a response, whatever becomes of the request.
    pub async fn send(&mut self, request: &Frame, permit: Permit) {
        if !request.is_response() && !request.is_one_way() {
            self.open.borrow_mut().insert(request.opaque, (request.binary, permit));
        }
        let mut head = Vec::new();
        request.encode_head(&mut head);
        let mut bytes = Buf::chain(head.as_slice(), request.body.as_slice());
        if !matches!(self.lost.run_until_cancelled(self.output.write_all_buf(&mut bytes)).await, Some(Ok(())))
        {
            self.lost.cancel();
        }
    }
}

async fn pass_back(mut server: OwnedReadHalf, peer: &Peer, open: &OpenRequests) -> Option<()> {
    let mut input = Vec::new();
    loop {
        server.readable().await.ok()?;
        input.reserve(READ_LEN);
        server.read_buf(&mut input).await.ok().filter(|&len| len > 0)?;
        let mut used = 0;
        while let Some((frame, len)) = Frame::parse(&input[used..], i32::MAX as usize).ok()? {
            used += len;
            let _turn = peer.take_turn().await?;
            let _request = frame.is_response().then(|| open.borrow_mut().remove(&frame.opaque));
            peer.send(frame);
        }
        if used > 0 {
            // This also gives back the memory of a long frame.
            input = input[used..].to_vec();
        }
    }
}
