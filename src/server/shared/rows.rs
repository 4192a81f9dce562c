//! What the next server must know of the clients, as rows in the log: the leases, and a cluster's group members.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use tokio::sync::Mutex;

use super::error::ServeResult;
use super::store::{AsyncStore, Work};
use crate::Store;

#[derive(Debug)]
pub struct Rows {
    store: Rc<AsyncStore>,
    unsaved: RefCell<BTreeMap<String, Vec<u8>>>,
    /// Held during a write, so that an older value cannot overwrite a newer one.
    saving: Mutex<()>,
}

impl Rows {
    pub fn new(store: Rc<AsyncStore>) -> Self {
        Self { store, unsaved: RefCell::default(), saving: Mutex::new(()) }
    }

    /// Sets a row for the next save. `None` removes it.
    pub fn set(&self, key: String, value: Option<&str>) {
        self.unsaved.borrow_mut().insert(key, value.unwrap_or_default().into());
    }

    /// Returns once all that was set before is durable. After an error, it is left for the next save.
    pub async fn save(&self) -> ServeResult<()> {
        let _saving = self.saving.lock().await;
        let rows = self.unsaved.take();
        if rows.is_empty() {
            return Ok(());
        }
        let sent = rows.clone();
        let write = move |store: &Store| {
            store.save_settings(sent.iter().map(|(key, value)| (key.as_str(), value.as_slice())))
        };
        self.store.run(Work::Save, write).await.inspect_err(|_| {
            let newer = self.unsaved.replace(rows);
            self.unsaved.borrow_mut().extend(newer);
        })
    }
}

/// The rows whose keys have a prefix, without that.
pub fn under<'a>(
    saved: &'a BTreeMap<String, Vec<u8>>,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a str, &'a str)> {
    saved
        .iter()
        .filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, str::from_utf8(value).ok()?)))
}
