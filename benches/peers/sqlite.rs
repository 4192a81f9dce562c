//! SQLite in WAL mode with `synchronous=FULL`, with a row for each message and a transaction for each commit.
//!
//! Each segment is a table, because dropping a table frees its pages without writing them, and deleting rows does
//! not. New rows reuse the freed pages, and SQLite writes over its WAL again after each checkpoint.

use rusqlite::Connection;

use crate::group_commit::{GroupCommit, Writer};
use crate::{Failure, Load, Peer};

struct Log {
    load: Load,
    connection: Connection,
    /// How many tables have been created. They are numbered from 1.
    tables: u64,
    /// How many more messages the newest table takes.
    room: u64,
}

pub fn open(load: &Load) -> Result<Box<dyn Peer>, Failure> {
    let connection = Connection::open(load.dir.join("log.db"))?;
    // The cache holds all that is retained. Debian's build would overwrite freed pages with zeros by default.
    connection.execute_batch(&format!(
        "PRAGMA page_size = {};
         PRAGMA locking_mode = EXCLUSIVE;
         PRAGMA synchronous = FULL;
         PRAGMA secure_delete = OFF;
         PRAGMA cache_size = -{};",
        load.page_size,
        2 * (load.retain + load.segment) / 1024,
    ))?;
    let mode: String = connection.query_row("PRAGMA journal_mode = WAL", [], |row| row.get(0))?;
    if mode != "wal" {
        return Err(format!("SQLite chose the journal mode {mode}").into());
    }
    Ok(Box::new(GroupCommit::new(load, Log { load: load.clone(), connection, tables: 0, room: 0 })))
}

impl Log {
    fn roll(&mut self) -> Result<(), Failure> {
        let kept = self.load.retain.div_ceil(self.load.segment);
        if kept > 0 && self.tables > kept {
            self.connection.execute(&format!("DROP TABLE log{}", self.tables - kept), [])?;
        }
        self.tables += 1;
        let create = format!("CREATE TABLE log{} (id INTEGER PRIMARY KEY, body BLOB)", self.tables);
        self.connection.execute(&create, [])?;
        self.room = self.load.segment / self.load.size as u64;
        Ok(())
    }
}

impl Writer for Log {
    fn commit(&mut self, body: &[u8], count: u64) -> Result<(), Failure> {
        self.connection.prepare_cached("BEGIN")?.execute([])?;
        if self.room < count {
            self.roll()?;
        }
        self.room = self.room.saturating_sub(count);
        let mut insert =
            self.connection.prepare_cached(&format!("INSERT INTO log{} (body) VALUES (?)", self.tables))?;
        // The body is bound once, because each binding copies it.
        insert.raw_bind_parameter(1, body)?;
        for _ in 0..count {
            insert.raw_execute()?;
        }
        self.connection.prepare_cached("COMMIT")?.execute([])?;
        Ok(())
    }
}
