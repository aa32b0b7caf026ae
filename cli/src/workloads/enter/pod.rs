//! Selects a running pod, and opens a tunnel to it.

use std::process::ExitCode;

use allot_bus_schemas::{Connect, ErrorCode, Open, Passage, Phase, Purpose, Refusal};
use allot_client::tunnel::Tunnel;
use clap::Args;

use super::terminal::{self, Streams};
use crate::{
    output,
    session::Session,
    workloads::{
        target::{Target, pod_number},
        waiting::{POLL_INTERVAL, RunningTimeout},
    },
};

/// Runs bash, or sh in an image that has no bash.
const BASH_OR_SH: &str = "command -v bash > /dev/null && exec bash \"$@\"; exec sh \"$@\"";

/// Returns the command that starts the pod's shell with these arguments.
pub fn shell_command(arguments: &[&str]) -> Vec<String> {
    ["sh", "-c", BASH_OR_SH, "sh"].iter().chain(arguments).map(|word| (*word).to_owned()).collect()
}

#[derive(Args, Clone)]
pub struct Pod {
    #[command(flatten)]
    pub workload: Target,
    /// The pod's name or number [default: the first pod that is running]
    #[arg(long, value_parser = pod_number)]
    pod: Option<u32>,
    #[command(flatten)]
    running_timeout: RunningTimeout,
}

impl Pod {
    pub fn new(workload: Target, pod: Option<u32>) -> Self {
        Self { workload, pod, running_timeout: RunningTimeout::default() }
    }

    /// Opens a tunnel. `program` and `ports` say what the tunnel will be used for, and may be
    /// empty.
    pub async fn tunnel(
        &self,
        session: &Session,
        purpose: Purpose,
        program: &str,
        ports: Vec<u32>,
    ) -> Result<Tunnel, Refusal> {
        self.running_timeout.wait(session, &self.workload).await?;
        let connect = Connect {
            project: self.workload.project.clone(),
            name: self.workload.name.clone(),
            pod: self.pod,
            passage: Some(Passage { purpose: purpose.into(), program: program.to_owned(), ports }),
            ..Connect::default()
        };
        session.client().await?.tunnel(connect).await
    }

    pub async fn exec(
        &self,
        session: &Session,
        command: Vec<String>,
        streams: Streams,
    ) -> anyhow::Result<ExitCode> {
        let program = command.first().map_or("", String::as_str);
        let tunnel = self.tunnel(session, Purpose::Exec, program, Vec::new()).await?;
        terminal::run(&tunnel, Open { command, ..Open::default() }, streams).await
    }

    /// Attaches to the pod's main program.
    pub async fn attach(&self, session: &Session) -> anyhow::Result<ExitCode> {
        self.attach_with(session, Open::default()).await
    }

    async fn attach_with(&self, session: &Session, open: Open) -> anyhow::Result<ExitCode> {
        let tunnel = self.tunnel(session, Purpose::Attach, "", Vec::new()).await?;
        let streams =
            Streams { stdin: tunnel.terms.stdin || tunnel.terms.tty, tty: tunnel.terms.tty };
        if !streams.stdin {
            output::note("allot: it was submitted without --stdin, so you only see its output");
        }
        terminal::run(&tunnel, Open { attach: true, ..open }, streams).await
    }
}

/// Waits for a new workload to run, and attaches to it, showing its output from the beginning.
/// Returns `None` if the workload finishes before that is possible.
pub async fn attach_from_start(
    session: &Session,
    workload: &Target,
) -> anyhow::Result<Option<ExitCode>> {
    let pod = Pod::new(workload.clone(), None);
    let mut last_reason_code = None;
    loop {
        let view = workload.fetch(session).await?;
        if view.phase().is_finished() {
            return Ok(None);
        }
        if matches!(view.phase(), Phase::Running | Phase::Degraded) {
            match pod.attach_with(session, Open { from_start: true, ..Open::default() }).await {
                // The pod has stopped since its state was fetched.
                Err(error)
                    if error.downcast_ref().map(Refusal::code) == Some(ErrorCode::Conflict) => {}
                outcome => return outcome.map(Some),
            }
        }
        if let Some(reason) = view.reason
            && last_reason_code.as_ref() != Some(&reason.code)
        {
            output::note(&format!("allot: waiting ({}): {}", reason.code, reason.message));
            last_reason_code = Some(reason.code);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
