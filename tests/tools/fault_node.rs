//! One node under scripts/cluster-faults. It produces while it leads, consumes always, and prints what it learns.
//!
//!     fault-node DIR ID PEERS WRITE-PATH LIFE
//!
//! LIFE counts the starts of all nodes, or is `quiet` for no producers. It stops at the end of its input.
//! Each message has a name as its key. The lines are:
//!
//!     acked NAME QUEUE QUEUE-OFFSET OFFSET STORE-MS    its ticket was acknowledged
//!     read NAME QUEUE QUEUE-OFFSET OFFSET STORE-MS     a consumer got it
//!     timed NAME                                       it was acknowledged as a timed message

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::time::Duration;
use std::{env, process, thread};

use uringlog::replication::{Config, Node};
use uringlog::{ErrorKind, Message, Options, Receipt, Result, Start, Store, WritePath};

const SEGMENT: u64 = 256 << 10;
/// One message waits for this long, which is less than the step of a clock and more than a run takes.
const HOUR_MS: i64 = 3_600_000;
const PAUSE: Duration = Duration::from_millis(3);

fn say(line: String) {
    std::io::stdout().write_all(format!("{line}\n").as_bytes()).unwrap();
}

fn say_acked(name: &str, queue: u32, receipt: Receipt) {
    say(format!(
        "acked {name} {queue} {} {} {}",
        receipt.queue_offset.expect("the message is in its queue"),
        receipt.offset,
        receipt.store_ms
    ));
}

fn body(name: &str) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(crc32fast::hash(name.as_bytes()).into());
    let mut body = vec![0; rng.usize(..1500)];
    rng.fill(&mut body);
    body
}

/// The same producer runs on every node. It begins with a retry of the last number that the store knows.
fn produce_numbered(store: &Store, queue: u32) -> Result<()> {
    let producer = format!("numbered{queue}");
    for sequence in store.last_sequence(&producer)?.unwrap_or(0).. {
        let name = format!("{producer}.{sequence}");
        let body = body(&name);
        let message = Message::new("t", &body).queue(queue).key(&name).numbered(&producer, sequence);
        say_acked(&name, queue, store.append(message)?.wait()?);
        thread::sleep(PAUSE);
    }
    Ok(())
}

/// It has many appends in flight, and some of them are timed.
fn produce_plain(store: &Store, life: &str, count: &mut u64) -> Result<()> {
    // This node's own clock may be wrong, so times are taken from receipts.
    let name = format!("{life}.first.{count}");
    *count += 1;
    let receipt = store.append(Message::new("t", &body(&name)).key(&name))?.wait()?;
    say_acked(&name, 0, receipt);
    let mut last_store_ms = receipt.store_ms;
    if store.stats().waiting < 3 {
        let name = format!("late.{name}");
        let body = body(&name);
        store.append(Message::new("t", &body).key(&name).deliver_at_ms(last_store_ms + HOUR_MS))?.wait()?;
    }
    let mut waiting = VecDeque::new();
    loop {
        *count += 1;
        let (name, queue, is_timed) =
            (format!("{life}.{count}"), (*count % 4) as u32, count.is_multiple_of(50));
        let body = body(&name);
        let mut message = Message::new("t", &body).queue(queue).key(&name);
        if is_timed {
            message = message.deliver_at_ms(last_store_ms + 700);
        }
        waiting.push_back((store.append(message)?, name, queue, is_timed));
        while waiting.len() > 32 || waiting.front().is_some_and(|(ticket, ..)| ticket.is_ready()) {
            let (ticket, name, queue, is_timed) = waiting.pop_front().unwrap();
            let receipt = ticket.wait()?;
            last_store_ms = receipt.store_ms;
            if is_timed { say(format!("timed {name}")) } else { say_acked(&name, queue, receipt) }
        }
        if count.is_multiple_of(4) {
            thread::sleep(PAUSE);
        }
    }
}

fn consume(store: &Store) -> Result<()> {
    for record in store.subscribe("t", Start::Earliest)? {
        let record = match record {
            // Retention has overtaken this node.
            Err(error) if error.kind() == ErrorKind::OutOfRange => continue,
            record => record?,
        };
        let name = record.keys().next().unwrap();
        assert!(record.body() == body(name), "{name} has another body");
        let (queue, queue_offset) = (record.queue(), record.queue_offset());
        say(format!("read {name} {queue} {queue_offset} {} {}", record.offset(), record.store_ms()));
    }
    Ok(())
}

/// Repeats `work` on a thread while it fails in a way that a fault explains. Any other error is the end.
fn keep_at(store: &Store, mut work: impl FnMut(&Store) -> Result<()> + Send + 'static) {
    let store = store.clone();
    thread::spawn(move || {
        while let Err(error) = work(&store) {
            match error.kind() {
                ErrorKind::NotLeader | ErrorKind::OutcomeUnknown => thread::sleep(PAUSE * 5),
                // The first lasts until it is mended, and the second for as long as a disk hangs.
                ErrorKind::Damaged | ErrorKind::SegmentTimeout => thread::sleep(PAUSE * 30),
                ErrorKind::Closed => return,
                _ => panic!("{error}"),
            }
        }
    });
}

fn main() -> Result<()> {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::exit(101);
    }));
    let [_, dir, id, peers, path, life] = <[String; 6]>::try_from(Vec::from_iter(env::args())).unwrap();
    let peers =
        peers.split(',').map(|peer| peer.split_once('=').unwrap()).map(|(id, at)| (id.parse().unwrap(), at));
    let config =
        Config::new(id.parse().unwrap(), peers).insecure(true).election_timeout(Duration::from_millis(200));
    let sizes = Options::default()
        .segment_size(SEGMENT)
        .queue_file_size(20_000)
        .index_slots(5000)
        .index_entries(8000);
    let options = sizes.retention_bytes(12 * SEGMENT).write_path(path.parse::<WritePath>().unwrap());
    let node = Node::start(dir, options, config)?;

    keep_at(node.store(), consume);
    if life != "quiet" {
        (0..3).for_each(|queue| keep_at(node.store(), move |store| produce_numbered(store, queue)));
        let mut count = 0;
        keep_at(node.store(), move |store| produce_plain(store, &life, &mut count));
    }
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
    node.close()
}
