//! TLS, as a layer of bytes in and bytes out, so that it works on either kind of socket.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, ServerConnection};

use crate::Usage;

/// The first byte of a handshake. In a plain frame it would claim over 350 MiB.
const HANDSHAKE: u8 = 0x16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Mode {
    /// Plain connections only
    Disabled,
    /// Both, on the same port
    Permissive,
    /// TLS only
    Enforcing,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "TLS")]
pub struct TlsArgs {
    /// Which connections to take [default: enforcing with --tls-client-ca, else permissive with --tls-cert]
    #[arg(long, value_name = "MODE")]
    tls: Option<Mode>,
    /// The certificate chain, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key, as PEM without a password
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Demand a client certificate that one of these authorities signed
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_client_ca: Option<PathBuf>,
    /// Also take clients that show no certificate
    #[arg(long, requires = "tls_client_ca")]
    tls_client_optional: bool,
}

#[derive(Debug)]
pub struct Tls {
    config: Option<Arc<ServerConfig>>,
    takes_plain: bool,
    /// Whether every client must show a certificate.
    pub authenticates: bool,
}

impl Tls {
    pub fn load(args: &TlsArgs) -> Result<Self> {
        let implied = if args.tls_client_ca.is_some() { Mode::Enforcing } else { Mode::Permissive };
        let (mode, cert, key) = match (args.tls, &args.tls_cert, &args.tls_key) {
            (Some(Mode::Disabled), ..) | (None, None, _) => {
                return Ok(Self { config: None, takes_plain: true, authenticates: false });
            }
            (mode, Some(cert), Some(key)) => (mode.unwrap_or(implied), cert, key),
            _ => bail!(Usage("--tls needs --tls-cert and --tls-key".into())),
        };
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, but the alternative is a large C library"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = ServerConfig::builder_with_provider(Arc::clone(&provider))
            .with_safe_default_protocol_versions()?;
        let builder = match &args.tls_client_ca {
            None => builder.with_no_client_auth(),
            Some(path) => {
                let mut roots = RootCertStore::empty();
                certificates(path)?
                    .into_iter()
                    .try_for_each(|root| roots.add(root))
                    .with_context(|| format!("cannot trust {}", path.display()))?;
                let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
                let verifier =
                    if args.tls_client_optional { verifier.allow_unauthenticated() } else { verifier };
                builder.with_client_cert_verifier(verifier.build()?)
            }
        };
        let secret = PrivateKeyDer::from_pem_file(key).with_context(|| {
            format!("cannot read a private key without a password from {}", key.display())
        })?;
        let config = builder
            .with_single_cert(certificates(cert)?, secret)
            .with_context(|| format!("cannot use {} with {}", key.display(), cert.display()))?;
        let takes_plain = mode != Mode::Enforcing;
        let authenticates = !takes_plain && args.tls_client_ca.is_some() && !args.tls_client_optional;
        Ok(Self { config: Some(config.into()), takes_plain, authenticates })
    }

    /// The session for a connection that begins with this byte, or `None` for a plain one.
    pub fn accept(&self, first: u8) -> Result<Option<Session>> {
        if first != HANDSHAKE {
            ensure!(self.takes_plain, "it does not use TLS, which is enforced");
            return Ok(None);
        }
        let mut session =
            ServerConnection::new(self.config.clone().context("it uses TLS, which is disabled")?)?;
        // The connection bounds what it hands over.
        session.set_buffer_limit(None);
        Ok(Some(Session(session)))
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!all.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(all)
}

pub struct Session(ServerConnection);

impl Session {
    /// Adds the plain text of `sealed` to `plain`. Returns false once the peer has said that it is done.
    pub fn open(&mut self, mut sealed: &[u8], plain: &mut Vec<u8>) -> Result<bool> {
        while !sealed.is_empty() {
            self.0.read_tls(&mut sealed)?;
            self.0.process_new_packets().context("TLS failed")?;
            match self.0.reader().read_to_end(plain) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                ended => return Ok(ended.map(|_| false)?),
            }
        }
        Ok(true)
    }

    /// `plain` as it goes on the wire, after whatever TLS itself has to say.
    pub fn seal(&mut self, plain: &[u8]) -> io::Result<Vec<u8>> {
        let mut sealed = Vec::new();
        self.0.writer().write_all(plain)?;
        while self.0.wants_write() {
            self.0.write_tls(&mut sealed)?;
        }
        Ok(sealed)
    }

    pub fn close(&mut self) {
        self.0.send_close_notify();
    }
}
