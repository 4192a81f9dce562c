//! uringlog reading a backlog by queue, first cached and then cold. Each record's checksum is verified.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use uringlog::{Flush, Message, Options, Start, Store};

use crate::Failure;

const QUEUES: u32 = 8;
/// Multiplying a message's number by this scatters the keys over the index, as `uringlog bench` does.
const SCATTER: u64 = 0x9E37_79B9_7F4A_7C15;

pub fn run(dir: &Path, count: u32, segment: u64) -> Result<(), Failure> {
    let store = Store::open(dir, Options::default().segment_size(segment).flush(Flush::None))?;
    let mut body = [0; 1024];
    fastrand::fill(&mut body);
    for at in 0..count {
        let key = format!("{:016x}", u64::from(at).wrapping_mul(SCATTER));
        store.append(Message::new("bench-0", &body).queue(at % QUEUES).tag("load").key(&key))?.wait()?;
    }
    store.flush()?;
    read(&store)?;
    let cached = read(&store)?;
    drop(store);

    let store = Store::open_read_only(dir, Options::default())?;
    for file in fs::read_dir(dir.join("commitlog"))? {
        let input = format!("if={}", file?.path().display());
        Command::new("dd").args([&input, "iflag=nocache", "count=0", "status=none"]).status()?;
    }
    // A virtual machine's host may have taken back free memory. This gives each engine pages that it has not.
    Command::new("dd")
        .args(["if=/dev/zero", "of=/dev/null", "bs=400M", "count=1", "status=none"])
        .status()?;
    println!("{{\"cached\":{cached},\"cold\":{}}}", read(&store)?);
    Ok(())
}

fn read(store: &Store) -> Result<f64, Failure> {
    let (start, mut count) = (Instant::now(), 0);
    for queue in 0..QUEUES {
        let mut reader = store.reader("bench-0", queue, Start::Earliest)?;
        while let found @ 1.. = reader.next_batch(32, 256 << 10)?.len() {
            count += found;
        }
    }
    Ok(count as f64 / start.elapsed().as_secs_f64())
}
