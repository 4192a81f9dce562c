//! Reading the files for TLS, which the server and replication both need, and following their changes.

mod expiry;
mod watched;

use std::fmt::Display;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use encoding_rs::UTF_8;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{RootCertStore, ServerConfig};

pub use expiry::Expiries;
#[cfg(feature = "server")]
pub use watched::Reload;
pub use watched::Watched;

use crate::{Error, Result};

#[allow(deprecated, reason = "it lacks post-quantum key exchange, but the alternative is a large C library")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// What the accepting end of a connection needs.
pub struct ServerSide {
    pub config: Arc<ServerConfig>,
    verifier: Arc<dyn ClientCertVerifier>,
    pub expiries: Expiries,
}

impl ServerSide {
    /// `client_ca` names the authorities whose certificates clients must show, and says whether they may show none.
    pub fn load(cert: &Path, key: &Path, client_ca: Option<(&Path, bool)>) -> Result<Self> {
        let mut expiries = Expiries::default();
        let verifier = match client_ca {
            Some((path, is_optional)) => {
                let authorities = read_certificates(path)?;
                expiries.add(path, &authorities);
                client_verifier(path, authorities, is_optional)?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let secret = read_key(key)?;
        let chain = read_certificates(cert)?;
        expiries.add(cert, &chain);
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(|cause| unusable("set up TLS", cause))?
            .with_client_cert_verifier(Arc::clone(&verifier))
            .with_single_cert(chain, secret)
            .map_err(|cause| mismatch(cert, key, cause))?;
        Ok(Self { config: config.into(), verifier, expiries })
    }

    /// Whether a client that has shown this chain, which may be empty, would get in now.
    pub fn trusts(&self, chain: &[CertificateDer<'_>]) -> bool {
        match chain.split_first() {
            Some((own, others)) => self.verifier.verify_client_cert(own, others, UnixTime::now()).is_ok(),
            None => !self.verifier.client_auth_mandatory(),
        }
    }
}

/// What the calling end needs, if it shows a certificate too.
#[cfg(feature = "replication")]
pub struct ClientSide {
    pub config: Arc<rustls::ClientConfig>,
    verifier: Arc<rustls::client::WebPkiServerVerifier>,
}

#[cfg(feature = "replication")]
impl ClientSide {
    /// It trusts only the authorities in `ca`.
    pub fn load(cert: &Path, key: &Path, ca: &Path) -> Result<Self> {
        let roots = to_roots(ca, read_certificates(ca)?)?.into();
        let verifier = rustls::client::WebPkiServerVerifier::builder_with_provider(roots, provider())
            .build()
            .map_err(|cause| unusable(format_args!("trust {}", ca.display()), cause))?;
        let config = rustls::ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(|cause| unusable("set up TLS", cause))?
            .with_webpki_verifier(Arc::clone(&verifier))
            .with_client_auth_cert(read_certificates(cert)?, read_key(key)?)
            .map_err(|cause| mismatch(cert, key, cause))?;
        Ok(Self { config: config.into(), verifier })
    }

    /// Whether a server of this name that has shown this chain would be trusted now.
    pub fn trusts(&self, chain: &[CertificateDer<'_>], name: &rustls::pki_types::ServerName<'_>) -> bool {
        use rustls::client::danger::ServerCertVerifier;

        chain.split_first().is_some_and(|(own, others)| {
            self.verifier.verify_server_cert(own, others, name, &[], UnixTime::now()).is_ok()
        })
    }
}

fn client_verifier(
    path: &Path,
    authorities: Vec<CertificateDer<'static>>,
    is_optional: bool,
) -> Result<Arc<dyn ClientCertVerifier>> {
    let roots = to_roots(path, authorities)?;
    let mut verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
    if is_optional {
        verifier = verifier.allow_unauthenticated();
    }
    verifier.build().map_err(|cause| unusable(format_args!("trust {}", path.display()), cause))
}

fn to_roots(path: &Path, authorities: Vec<CertificateDer<'static>>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for root in authorities {
        roots.add(root).map_err(|cause| unusable(format_args!("trust {}", path.display()), cause))?;
    }
    Ok(roots)
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(read_pem(path)?.as_bytes()).map_err(|cause| {
        let cause = format!("{cause}; if the key has a password, `openssl pkey` removes it");
        unusable(format_args!("read a private key without a password from {}", path.display()), cause)
    })
}

fn mismatch(cert: &Path, key: &Path, cause: rustls::Error) -> Error {
    unusable(format_args!("use {} with {}", key.display(), cert.display()), cause)
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(read_pem(path)?.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|cause| unusable(format_args!("read {}", path.display()), cause))?;
    if certificates.is_empty() {
        return Err(Error::invalid(format!("{} holds no PEM certificate", path.display())));
    }
    Ok(certificates)
}

/// The parser would skip, without a word, a section that follows a byte-order mark or a space.
fn read_pem(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(|cause| unusable(format_args!("read {}", path.display()), cause))?;
    let (text, ..) = UTF_8.decode(&bytes);
    let lines = text.split(['\n', '\r', '\u{FEFF}']).map(str::trim);
    Ok(Vec::from_iter(lines).join("\n"))
}

/// `action` completes the sentence "cannot …".
fn unusable(action: impl Display, cause: impl Display) -> Error {
    Error::invalid(format!("cannot {action}: {}", explain(&cause)))
}

/// The text of an error from rustls, with advice if RocketMQ's guide to TLS has led to it.
pub fn explain(cause: &dyn Display) -> String {
    let text = cause.to_string();
    if !text.contains("UnsupportedCertVersion") {
        return text;
    }
    format!(
        "{text}; the certificate is of X.509 version 1, so sign it again with an extension, as docs/server.md shows"
    )
}
