//! The timeouts that a script can set: for the cluster to accept a submission, and for a workload
//! to start running.

use std::time::Duration;

use allot_bus_schemas::{ActionResult, Phase, Refusal, Word, action, limits::COMMAND_MEMORY_MS};
use clap::Args;
use tokio::time::{Instant, sleep, timeout};

use super::target::Target;
use crate::{parsers::positive_seconds, session::Session};

pub const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Retrying is safe only while the cluster remembers the command's id. The longest timeout is two
/// thirds of that time, to leave a margin.
const MAX_SUBMISSION_SECONDS: u32 = (COMMAND_MEMORY_MS / 1000 * 2 / 3) as u32;

#[derive(Args)]
pub struct SubmitTimeout {
    /// If the cluster is down or busy, keep retrying the submission for up to this long, such as 2m
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = submission_seconds,
        conflicts_with = "dry_run"
    )]
    wait_for_submit: Option<u32>,
}

fn submission_seconds(text: &str) -> Result<u32, String> {
    let seconds = positive_seconds(text)?;
    if seconds > MAX_SUBMISSION_SECONDS {
        return Err(format!("give at most {}m", MAX_SUBMISSION_SECONDS / 60));
    }
    Ok(seconds)
}

impl SubmitTimeout {
    /// Sends the action, which must be the session's first command. Each retry uses a new session
    /// with the same command id, so the action takes effect at most once.
    pub async fn send(
        &self,
        session: &Session,
        action: action::Kind,
    ) -> Result<Vec<ActionResult>, Refusal> {
        let Some(seconds) = self.wait_for_submit else { return session.send([action]).await };
        let id = session.first_command_id();
        let tries = async {
            let mut outcome = session.send([action.clone()]).await;
            while outcome.as_ref().is_err_and(Refusal::is_transient) {
                sleep(POLL_INTERVAL).await;
                outcome = Session::new(Some(id), session.specified_cluster())
                    .send([action.clone()])
                    .await;
            }
            outcome
        };
        timeout(Duration::from_secs(seconds.into()), tries).await.unwrap_or_else(|_| {
            Err(Refusal::unavailable(format!(
                "the cluster has not confirmed it within {seconds} s; check that it is up, and \
                 add `--command-id {id}` to repeat it safely"
            )))
        })
    }
}

#[derive(Args, Clone, Copy, Default)]
pub struct RunningTimeout {
    /// Wait up to this long, such as 5m, for the workload to run, and fail if it does not. The
    /// workload stays in the queue
    #[arg(long, value_name = "DURATION", value_parser = positive_seconds)]
    pod_running_timeout: Option<u32>,
}

impl RunningTimeout {
    pub fn is_given(&self) -> bool {
        self.pod_running_timeout.is_some()
    }

    /// Returns once the workload is running, or has run and finished.
    pub async fn wait(&self, session: &Session, workload: &Target) -> Result<(), Refusal> {
        let Some(seconds) = self.pod_running_timeout else { return Ok(()) };
        let deadline = Instant::now() + Duration::from_secs(seconds.into());
        loop {
            let view = workload.fetch(session).await?;
            let problem = match view.phase() {
                Phase::Running | Phase::Degraded | Phase::Completed => return Ok(()),
                Phase::Failed if view.first_started_at.is_some() => return Ok(()),
                Phase::Failed => "failed before it ran".to_owned(),
                phase if Instant::now() >= deadline => {
                    format!("is still {} after {seconds} s", phase.word())
                }
                _ => {
                    sleep(POLL_INTERVAL).await;
                    continue;
                }
            };
            let reason = match &view.reason {
                Some(reason) => format!(" ({}: {})", reason.code, reason.message),
                None => String::new(),
            };
            return Err(Refusal::conflict(format!(
                "{}/{} {problem}{reason}; `allot workload why` says what would help, and `allot \
                 workload delete` withdraws it",
                view.project, view.name
            )));
        }
    }
}
