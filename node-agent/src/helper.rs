//! The agent's own program, run again for one job.

use std::{env, os::unix::process::CommandExt, path::PathBuf, process::Command};

use crate::{files, gpus, pods, self_test, sharing};

/// The program that runs the agent must ask [`Helper::called`] before it reads its own arguments.
pub enum Helper {
    /// Supervises the pod whose records are in this folder.
    Shim {
        folder: PathBuf,
    },
    EnterPod {
        folder: PathBuf,
    },
    /// Reads or writes inside a pod's files. The job is JSON.
    Files {
        job: String,
    },
    /// Exits with 0 if host processes can be given mounts of their own.
    TryMounts,
    WatchGpus,
    Swap {
        record: PathBuf,
    },
    ExerciseGpu {
        task: PathBuf,
    },
}

impl Helper {
    /// The one that this process was started as.
    pub fn called() -> Option<Self> {
        let mut words = env::args_os().skip(1);
        match (words.next()?.to_str()?, words.next().map(PathBuf::from)) {
            ("shim", Some(folder)) => Some(Self::Shim { folder }),
            ("enter-pod", Some(folder)) => Some(Self::EnterPod { folder }),
            ("work-on-files", Some(job)) => Some(Self::Files { job: job.to_str()?.to_owned() }),
            ("try-mounts", None) => Some(Self::TryMounts),
            ("watch-gpus", None) => Some(Self::WatchGpus),
            ("swap-gpu-memory", Some(record)) => Some(Self::Swap { record }),
            ("exercise-gpu", Some(task)) => Some(Self::ExerciseGpu { task }),
            _ => None,
        }
    }

    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Shim { folder } => pods::shim::run(pods::folder::Folder::at(&folder)),
            Self::EnterPod { folder } => pods::enter::run(&folder),
            Self::Files { job } => files::worker::run(&job),
            Self::TryMounts => pods::host_volumes::enter_namespace(),
            Self::WatchGpus => gpus::nvml::serve(),
            Self::Swap { record } => sharing::checkpoint::run(&record),
            Self::ExerciseGpu { task } => self_test::exercise::run(&task),
        }
    }

    pub(crate) fn command(self) -> Command {
        // Unlike its path, this is still the running program after an upgrade has replaced the file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("allot").current_dir("/");
        match self {
            Self::Shim { folder } => command.arg("shim").arg(folder),
            Self::EnterPod { folder } => command.arg("enter-pod").arg(folder),
            Self::Files { job } => command.arg("work-on-files").arg(job),
            Self::TryMounts => command.arg("try-mounts"),
            Self::WatchGpus => command.arg("watch-gpus"),
            Self::Swap { record } => command.arg("swap-gpu-memory").arg(record),
            Self::ExerciseGpu { task } => command.arg("exercise-gpu").arg(task),
        };
        command
    }
}
