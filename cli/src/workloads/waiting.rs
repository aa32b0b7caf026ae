//! The waits that a script can bound: for the cluster to take a submission, and for a workload to run.

use std::time::Duration;

use allot_bus_schemas::{ActionResult, Phase, Refusal, Word, action, limits::COMMAND_MEMORY_MS};
use clap::Args;
use tokio::time::{Instant, sleep, timeout};

use super::Target;
use crate::{arguments::lifetime, objects::At, session::Session};

pub const ASK_EVERY: Duration = Duration::from_millis(100);

/// Well within the time for which the cluster knows a repeated command.
const MAX_SUBMISSION_SECONDS: u32 = (COMMAND_MEMORY_MS / 1000 * 2 / 3) as u32;

#[derive(Args)]
pub struct UntilTaken {
    /// Keep trying for this long, and no longer, if the cluster is down or busy
    #[arg(long, value_name = "DURATION", value_parser = submission_seconds, conflicts_with = "dry_run")]
    wait_for_submit: Option<u32>,
}

fn submission_seconds(text: &str) -> Result<u32, String> {
    let seconds = Some(lifetime(text)?).filter(|seconds| *seconds <= MAX_SUBMISSION_SECONDS);
    seconds.ok_or_else(|| format!("give at most {}m", MAX_SUBMISSION_SECONDS / 60))
}

impl UntilTaken {
    /// It must be the session's first command. Every try has the same id, so it takes effect once.
    pub async fn send(
        &self,
        session: &Session,
        action: action::Kind,
    ) -> Result<Vec<ActionResult>, Refusal> {
        let Some(seconds) = self.wait_for_submit else { return session.send([action]).await };
        let id = session.first_id();
        let tries = async {
            let mut outcome = session.send([action.clone()]).await;
            while outcome.as_ref().is_err_and(Refusal::is_transient) {
                sleep(ASK_EVERY).await;
                outcome =
                    Session::new(Some(id), session.stated_cluster()).send([action.clone()]).await;
            }
            outcome
        };
        timeout(Duration::from_secs(seconds.into()), tries).await.unwrap_or_else(|_| {
            Err(Refusal::unavailable(format!(
                "the cluster has not confirmed it within {seconds} s; check that it is up, and add `--command-id {id}` to repeat it safely"
            )))
        })
    }
}

#[derive(Args, Clone, Copy, Default)]
pub struct UntilRunning {
    /// Wait this long for it to run, and fail if it does not. It is not withdrawn
    #[arg(long, value_name = "DURATION", value_parser = lifetime)]
    pod_running_timeout: Option<u32>,
}

impl UntilRunning {
    /// One that has run and ended has done so too.
    pub async fn wait(self, session: &Session, workload: &Target) -> Result<(), Refusal> {
        let Some(seconds) = self.pod_running_timeout else { return Ok(()) };
        let deadline = Instant::now() + Duration::from_secs(seconds.into());
        loop {
            let view = workload.describe(session, At::default()).await?;
            let problem = match view.phase() {
                Phase::Running | Phase::Degraded | Phase::Completed => return Ok(()),
                Phase::Failed if view.first_started_at.is_some() => return Ok(()),
                Phase::Failed => "failed before it ran".to_owned(),
                phase if Instant::now() >= deadline => {
                    format!("is still {} after {seconds} s", phase.word())
                }
                _ => {
                    sleep(ASK_EVERY).await;
                    continue;
                }
            };
            let reason = view
                .reason
                .map(|own| format!(" ({}: {})", own.code, own.message))
                .unwrap_or_default();
            return Err(Refusal::conflict(format!(
                "{}/{} {problem}{reason}; `allot workload why` says what would help, and `allot workload delete` withdraws it",
                view.project, view.name
            )));
        }
    }
}
