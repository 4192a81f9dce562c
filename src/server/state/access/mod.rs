//! The accounts that may use the server, and checking a signature.

mod accounts;

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;

pub use accounts::{Account, Right};

use crate::{Error, Result};

/// By access key.
#[derive(Clone, Debug)]
pub struct Accounts(HashMap<String, Arc<Account>>);

impl Accounts {
    pub fn load(path: &Path) -> Result<Self> {
        let unusable =
            |cause: String| Error::invalid(format!("cannot take accounts from {}: {cause}", path.display()));
        let bytes = fs::read(path).map_err(|cause| unusable(cause.to_string()))?;
        let file = accounts::parse(&bytes).map_err(unusable)?;
        if file.has_white_list {
            tracing::warn!(
                "{} lists addresses that need no signature; uringlog demands one of them too",
                path.display()
            );
        }
        Ok(Self(file.accounts.into_iter().map(|account| (account.name.clone(), Arc::new(account))).collect()))
    }

    /// The account with this access key, if `signature` is its HMAC-SHA1 of `content` in Base64.
    pub fn verify(&self, access_key: &str, signature: &str, content: &[u8]) -> Option<Arc<Account>> {
        let account = self.0.get(access_key);
        // An unknown key costs the same work, so that the time does not tell which keys exist.
        let secret = account.map_or("", |account| &account.secret);
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, secret.as_bytes());
        // This compares in constant time.
        hmac::verify(&key, content, &BASE64_STANDARD.decode(signature).ok()?).ok()?;
        account.cloned()
    }
}
