//! What the server does apart from answering requests.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::net::TcpListener;
use uringlog::{Start, Store};

use super::node::Node;
use super::routes::NameServer;
use super::tasks::BackgroundTasks;
use super::topics::TEMPLATE;
use super::{metrics, notify, positions, routes, transactions};

/// How often positions and new topics are saved, leases expire, and the store is checked.
const PERIOD: Duration = Duration::from_secs(1);
/// How long stopping waits for positions to be saved.
const LAST_SAVE: Duration = Duration::from_secs(10);

pub fn start(node: &Rc<Node>, tasks: &mut BackgroundTasks, scrapes: Option<TcpListener>) -> Result<()> {
    tasks.spawn("saves positions", keep_saving_positions(Rc::clone(node)));
    tasks.spawn("saves topics", keep_saving_topics(Rc::clone(node)));
    tasks.spawn("expires leases", keep_expiring_leases(Rc::clone(node)));
    tasks.spawn("checks the store", keep_checking_store(Rc::clone(node)));
    tasks.spawn("notifies consumers", notify::keep_notifying(Rc::clone(node)));
    tasks.spawn("checks transactions", transactions::keep_asking(Rc::clone(node)));
    if let Some(scrapes) = scrapes {
        tasks.spawn("serves metrics", metrics::serve(Rc::clone(node), scrapes));
    }
    for address in &node.args.namesrv {
        let name_server = NameServer::new(address)?;
        tasks.spawn("registers with a NameServer", routes::keep_registered(Rc::clone(node), name_server));
    }
    Ok(())
}

/// To be called once the tasks and the connections have ended.
pub async fn save_before_exit(node: &Node) -> Result<()> {
    let began = Instant::now();
    let saved_topics = node.topics.save().await;
    let saved_positions = positions::save(node, || began.elapsed() < LAST_SAVE).await;
    saved_topics.and(saved_positions).map_err(|refusal| anyhow!(refusal.remark))?;
    if let unsaved @ 1.. = node.positions.unsaved() {
        tracing::warn!(
            "{unsaved} positions were not saved in time; their groups will get some messages again"
        );
    }
    Ok(())
}

async fn keep_saving_positions(node: Rc<Node>) {
    while node.pause(PERIOD).await {
        if let Err(refusal) = positions::save(&node, || !node.stopping.is_cancelled()).await {
            node.warn(refusal.remark);
        }
    }
}

async fn keep_saving_topics(node: Rc<Node>) {
    while node.pause(PERIOD).await {
        if let Err(refusal) = node.topics.save().await {
            node.warn(refusal.remark);
        }
    }
}

async fn keep_expiring_leases(node: Rc<Node>) {
    while node.pause(PERIOD).await {
        node.locks.expire();
    }
}

/// Stops the server when the store has failed, even if no request comes to find that out.
async fn keep_checking_store(node: Rc<Node>) {
    while node.pause(PERIOD).await {
        // `on_store` acts on the error.
        let _ = node.on_store(&node.pools.reads, check_store).await;
    }
}

/// A reader that would wait is told if the store has failed. Nobody can write to this topic.
fn check_store(store: &Store) -> uringlog::Result<()> {
    let mut reader = store.reader(TEMPLATE, 0, Start::Latest)?;
    reader.next_timeout(Duration::ZERO).map(drop)
}
