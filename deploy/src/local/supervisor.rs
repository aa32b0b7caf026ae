//! Runs child processes that are restarted when they exit, and that die with their parent.
//!
//! Each child is started through `allot tether`, which asks the kernel to kill it when the parent
//! dies, and then executes the real program. So even killing `allot up` with SIGKILL leaves no
//! service behind.

use std::{ffi::OsString, io, path::Path, process::Stdio, time::Duration};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    process::{self, Command},
    sync::{oneshot, watch},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use crate::progress::note;

// The delay before a restart doubles with each consecutive crash.
const BASE_RESTART_DELAY: Duration = Duration::from_millis(20);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(2);

/// A child that has run for this long started successfully, so its count of crashes begins again.
const HEALTHY_AFTER: Duration = Duration::from_secs(10);

/// How long a child has between SIGTERM and SIGKILL.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default)]
pub struct Health {
    /// The id of the most recently started process.
    pub pid: u32,
    /// How many times the child has exited since it last ran for [`HEALTHY_AFTER`].
    pub consecutive_crashes: u32,
}

pub struct Child {
    pub name: String,
    pub health: watch::Receiver<Health>,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Child {
    /// Starts supervising a program. This must run on the main thread, because the kernel kills a
    /// tethered child when the thread that started it ends.
    pub fn start(name: &str, program: &Path, arguments: Vec<OsString>) -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("tether").arg(std::process::id().to_string());
        command.arg("--").arg(program).args(arguments);
        // A separate process group keeps Ctrl-C away from the child. Only the parent gets it, and
        // then stops its children in order.
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).kill_on_drop(true);

        let (health_sender, health) = watch::channel(Health::default());
        let (stop, stop_receiver) = oneshot::channel();
        let task = tokio::spawn(supervise(name.to_owned(), command, health_sender, stop_receiver));
        Ok(Self { name: name.to_owned(), health, stop, task })
    }

    /// Stops the children concurrently, and waits for all of them.
    pub async fn stop_all(children: impl IntoIterator<Item = Self>) {
        let mut tasks = Vec::new();
        for child in children {
            child.stop.send(()).ok();
            tasks.push(child.task);
        }
        for task in tasks {
            task.await.ok();
        }
    }
}

async fn supervise(
    name: String,
    mut command: Command,
    health: watch::Sender<Health>,
    mut stop: oneshot::Receiver<()>,
) {
    loop {
        let started = Instant::now();
        let exit = match command.spawn() {
            Ok(mut process) => {
                health.send_modify(|health| health.pid = process.id().unwrap_or_default());
                tokio::select! {
                    exit = process.wait() => exit,
                    _ = &mut stop => return terminate(process).await,
                }
            }
            Err(error) => Err(error),
        };
        let crashes = if started.elapsed() < HEALTHY_AFTER {
            health.borrow().consecutive_crashes + 1
        } else {
            1
        };
        health.send_modify(|health| health.consecutive_crashes = crashes);
        let cause = match exit {
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        };
        note(&format!("{name} ended ({cause}); restarting it"));
        let delay = (BASE_RESTART_DELAY * 2_u32.saturating_pow(crashes)).min(MAX_RESTART_DELAY);
        tokio::select! {
            () = sleep(delay) => {}
            _ = &mut stop => return,
        }
    }
}

async fn terminate(mut process: process::Child) {
    if let Some(pid) = process.id() {
        kill(Pid::from_raw(pid as i32), Signal::SIGTERM).ok();
    }
    if timeout(STOP_TIMEOUT, process.wait()).await.is_err() {
        process.kill().await.ok();
    }
}
