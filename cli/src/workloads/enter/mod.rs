//! The subcommands that connect to a running pod: `exec`, `bash`, `attach`, `port-forward`, `open`
//! and `ssh-proxy`, and also `allot cp`.
//!
//! Nodes open no ports. All of these but `open` ask the cluster for a tunnel to the pod's agent,
//! which the cluster authorizes and records in the history.

mod copy;
mod forward;
mod open;
mod pod;
mod program;
mod ssh;
mod terminal;

use std::process::ExitCode;

use clap::Subcommand;
pub use copy::Copy;
pub use pod::attach_from_start;
use pod::{Pod, shell_command};
use terminal::Streams;

use super::target::Target;
use crate::{output::Output, session::Session};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Run a program in one of a workload's pods, and exit with its exit status
    #[command(after_help = "Example:\n  allot workload exec first -- nvidia-smi")]
    Exec {
        #[command(flatten)]
        pod: Pod,
        /// Forward your standard input to the program
        #[arg(short = 'i', long)]
        stdin: bool,
        /// Give the program a terminal
        #[arg(short, long)]
        tty: bool,
        /// The program and its arguments. They are not passed through a shell
        #[arg(last = true, required = true, value_name = "COMMAND")]
        command: Vec<String>,
    },
    /// Open a shell in one of a workload's pods
    #[command(after_help = "Example:\n  allot workspace bash lab")]
    Bash(Pod),
    /// Connect to a workload's main program. You see its output, and can type to it if it has
    /// --stdin or --tty. Ctrl-P Ctrl-Q detaches from a terminal
    #[command(after_help = "Example:\n  allot workspace attach lab")]
    Attach(Pod),
    /// Forward ports of this machine to a workload's ports
    #[command(
        after_help = "Example:\n  allot workload port-forward first --port 6006 --port 8080:80"
    )]
    PortForward(forward::Forward),
    /// Open a workload's URL in a browser, signed in as you
    #[command(after_help = "Example:\n  allot workspace open lab")]
    Open(open::OpenUrl),
    /// Act as an SSH ProxyCommand, so that ssh, scp, rsync and VS Code can reach a pod. The pod
    /// does not need an SSH server
    #[command(after_help = ssh::EXAMPLE)]
    SshProxy(Pod),
}

impl Verb {
    /// Returns the subcommand's name on the command line.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Exec { .. } => "exec",
            Self::Bash(_) => "bash",
            Self::Attach(_) => "attach",
            Self::PortForward(_) => "port-forward",
            Self::Open(_) => "open",
            Self::SshProxy(_) => "ssh-proxy",
        }
    }

    pub fn workload(&self) -> Target {
        match self {
            Self::Exec { pod, .. } | Self::Bash(pod) | Self::Attach(pod) => pod.workload.clone(),
            Self::PortForward(forward) => forward.pod.workload.clone(),
            Self::Open(open) => open.workload.clone(),
            Self::SshProxy(pod) => ssh::workload_of_host(&pod.workload),
        }
    }

    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        match self {
            Self::Exec { pod, stdin, tty, command } => {
                return pod.exec(session, command, Streams { stdin, tty }).await;
            }
            Self::Bash(pod) => {
                let streams = Streams { stdin: true, tty: terminal::is_present() };
                return pod.exec(session, shell_command(&[]), streams).await;
            }
            Self::Attach(pod) => return pod.attach(session).await,
            Self::PortForward(forward) => forward.run(session).await?,
            Self::Open(open) => open.run(session, output).await?,
            Self::SshProxy(pod) => ssh::serve(session, pod).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
