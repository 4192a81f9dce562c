//! TLS, as a layer of bytes in and bytes out, so that it works on either kind of socket.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{RootCertStore, ServerConfig, ServerConnection};

use crate::server::config::Tls;
use crate::{Error, Result};

/// The first byte of a handshake. No plain frame starts with it, since that would claim over 350 MiB.
const HANDSHAKE: u8 = 0x16;

/// Decides for each new connection whether it is plain, uses TLS, or is refused.
#[derive(Debug)]
pub struct TlsAcceptor {
    /// `None` if TLS is disabled.
    config: Option<Arc<ServerConfig>>,
    allows_plain: bool,
}

impl TlsAcceptor {
    /// Reads the certificates and the key. Without settings, it accepts plain connections only.
    pub fn load(settings: Option<&Tls>) -> Result<Self> {
        let Some(settings) = settings else { return Ok(Self { config: None, allows_plain: true }) };
        let Tls { cert, key, .. } = settings;
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, but the alternative is a large C library"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = ServerConfig::builder_with_provider(Arc::clone(&provider))
            .with_safe_default_protocol_versions()
            .map_err(|cause| unusable("set up TLS", cause))?;
        let builder = match &settings.client_ca {
            Some(path) => {
                builder.with_client_cert_verifier(client_verifier(path, settings.client_optional, provider)?)
            }
            None => builder.with_no_client_auth(),
        };
        let secret = PrivateKeyDer::from_pem_file(key).map_err(|cause| {
            let cause = format_args!("{cause}; if the key has a password, `openssl pkey` removes it");
            unusable(format_args!("read a private key without a password from {}", key.display()), cause)
        })?;
        let config = builder.with_single_cert(read_certificates(cert)?, secret).map_err(|cause| {
            unusable(format_args!("use {} with {}", key.display(), cert.display()), cause)
        })?;
        Ok(Self { config: Some(config.into()), allows_plain: settings.allow_plain })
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
        let config = self.config.clone().ok_or("it uses TLS, which is disabled")?;
        let mut session = ServerConnection::new(config).map_err(|cause| cause.to_string())?;
        // The connection has its own bound on unsent bytes.
        session.set_buffer_limit(None);
        Ok(Some(TlsSession(session)))
    }
}

fn client_verifier(
    authorities: &Path,
    is_optional: bool,
    provider: Arc<CryptoProvider>,
) -> Result<Arc<dyn ClientCertVerifier>> {
    let action = format!("trust {}", authorities.display());
    let mut roots = RootCertStore::empty();
    for root in read_certificates(authorities)? {
        roots.add(root).map_err(|cause| unusable(&action, cause))?;
    }
    let mut verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
    if is_optional {
        verifier = verifier.allow_unauthenticated();
    }
    verifier.build().map_err(|cause| unusable(&action, cause))
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|cause| unusable(format_args!("read {}", path.display()), cause))?;
    if certificates.is_empty() {
        return Err(Error::invalid(format!("{} holds no PEM certificate", path.display())));
    }
    Ok(certificates)
}

/// `action` completes the sentence "cannot …".
fn unusable(action: impl Display, cause: impl Display) -> Error {
    Error::invalid(format!("cannot {action}: {}", explain(&cause)))
}

/// The text of an error from rustls, with advice if RocketMQ's guide to TLS has led to it.
fn explain(cause: &dyn Display) -> String {
    let text = cause.to_string();
    if !text.contains("UnsupportedCertVersion") {
        return text;
    }
    format!(
        "{text}; the certificate is of X.509 version 1, so sign it again with an extension, as docs/server.md shows"
    )
}

/// The TLS state of one connection.
pub(super) struct TlsSession(ServerConnection);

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
