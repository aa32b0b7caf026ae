//! Helper processes: the agent's own executable, started again to do one job.
//!
//! A job gets a process of its own if it must outlive the agent, could hang, or changes something
//! that is process-wide, such as the user or the root directory.

use std::{env, os::unix::process::CommandExt, path::PathBuf, process::Command};

use crate::{files, gpus, pods, self_test, sharing};

/// A helper's job. The program that runs the agent must check [`Helper::called`] before it parses
/// its own arguments.
pub enum Helper {
    /// Forks the shims, each of which supervises one pod.
    Shim,
    /// Becomes the program of an exec session in a pod that runs as host processes.
    EnterPod { folder: PathBuf },
    /// Reads or writes inside a pod's files. The job is JSON.
    Files { job: String },
    /// Exits with 0 if host processes can be given mounts of their own.
    TryMounts,
    /// Makes the agent's calls to NVIDIA's management library, which can hang.
    WatchGpus,
    /// Moves processes' GPU memory to host memory, or back.
    Swap { record: PathBuf },
    /// Puts load on a GPU for the self-test.
    ExerciseGpu { task: PathBuf },
}

impl Helper {
    /// Returns the helper that this process was started as, if any.
    pub fn called() -> Option<Self> {
        let mut args = env::args_os().skip(1);
        match (args.next()?.to_str()?, args.next().map(PathBuf::from)) {
            ("shim", None) => Some(Self::Shim),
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
            Self::Shim => pods::forker::serve()?.map_or(Ok(()), pods::shim::run),
            Self::EnterPod { folder } => pods::enter::run(&folder),
            Self::Files { job } => files::worker::run(&job),
            Self::TryMounts => pods::host_volumes::enter_namespace(),
            Self::WatchGpus => gpus::nvml::serve(),
            Self::Swap { record } => sharing::checkpoint::run(&record),
            Self::ExerciseGpu { task } => self_test::exercise::run(&task),
        }
    }

    /// Returns the command that starts this helper.
    pub(crate) fn command(self) -> Command {
        // Unlike the executable's path, this link still leads to the running program after an
        // upgrade has replaced the file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("allot").current_dir("/");
        match self {
            Self::Shim => command.arg("shim"),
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
