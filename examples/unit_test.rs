//! Testing code that uses a store. Run it with `cargo test --example unit_test`.

use std::error::Error;

use uringlog::{Message, Options, QueueOffset, Store};

/// The code under test. It opens an account, unless that has a history already.
fn open_account(store: &Store, account: u32) -> uringlog::Result<()> {
    let event = Message::new("accounts", "opened").queue(account).expect_offset(QueueOffset(0));
    store.append(event)?.wait().map(drop)
}

#[test]
fn an_account_is_opened_once() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    let store = Store::open(dir.path(), Options::for_tests())?;
    open_account(&store, 7)?;
    assert_eq!(open_account(&store, 7).unwrap_err().kind(), uringlog::ErrorKind::Conflict);
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    open_account(&Store::open(dir.path(), Options::for_tests())?, 7)?;
    println!("account 7 is open");
    Ok(())
}
