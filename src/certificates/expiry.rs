//! When the certificates in use expire.

use std::collections::BTreeMap;
use std::path::Path;

use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use x509_cert::Certificate;
use x509_cert::der::Decode;

use crate::clock::Clock;

/// A certificate is named in a warning once it has less than this left.
const NOTICE_SECONDS: i64 = 14 * 24 * 3600;

/// By file and subject, the end of a certificate's life in Unix seconds. Of one that has been renewed, the later counts.
#[derive(Clone, Debug, Default)]
pub struct Expiries(pub BTreeMap<(String, String), i64>);

impl Expiries {
    /// One that cannot be parsed is left out, since rustls decides what is usable.
    pub fn add(&mut self, file: &Path, certificates: &[CertificateDer<'_>]) {
        for parsed in certificates.iter().filter_map(|bytes| Certificate::from_der(bytes).ok()) {
            let content = parsed.tbs_certificate();
            let end = self.0.entry((file.display().to_string(), content.subject().to_string())).or_default();
            *end = (content.validity().not_after.to_unix_duration().as_secs() as i64).max(*end);
        }
    }

    /// Names those that have expired, or soon will.
    pub fn warn(&self) {
        let now = Clock::default().now_ms() / 1000;
        for ((file, subject), &end) in self.0.iter().filter(|(_, end)| **end < now + NOTICE_SECONDS) {
            let verb = if end < now { "expired" } else { "expires" };
            let time = Timestamp::from_second(end).unwrap_or_default();
            tracing::warn!("the certificate {subject} in {file} {verb} at {time}");
        }
    }
}
