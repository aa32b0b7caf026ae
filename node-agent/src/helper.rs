//! The agent's own program, run again for one job.

use std::{os::unix::process::CommandExt, path::PathBuf, process::Command};

use crate::{gpus, pods};

/// The program that runs the agent must have these among its subcommands.
#[derive(clap::Subcommand)]
pub enum Helper {
    #[command(hide = true)]
    Shepherd { folder: PathBuf },
    #[command(hide = true)]
    EnterPod { folder: PathBuf },
    #[command(hide = true)]
    WatchGpus,
}

impl Helper {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Shepherd { folder } => pods::shepherd::run(&folder),
            Self::EnterPod { folder } => pods::enter::run(&folder),
            Self::WatchGpus => gpus::nvml::serve(),
        }
    }

    pub(crate) fn command(self) -> Command {
        // Unlike its path, this is still the running program after an upgrade has replaced the file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("allot").current_dir("/");
        match self {
            Self::Shepherd { folder } => command.arg("shepherd").arg(folder),
            Self::EnterPod { folder } => command.arg("enter-pod").arg(folder),
            Self::WatchGpus => command.arg("watch-gpus"),
        };
        command
    }
}
