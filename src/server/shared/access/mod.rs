//! The accounts that may use the server, and checking a signature.

mod account;
mod file;
mod yaml;

use std::collections::HashMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;

pub use account::{Account, Right};

use crate::certificates::Watched;
use crate::{Error, Result};

/// By access key.
#[derive(Debug)]
pub struct Accounts(HashMap<String, Arc<Account>>);

impl Accounts {
    /// Reads the accounts at these paths, and follows their changes. `None` if there is no path.
    pub fn watch(paths: &[PathBuf]) -> Result<Option<Watched<Self>>> {
        if paths.is_empty() {
            return Ok(None);
        }
        let listed = paths.to_vec();
        let paths = paths.to_vec();
        let mut may_be_empty = false;
        let load = move || Self::load(&paths, std::mem::replace(&mut may_be_empty, true));
        Watched::start("accounts", move || find_files(&listed).unwrap_or_default(), load, |_| ()).map(Some)
    }

    /// An empty list is a slip at the start. Later, it is how the last account is taken out.
    fn load(paths: &[PathBuf], may_be_empty: bool) -> Result<Self> {
        let mut content = file::Content::default();
        for path in find_files(paths)? {
            let bytes = fs::read(&path).map_err(|cause| unusable(&path, cause))?;
            content.add_file(&bytes).map_err(|cause| unusable(&path, cause))?;
        }
        if content.accounts.is_empty() && !(may_be_empty && content.lists_accounts) {
            return Err(unusable(&paths[0], "it has no accounts"));
        }
        if content.has_white_list {
            tracing::warn!(
                "the accounts list addresses that need no signature; uringlog demands one of them too"
            );
        }
        Ok(Self(content.accounts.into_iter().map(|(name, account)| (name, Arc::new(account))).collect()))
    }

    /// The same for two sets of accounts if they are the same, however their files are laid out.
    #[cfg(feature = "replication")]
    pub fn fingerprint(&self) -> ring::digest::Digest {
        use std::collections::BTreeMap;
        let text_of = |account: &Account| {
            let Account { name: _, secret, is_admin, default_topic, default_group, topics, groups } = account;
            let [topics, groups] = [topics, groups].map(BTreeMap::from_iter);
            format!("{:?}", (secret, is_admin, default_topic, default_group, topics, groups))
        };
        let all: BTreeMap<&String, String> =
            self.0.iter().map(|(name, account)| (name, text_of(account))).collect();
        ring::digest::digest(&ring::digest::SHA256, format!("{all:?}").as_bytes())
    }

    /// The account that has taken the place of an earlier one. With another secret, it is another account.
    fn successor(&self, earlier: &Account) -> Option<&Arc<Account>> {
        self.0.get(&earlier.name).filter(|account| account.secret == earlier.secret)
    }
}

/// Who has signed a request. Its rights are always those in the latest accounts.
#[derive(Clone, Debug)]
pub struct Signer {
    accounts: Watched<Accounts>,
    signed_as: Arc<Account>,
}

impl Signer {
    /// The holder of this access key, if `signature` is its HMAC-SHA1 of `content` in Base64.
    pub fn verify(
        accounts: &Watched<Accounts>,
        access_key: &str,
        signature: &str,
        content: &[u8],
    ) -> Option<Self> {
        let account = accounts.get().0.get(access_key).cloned();
        // An unknown key costs the same work, so that the time does not tell which keys exist.
        let secret = account.as_ref().map_or("", |account| &account.secret);
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, secret.as_bytes());
        // This compares in constant time.
        hmac::verify(&key, content, &BASE64_STANDARD.decode(signature).ok()?).ok()?;
        Some(Self { accounts: accounts.clone(), signed_as: account? })
    }

    pub fn name(&self) -> &str {
        &self.signed_as.name
    }

    /// The account as it is now. `None` if it has been taken out.
    pub fn account(&self) -> Option<Arc<Account>> {
        self.accounts.get().successor(&self.signed_as).cloned()
    }

    pub fn may(&self, is_allowed: impl FnOnce(&Account) -> bool) -> bool {
        self.account().is_some_and(|account| is_allowed(&account))
    }

    /// Returns when [`may`](Self::may) has become false.
    pub async fn until_denied(&self, is_allowed: impl Fn(&Account) -> bool) {
        let is_denied =
            |accounts: &Arc<Accounts>| !accounts.successor(&self.signed_as).is_some_and(|it| is_allowed(it));
        self.accounts.until(is_denied).await;
    }
}

fn find_files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        let beside = path.with_file_name("acl");
        if !path.is_dir() {
            files.push(path.clone());
        } else {
            add_files_under(path, &mut files).map_err(|cause| unusable(path, cause))?;
        }
        if path.ends_with("plain_acl.yml") && beside.is_dir() {
            add_files_under(&beside, &mut files).map_err(|cause| unusable(&beside, cause))?;
        }
    }
    files.sort();
    Ok(files)
}

/// A broker's `tools.yml` holds a client's keys. Hidden names are an editor's, or the inner workings of a mounted secret.
fn add_files_under(dir: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let path = entry.path();
        if entry.file_name().as_encoded_bytes().starts_with(b".") || path.ends_with("tools.yml") {
            continue;
        }
        if path.is_dir() {
            add_files_under(&path, files)?;
        } else if path.extension().is_some_and(|ending| ending == "yml" || ending == "yaml") {
            files.push(path);
        }
    }
    Ok(())
}

fn unusable(path: &Path, cause: impl Display) -> Error {
    Error::invalid(format!("cannot take accounts from {}: {cause}", path.display()))
}

#[cfg(any(test, fuzzing))]
pub fn exercise(bytes: &[u8]) {
    let _ = file::Content::default().add_file(bytes);
}
