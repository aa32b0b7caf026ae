//! The verbs that reach into a running pod.

mod copy;
mod forward;
mod open;
mod program;
mod ssh;
mod terminal;

use std::process::ExitCode;

use allot_bus_schemas::{Connect, ErrorCode, Open, Passage, Phase, Purpose, Refusal};
use allot_client::tunnel::Tunnel;
use clap::{Args, Subcommand};
pub use copy::Copy;

use super::{
    Target,
    logs::pod_number,
    waiting::{ASK_EVERY, UntilRunning},
};
use crate::{
    objects::At,
    output::{self, Output},
    session::Session,
};

/// Not every image has bash.
const BEST_SHELL: &str = "command -v bash > /dev/null && exec bash \"$@\"; exec sh \"$@\"";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Run a program in one of its pods, and exit with its status
    #[command(after_help = "Example:\n  allot workload exec first -- nvidia-smi")]
    Exec {
        #[command(flatten)]
        pod: Pod,
        /// Pass on your standard input
        #[arg(short = 'i', long)]
        stdin: bool,
        /// Give it a terminal
        #[arg(short, long)]
        tty: bool,
        /// No shell reads them
        #[arg(last = true, required = true, value_name = "COMMAND")]
        words: Vec<String>,
    },
    /// Open a shell in one of its pods
    #[command(after_help = "Example:\n  allot workspace bash lab")]
    Bash(Pod),
    /// See its own program's output, and type to it if it has --stdin or --tty. Ctrl-P Ctrl-Q leaves a terminal
    #[command(after_help = "Example:\n  allot workspace attach lab")]
    Attach(Pod),
    /// Reach its ports at this machine's
    #[command(
        after_help = "Example:\n  allot workload port-forward first --port 6006 --port 8080:80"
    )]
    PortForward(forward::Forward),
    /// Open its URL in a browser, signed in as you
    #[command(after_help = "Example:\n  allot workspace open lab")]
    Open(open::OpenUrl),
    /// Be SSH's ProxyCommand, for ssh, scp, rsync and VS Code. The pod needs no SSH server
    #[command(after_help = ssh::EXAMPLE)]
    SshProxy(Pod),
}

#[derive(Args, Clone)]
pub struct Pod {
    #[command(flatten)]
    workload: Target,
    /// By its name or its number [default: the first that runs]
    #[arg(long, value_parser = pod_number)]
    pod: Option<u32>,
    #[command(flatten)]
    until_running: UntilRunning,
}

impl Pod {
    fn of(workload: Target, pod: Option<u32>) -> Self {
        Self { workload, pod, until_running: UntilRunning::default() }
    }

    async fn tunnel(
        &self,
        session: &Session,
        purpose: Purpose,
        program: &str,
        ports: Vec<u32>,
    ) -> Result<Tunnel, Refusal> {
        self.until_running.wait(session, &self.workload).await?;
        let (Target { name, project }, passage) = (
            self.workload.clone(),
            Passage { purpose: purpose.into(), program: program.to_owned(), ports },
        );
        session
            .client()
            .await?
            .tunnel(Connect {
                project,
                name,
                pod: self.pod,
                passage: Some(passage),
                ..Connect::default()
            })
            .await
    }

    async fn exec(
        &self,
        session: &Session,
        command: Vec<String>,
        stdin: bool,
        tty: bool,
    ) -> anyhow::Result<ExitCode> {
        let tunnel = self
            .tunnel(session, Purpose::Exec, command.first().map_or("", String::as_str), Vec::new())
            .await?;
        terminal::run(&tunnel, Open { command, ..Open::default() }, stdin, tty).await
    }

    async fn attach(&self, session: &Session, from_start: bool) -> anyhow::Result<ExitCode> {
        let tunnel = self.tunnel(session, Purpose::Attach, "", Vec::new()).await?;
        let (stdin, tty) = (tunnel.terms.stdin || tunnel.terms.tty, tunnel.terms.tty);
        if !stdin {
            output::note("allot: it was submitted without --stdin, so you only see its output");
        }
        terminal::run(&tunnel, Open { attach: true, from_start, ..Open::default() }, stdin, tty)
            .await
    }
}

fn in_shell(arguments: &[&str]) -> Vec<String> {
    ["sh", "-c", BEST_SHELL, "sh"].iter().chain(arguments).map(|word| (*word).to_owned()).collect()
}

impl Verb {
    /// Its word, and its workload.
    pub fn subject(&self) -> (&'static str, Target) {
        match self {
            Self::Exec { pod, .. } => ("exec", pod.workload.clone()),
            Self::Bash(pod) => ("bash", pod.workload.clone()),
            Self::Attach(pod) => ("attach", pod.workload.clone()),
            Self::PortForward(forward) => ("port-forward", forward.pod.workload.clone()),
            Self::Open(open) => ("open", open.workload.clone()),
            Self::SshProxy(pod) => ("ssh-proxy", ssh::behind(&pod.workload)),
        }
    }

    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        match self {
            Self::Exec { pod, stdin, tty, words } => pod.exec(session, words, stdin, tty).await,
            Self::Bash(pod) => pod.exec(session, in_shell(&[]), true, terminal::is_present()).await,
            Self::Attach(pod) => pod.attach(session, false).await,
            Self::PortForward(forward) => forward.run(session).await.map(|()| ExitCode::SUCCESS),
            Self::Open(open) => open.run(session, output).await.map(|()| ExitCode::SUCCESS),
            Self::SshProxy(pod) => ssh::serve(session, pod).await.map(|()| ExitCode::SUCCESS),
        }
    }
}

/// `None` if it has ended too soon for that.
pub async fn attach_from_start(
    session: &Session,
    workload: &Target,
) -> anyhow::Result<Option<ExitCode>> {
    let (pod, mut last_code) = (Pod::of(workload.clone(), None), None);
    loop {
        let view = workload.describe(session, At::default()).await?;
        if view.phase().is_finished() {
            return Ok(None);
        }
        if matches!(view.phase(), Phase::Running | Phase::Degraded) {
            match pod.attach(session, true).await {
                Err(error)
                    if error.downcast_ref().map(Refusal::code) == Some(ErrorCode::Conflict) => {}
                outcome => return outcome.map(Some),
            }
        }
        if let Some(reason) = view
            .reason
            .filter(|reason| last_code.replace(reason.code.clone()).as_ref() != Some(&reason.code))
        {
            output::note(&format!("allot: waiting ({}): {}", reason.code, reason.message));
        }
        tokio::time::sleep(ASK_EVERY).await;
    }
}
