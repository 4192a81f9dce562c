//! TLS, as a layer of bytes in and bytes out, so that it works on either kind of socket.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::{self, Read, Write};
use std::sync::Arc;

use rustls::ServerConnection;

use crate::Result;
use crate::certificates::{Expiries, Reload, ServerSide, Watched, explain};
use crate::server::config::Tls;

/// The first byte of a handshake. No plain frame starts with it, since that would claim over 350 MiB.
pub(super) const HANDSHAKE: u8 = 0x16;

/// Decides for each new connection whether it is plain, uses TLS, or is refused.
#[derive(Clone, Debug)]
pub struct TlsAcceptor {
    /// `None` if TLS is disabled.
    certificates: Option<Watched<ServerSide>>,
    allows_plain: bool,
}

impl TlsAcceptor {
    /// Reads the certificates and the key. Without settings, it accepts plain connections only.
    pub fn load(settings: Option<&Tls>) -> Result<Self> {
        let Some(settings) = settings else { return Ok(Self { certificates: None, allows_plain: true }) };
        let Tls { cert, key, client_ca, client_optional, allow_plain } = settings.clone();
        let files = Vec::from_iter([&cert, &key].into_iter().chain(&client_ca).cloned());
        let load =
            move || ServerSide::load(&cert, &key, client_ca.as_deref().map(|path| (path, client_optional)));
        let certificates =
            Watched::start("certificates", move || files.clone(), load, |side| side.expiries.warn())?;
        Ok(Self { certificates: Some(certificates), allows_plain: allow_plain })
    }

    pub fn expiries(&self) -> Expiries {
        self.certificates.as_ref().map(|side| side.get().expiries.clone()).unwrap_or_default()
    }

    pub fn reload(&self) -> Option<&Reload> {
        self.certificates.as_ref().map(Watched::reload)
    }

    /// The session for a connection that begins with this byte, or `None` for a plain one.
    /// An error says why the connection is refused.
    pub(super) fn accept(&self, first_byte: u8) -> Result<Option<TlsSession>, String> {
        if first_byte != HANDSHAKE {
            if !self.allows_plain {
                return Err("it does not use TLS, which is enforced".into());
            }
            return Ok(None);
        }
        let certificates = self.certificates.as_ref().ok_or("it uses TLS, which is disabled")?;
        let begun_with = certificates.get();
        let config = Arc::clone(&begun_with.config);
        let mut session = ServerConnection::new(config).map_err(|cause| cause.to_string())?;
        // The connection has its own bound on unsent bytes.
        session.set_buffer_limit(None);
        Ok(Some(TlsSession(session, begun_with)))
    }

    /// Returns when new certificates would not let in the client of this session.
    pub(super) async fn until_distrusted(&self, session: &RefCell<Option<TlsSession>>) {
        let Some(certificates) = &self.certificates else { return std::future::pending().await };
        let is_distrusted = |new: &Arc<ServerSide>| {
            session.borrow().as_ref().is_some_and(|TlsSession(session, begun_with)| {
                // A handshake that is under way would end by the old rules.
                let chain = session.peer_certificates().unwrap_or_default();
                !Arc::ptr_eq(new, begun_with) && (session.is_handshaking() || !new.trusts(chain))
            })
        };
        certificates.until(is_distrusted).await;
    }
}

/// The TLS state of one connection, and the certificates that it began with.
pub(super) struct TlsSession(ServerConnection, Arc<ServerSide>);

impl TlsSession {
    /// Decrypts `input`, and adds the result to `plain`. Returns false once the peer has ended the session.
    /// An error says why the connection must be closed.
    pub fn decrypt(&mut self, mut input: &[u8], plain: &mut Vec<u8>) -> Result<bool, String> {
        let failed = |cause: &dyn Display| format!("TLS failed: {}", explain(cause));
        while !input.is_empty() {
            self.0.read_tls(&mut input).map_err(|cause| failed(&cause))?;
            self.0.process_new_packets().map_err(|cause| failed(&cause))?;
            match self.0.reader().read_to_end(plain) {
                Ok(_) => return Ok(false),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                Err(cause) => return Err(failed(&cause)),
            }
        }
        Ok(true)
    }

    /// Returns the bytes to send: any messages of TLS itself, and then `plain` encrypted.
    pub fn encrypt(&mut self, plain: &[u8]) -> io::Result<Vec<u8>> {
        let mut output = Vec::new();
        self.0.writer().write_all(plain)?;
        while self.0.wants_write() {
            self.0.write_tls(&mut output)?;
        }
        Ok(output)
    }

    /// Returns the bytes that end the session.
    pub fn close(&mut self) -> io::Result<Vec<u8>> {
        self.0.send_close_notify();
        self.encrypt(&[])
    }
}
