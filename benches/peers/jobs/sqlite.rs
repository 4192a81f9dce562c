//! The same jobs in SQLite, in WAL mode with `synchronous=FULL`.
//!
//! All threads share one connection with exclusive locking, so none meets SQLITE_BUSY. Bodies and leases are in tables of their
//! own, so a claim rewrites no body. As on our side, a worker's acknowledgements share the sync of its next claim.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rusqlite::Connection;

use crate::{BODY, IN_FLIGHT, Result, WORKERS, rate};

const LEASE_MS: i64 = 30_000;

thread_local!(static FINISHED: RefCell<Vec<i64>> = const { RefCell::new(Vec::new()) });

pub fn jobs(dir: &Path, count: usize, page_size: u32) -> Result<f64> {
    let connection = Connection::open(dir.join("jobs.db"))?;
    connection.execute_batch(&format!(
        "PRAGMA page_size = {page_size};
         PRAGMA locking_mode = EXCLUSIVE;
         PRAGMA journal_mode = WAL;
         PRAGMA synchronous = FULL;
         PRAGMA secure_delete = OFF;
         PRAGMA cache_size = -65536;
         CREATE TABLE bodies (id INTEGER PRIMARY KEY, body BLOB);
         CREATE TABLE leases (id INTEGER PRIMARY KEY, until_ms INTEGER, attempts INTEGER);"
    ))?;
    let connection = Mutex::new(connection);
    let in_transaction = |step: &dyn Fn(&Connection) -> Result<usize>| -> Result<usize> {
        let connection = connection.lock().map_err(|_| "poisoned")?;
        connection.prepare_cached("BEGIN")?.execute([])?;
        let count = step(&connection)?;
        connection.prepare_cached("COMMIT")?.execute([])?;
        Ok(count)
    };
    let work = || {
        let claimed = in_transaction(&|connection| {
            FINISHED.with_borrow_mut(|ids| finish_and_claim(connection, ids, count))
        })?;
        if claimed == 0 {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(claimed)
    };
    rate(|| in_transaction(&enqueue), work, WORKERS)
}

fn enqueue(connection: &Connection) -> Result<usize> {
    let mut body = connection.prepare_cached("INSERT INTO bodies (body) VALUES (?)")?;
    let mut lease = connection.prepare_cached("INSERT INTO leases VALUES (last_insert_rowid(), 0, 0)")?;
    // The body is bound once, because each binding copies it.
    body.raw_bind_parameter(1, &BODY[..])?;
    for _ in 0..IN_FLIGHT {
        body.raw_execute()?;
        lease.raw_execute()?;
    }
    Ok(IN_FLIGHT)
}

/// Deletes the jobs with these ids, and puts those of up to `count` others in their place.
fn finish_and_claim(connection: &Connection, ids: &mut Vec<i64>, count: usize) -> Result<usize> {
    for table in ["DELETE FROM bodies WHERE id = ?", "DELETE FROM leases WHERE id = ?"] {
        let mut delete = connection.prepare_cached(table)?;
        ids.iter().try_for_each(|id| delete.execute([id]).map(drop))?;
    }
    ids.clear();
    let now_ms = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as i64;
    let mut select = connection.prepare_cached(
        "SELECT id, body FROM leases JOIN bodies USING (id) WHERE until_ms <= ? ORDER BY id LIMIT ?",
    )?;
    let mut rows = select.query([now_ms, count as i64])?;
    while let Some(row) = rows.next()? {
        std::hint::black_box(row.get_ref(1)?.as_blob()?);
        ids.push(row.get(0)?);
    }
    let mut claim =
        connection.prepare_cached("UPDATE leases SET until_ms = ?, attempts = attempts + 1 WHERE id = ?")?;
    ids.iter().try_for_each(|&id| claim.execute([now_ms + LEASE_MS, id]).map(drop))?;
    Ok(ids.len())
}
