//! The jobs that run once a second, and the last save before the server stops.
//!
//! Each job is a task of its own, so that one that waits for the disk does not delay the others.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::discovery::TopicDiscovery;
use super::overtaken::Overtaken;
use super::shared::{ServeResult, Shared};
use super::tasks::{BackgroundTasks, sleep_while_running};
use crate::{Error, ErrorKind, Result};

const PERIOD: Duration = Duration::from_secs(1);

pub fn start(tasks: &mut BackgroundTasks, shared: &Rc<Shared>, stopping: &CancellationToken) {
    let save_positions = async |shared: &Shared| shared.positions.save().await;
    tasks.spawn("saves positions", repeat(shared, stopping, save_positions));

    let follow_jobs = async |shared: &Shared| shared.jobs.round(&shared.positions).await;
    tasks.spawn("follows the work queues", repeat(shared, stopping, follow_jobs));

    let save_topics = async |shared: &Shared| shared.topic_saver.save().await;
    tasks.spawn("saves topics", repeat(shared, stopping, save_topics));

    tasks.spawn("saves leases and members", repeat(shared, stopping, Shared::save_rows));

    let discovery = TopicDiscovery::default();
    let find_topics = async move |shared: &Shared| discovery.run_once(shared).await;
    tasks.spawn("finds new topics", repeat(shared, stopping, find_topics));

    let overtaken = Overtaken::default();
    let watch_groups = async move |shared: &Shared| overtaken.run_once(shared).await;
    tasks.spawn("watches for groups that retention has overtaken", repeat(shared, stopping, watch_groups));

    tasks.spawn("expires leases", repeat(shared, stopping, expire_leases));
    tasks.spawn("checks the store", repeat(shared, stopping, check_store));
    tasks.spawn("follows the accounts", follow_accounts(Rc::clone(shared), stopping.clone()));
}

/// To be called once the tasks and the open requests have ended.
pub async fn save_before_exit(shared: &Shared) -> Result<()> {
    let saved_topics = shared.topic_saver.save().await;
    let saved_positions = shared.positions.save().await;
    // The leases that are left end by themselves.
    let _ = shared.save_rows().await;
    saved_topics.and(saved_positions).map_err(|error| Error::new(ErrorKind::Io, error.to_string()))
}

/// A task that runs `job` once in each period until the server stops, and logs its errors.
fn repeat<Job>(
    shared: &Rc<Shared>,
    stopping: &CancellationToken,
    job: Job,
) -> impl Future<Output = ()> + use<Job>
where
    Job: AsyncFn(&Shared) -> ServeResult<()>,
{
    let shared = Rc::clone(shared);
    let stopping = stopping.clone();
    async move {
        while sleep_while_running(&stopping, PERIOD).await {
            if let Err(error) = job(&shared).await {
                shared.warnings.warn(error);
            }
        }
    }
}

async fn follow_accounts(shared: Rc<Shared>, stopping: CancellationToken) {
    let Some(accounts) = &shared.accounts else { return stopping.cancelled().await };
    while !stopping.is_cancelled() {
        let applied = accounts.get();
        shared.groups.expel_denied();
        stopping.run_until_cancelled(accounts.until(|latest| !Arc::ptr_eq(latest, &applied))).await;
    }
}

async fn expire_leases(shared: &Shared) -> ServeResult<()> {
    shared.locks.remove_expired();
    Ok(())
}

/// Stops the server when the store has failed or has been closed, even if no request comes to find that out.
async fn check_store(shared: &Shared) -> ServeResult<()> {
    if let Err(error) = shared.store.direct().check_writable() {
        shared.store.report(error);
    }
    Ok(())
}
