//! Supervision of the background tasks.
//!
//! Invariant: the server never runs without one of them. A task that panics or ends early stops it with an error.

use std::panic::AssertUnwindSafe;

use anyhow::{Context, Result, anyhow, ensure};
use futures::FutureExt;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

#[derive(Debug)]
pub struct BackgroundTasks {
    running: JoinSet<Result<()>>,
    stopping: CancellationToken,
}

impl BackgroundTasks {
    pub fn new(stopping: CancellationToken) -> Self {
        Self { running: JoinSet::new(), stopping }
    }

    /// Starts a task that must run until the server is stopping. `job` completes the phrase "the task that …".
    pub fn spawn(&mut self, job: &'static str, task: impl Future<Output = ()> + 'static) {
        let stopping = self.stopping.clone();
        self.running.spawn_local(async move {
            let outcome = catch_panic(task).await;
            let was_stopping = stopping.is_cancelled();
            stopping.cancel();
            outcome.with_context(|| format!("the task that {job} failed"))?;
            ensure!(was_stopping, "the task that {job} ended early");
            Ok(())
        });
    }

    /// Waits for all tasks to end, and returns the first failure.
    pub async fn join(self) -> Result<()> {
        self.running.join_all().await.into_iter().collect()
    }
}

/// Runs a future, and turns a panic in it into an error.
pub async fn catch_panic<T>(work: impl Future<Output = T>) -> Result<T> {
    AssertUnwindSafe(work).catch_unwind().await.map_err(|panic| {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or(panic.downcast_ref::<&str>().copied());
        anyhow!("panicked: {}", message.unwrap_or("no message"))
    })
}

#[cfg(test)]
mod tests {
    use tokio::task::LocalSet;

    use super::*;

    /// Runs `task` beside one that ends only when the server stops.
    async fn failure_of(task: impl Future<Output = ()> + 'static) -> String {
        let stopping = CancellationToken::new();
        let supervised = async {
            let mut tasks = BackgroundTasks::new(stopping.clone());
            tasks.spawn("waits", stopping.clone().cancelled_owned());
            tasks.spawn("saves", task);
            tasks.join().await
        };
        format!("{:#}", LocalSet::new().run_until(supervised).await.unwrap_err())
    }

    #[tokio::test]
    async fn a_background_task_that_panics_stops_the_server_with_an_error() {
        let failure = failure_of(async { panic!("on purpose") }).await;
        assert_eq!(failure, "the task that saves failed: panicked: on purpose");
    }

    #[tokio::test]
    async fn a_background_task_that_ends_early_stops_the_server_with_an_error() {
        assert_eq!(failure_of(async {}).await, "the task that saves ended early");
    }
}
