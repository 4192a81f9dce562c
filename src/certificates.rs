//! Reading the files for TLS, which the server and replication both need.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{RootCertStore, ServerConfig};

use crate::{Error, Result};

#[allow(deprecated, reason = "it lacks post-quantum key exchange, but the alternative is a large C library")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// `client_ca` names the authorities whose certificates clients must show, and says whether they may show none.
pub fn server_config(cert: &Path, key: &Path, client_ca: Option<(&Path, bool)>) -> Result<ServerConfig> {
    let builder = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|cause| unusable("set up TLS", cause))?;
    let builder = match client_ca {
        Some((path, is_optional)) => builder.with_client_cert_verifier(client_verifier(path, is_optional)?),
        None => builder.with_no_client_auth(),
    };
    let secret = read_key(key)?;
    builder.with_single_cert(read_certificates(cert)?, secret).map_err(|cause| mismatch(cert, key, cause))
}

/// For a client that shows a certificate, and trusts only the authorities in `ca`.
#[cfg(feature = "replication")]
pub fn client_config(cert: &Path, key: &Path, ca: &Path) -> Result<rustls::ClientConfig> {
    rustls::ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|cause| unusable("set up TLS", cause))?
        .with_root_certificates(read_authorities(ca)?)
        .with_client_auth_cert(read_certificates(cert)?, read_key(key)?)
        .map_err(|cause| mismatch(cert, key, cause))
}

fn client_verifier(authorities: &Path, is_optional: bool) -> Result<Arc<dyn ClientCertVerifier>> {
    let roots = read_authorities(authorities)?;
    let mut verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
    if is_optional {
        verifier = verifier.allow_unauthenticated();
    }
    verifier.build().map_err(|cause| unusable(format_args!("trust {}", authorities.display()), cause))
}

fn read_authorities(path: &Path) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for root in read_certificates(path)? {
        roots.add(root).map_err(|cause| unusable(format_args!("trust {}", path.display()), cause))?;
    }
    Ok(roots)
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_file(path).map_err(|cause| {
        let cause = format!("{cause}; if the key has a password, `openssl pkey` removes it");
        unusable(format_args!("read a private key without a password from {}", path.display()), cause)
    })
}

fn mismatch(cert: &Path, key: &Path, cause: rustls::Error) -> Error {
    unusable(format_args!("use {} with {}", key.display(), cert.display()), cause)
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
pub fn explain(cause: &dyn Display) -> String {
    let text = cause.to_string();
    if !text.contains("UnsupportedCertVersion") {
        return text;
    }
    format!(
        "{text}; the certificate is of X.509 version 1, so sign it again with an extension, as docs/server.md shows"
    )
}
