//! Whole clusters of real nodes in one process, on simulated disks, a simulated network and simulated clocks.
//!
//! A seed decides the faults, their order, and how long each lasts. It does not decide how the threads interleave, so
//! neither who leads nor what a file holds when it is hit. The engine has threads of its own and maps its files, which
//! rules out the crates that simulate a whole runtime. So run a seed that has failed several times:
//!
//!     URINGLOG_SEED=7 URINGLOG_FAULTS=2500 cargo test --lib cluster::long_run -- --ignored --nocapture

mod clients;
mod faults;
mod host;
mod network;
mod run;

use super::support::Snapshot;
use run::Run;

fn simulate(size: usize, seed: u64, faults: usize) {
    let mut run = Run::new(&vec![Snapshot::new(); size], seed);
    run.history.push(format!("{size} nodes"));
    run.start_all();
    run.settle();
    let mut made = 0;
    while made < faults {
        made += run.round();
    }
    run.settle();
    println!("seed {seed}: {size} nodes, {made} faults, {} appends acknowledged", run.clients().acknowledged);
}

#[test]
fn three_nodes_keep_their_promise() {
    simulate(3, 1, 120);
}

#[test]
fn five_nodes_keep_their_promise() {
    simulate(5, 2, 60);
}

/// An odd seed has three nodes, and an even one five.
#[test]
#[ignore = "it takes many minutes"]
fn long_run() {
    let number = |name: &str, default: u64| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let seed = number("URINGLOG_SEED", 1);
    simulate(if seed % 2 == 1 { 3 } else { 5 }, seed, number("URINGLOG_FAULTS", 10_000) as usize);
}
