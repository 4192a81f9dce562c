//! The TLS flags of `serve`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use uringlog::server::Tls;

use crate::Usage;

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
    /// Which connections to take [default: enforcing with --tls-cert]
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

impl TlsArgs {
    /// `None` if TLS is disabled.
    pub fn to_settings(&self) -> Result<Option<Tls>> {
        if self.mode() == Mode::Disabled {
            return Ok(None);
        }
        let (Some(cert), Some(key)) = (&self.tls_cert, &self.tls_key) else {
            bail!(Usage("--tls needs --tls-cert and --tls-key".into()));
        };
        let mut tls = Tls::new(cert, key).allow_plain(self.mode() == Mode::Permissive);
        if let Some(authorities) = &self.tls_client_ca {
            tls = tls.client_ca(authorities).client_optional(self.tls_client_optional);
        }
        Ok(Some(tls))
    }

    fn mode(&self) -> Mode {
        match self.tls {
            Some(mode) => mode,
            None if self.tls_cert.is_some() => Mode::Enforcing,
            None => Mode::Disabled,
        }
    }
}
