//! Whole clusters of real nodes in one process, on simulated disks, a simulated network and simulated clocks.
//!
//! A seed decides the faults, their order, and how long each lasts. It does not decide how the threads interleave, so
//! neither who leads nor what a file holds when it is hit. The engine has threads of its own and maps its files, which
//! rules out the crates that simulate a whole runtime. So run a seed that has failed several times. An odd one has three
//! nodes, and an even one five.
//!
//! ```sh
//! URINGLOG_SEED=7 URINGLOG_FAULTS=2500 cargo test --lib cluster::long_run -- --ignored --nocapture
//! ```

mod clients;
mod faults;
mod host;
mod network;
mod run;
mod workers;

use super::support::Snapshot;
use run::Run;

fn simulate(size: usize, seed: u64, faults: usize) {
    let mut run = Run::new(&vec![Snapshot::new(); size], seed);
    run.history.push(format!("seed {seed}"));
    run.start_all();
    run.settle();
    let (mut made, mut rounds) = (0, 0);
    while made < faults {
        made += run.round(rounds);
        rounds += 1;
    }
    run.settle();
    run.wait_for("the jobs are done", |run| run.clients().workers.finish().then_some(()));
    let clients = run.clients();
    let (appends, jobs) = (clients.acknowledged, clients.workers.confirmed());
    assert!(jobs > 0);
    println!("seed {seed}: {size} nodes, {made} faults, {appends} appends and {jobs} jobs acknowledged");
}

#[test]
fn three_nodes_keep_their_promise() {
    simulate(3, 1, 100);
}

#[test]
fn five_nodes_keep_their_promise() {
    simulate(5, 2, 60);
}

/// Clusters mostly wait, so the faults are shared among four, or among those of `URINGLOG_SEED`.
#[test]
#[ignore = "it takes ten minutes"]
fn long_run() {
    let numbers = |name: &str, default: &str| -> Vec<u64> {
        let text = std::env::var(name).unwrap_or(default.into());
        text.split(',').map(|number| number.parse().unwrap()).collect()
    };
    let seeds = numbers("URINGLOG_SEED", "1,3,5,6");
    let faults = numbers("URINGLOG_FAULTS", "10000")[0] as usize / seeds.len();
    std::thread::scope(|scope| {
        for seed in seeds {
            scope.spawn(move || simulate(if seed % 2 == 1 { 3 } else { 5 }, seed, faults));
        }
    });
}
