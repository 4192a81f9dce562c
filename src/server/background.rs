//! The jobs that run once a second, and the last save before the server stops.
//!
//! Each job is a task of its own, so that one that waits for the disk does not delay the others.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::discovery::TopicDiscovery;
use super::state::{State, StateResult};
use super::tasks::{BackgroundTasks, sleep_while_running};
use crate::{Error, ErrorKind, Result};

const PERIOD: Duration = Duration::from_secs(1);

pub fn start(tasks: &mut BackgroundTasks, state: &Rc<State>, stopping: &CancellationToken) {
    let save_positions = async |state: &State| state.positions.save().await;
    tasks.spawn("saves positions", repeat(state, stopping, save_positions));

    let save_topics = async |state: &State| state.topic_saver.save().await;
    tasks.spawn("saves topics", repeat(state, stopping, save_topics));

    let discovery = TopicDiscovery::default();
    let find_topics = async move |state: &State| discovery.run_once(state).await;
    tasks.spawn("finds new topics", repeat(state, stopping, find_topics));

    tasks.spawn("expires leases", repeat(state, stopping, expire_leases));
    tasks.spawn("checks the store", repeat(state, stopping, check_store));
    tasks.spawn("follows the accounts", follow_accounts(Rc::clone(state), stopping.clone()));
}

/// To be called once the tasks and the connections have ended.
pub async fn save_before_exit(state: &State) -> Result<()> {
    let saved_topics = state.topic_saver.save().await;
    let saved_positions = state.positions.save().await;
    saved_topics.and(saved_positions).map_err(|error| Error::new(ErrorKind::Io, error.to_string()))
}

/// A task that runs `job` once in each period until the server stops, and logs its errors.
fn repeat<Job>(
    state: &Rc<State>,
    stopping: &CancellationToken,
    job: Job,
) -> impl Future<Output = ()> + use<Job>
where
    Job: AsyncFn(&State) -> StateResult<()>,
{
    let state = Rc::clone(state);
    let stopping = stopping.clone();
    async move {
        while sleep_while_running(&stopping, PERIOD).await {
            if let Err(error) = job(&state).await {
                state.warnings.warn(error);
            }
        }
    }
}

async fn follow_accounts(state: Rc<State>, stopping: CancellationToken) {
    let Some(accounts) = &state.accounts else { return stopping.cancelled().await };
    while !stopping.is_cancelled() {
        let applied = accounts.get();
        state.groups.expel_denied();
        stopping.run_until_cancelled(accounts.until(|latest| !Arc::ptr_eq(latest, &applied))).await;
    }
}

async fn expire_leases(state: &State) -> StateResult<()> {
    state.locks.remove_expired();
    Ok(())
}

/// Stops the server when the store has failed or has been closed, even if no request comes to find that out.
async fn check_store(state: &State) -> StateResult<()> {
    if let Err(error) = state.store.direct().check_writable() {
        state.store.report(error);
    }
    Ok(())
}
