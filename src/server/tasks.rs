//! Supervision of the background tasks.
//!
//! Invariant: the server never runs without one of them. A task that panics or ends early stops it with an error.

use std::time::Duration;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::net::catch_panic;
use crate::{Error, ErrorKind, Result};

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
            let problem = match outcome {
                Ok(()) if was_stopping => return Ok(()),
                Ok(()) => "ended early".to_owned(),
                Err(panic) => format!("failed: {panic}"),
            };
            Err(Error::new(ErrorKind::Failed, format!("the task that {job} {problem}")))
        });
    }

    /// Waits for all tasks to end, and returns the first failure.
    pub async fn join(self) -> Result<()> {
        self.running.join_all().await.into_iter().collect()
    }
}

/// Sleeps and returns true. If the server is stopping, it returns false at once.
pub async fn sleep_while_running(stopping: &CancellationToken, time: Duration) -> bool {
    stopping.run_until_cancelled(tokio::time::sleep(time)).await.is_some()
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
