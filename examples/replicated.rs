//! Three nodes, of which the leader is lost. Run it with `cargo run --example replicated`.
//!
//! Each node would be on a machine of its own.

use std::error::Error;
use std::time::Duration;

use uringlog::replication::{Config, Node};
use uringlog::{ErrorKind, Message, Options, Receipt, Start};

const PEERS: [(u64, &str); 3] = [(1, "127.0.9.1:10920"), (2, "127.0.9.2:10920"), (3, "127.0.9.3:10920")];

/// Tries each node until one has it acknowledged. The number makes sure that it is stored once.
fn send(nodes: &[Node], order: u64) -> uringlog::Result<Receipt> {
    let message = Message::new("orders", "two coffees").numbered("till-1", order);
    loop {
        for node in nodes {
            node.wait_for_leader(Duration::from_secs(30))?;
            match node.store().append(message.clone()).and_then(|ticket| ticket.wait()) {
                Err(error) if matches!(error.kind(), ErrorKind::NotLeader | ErrorKind::OutcomeUnknown) => {}
                outcome => return outcome,
            }
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    let start =
        |id: u64| Node::start(dir.path().join(id.to_string()), Options::default(), Config::new(id, PEERS));
    let mut nodes = vec![start(1)?, start(2)?, start(3)?];
    send(&nodes, 1)?;

    let leader = nodes[0].wait_for_leader(Duration::from_secs(30))?;
    nodes.remove(leader as usize - 1).close()?;
    send(&nodes, 2)?;

    let orders = nodes[0].store().subscribe("orders", Start::Earliest)?;
    let count = orders.into_iter().take(2).collect::<Result<Vec<_>, _>>()?.len();
    println!("node {} has read {count} orders", nodes[0].status().node);
    Ok(nodes.iter().try_for_each(Node::close)?)
}
