//! Child processes that are restarted when they die, and that die with their parent.

use std::{ffi::OsString, path::PathBuf, process::Stdio, time::Duration};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    process::Command,
    sync::{oneshot, watch},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use crate::output;

const FIRST_RESTART_DELAY: Duration = Duration::from_millis(20);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(2);

/// A child that lives this long was not failing to start.
const HEALTHY_AFTER: Duration = Duration::from_secs(10);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default)]
pub struct Health {
    /// Of the latest process.
    pub pid: u32,
    /// In a row, each soon after its start.
    pub deaths: u32,
}

pub struct Child {
    pub name: String,
    pub health: watch::Receiver<Health>,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Child {
    /// Must run on the main thread: the kernel ties a child's life to the thread that started it.
    pub fn start(name: &str, allot: PathBuf, words: Vec<OsString>) -> Self {
        let (health, (stop, stopped)) = (watch::Sender::new(Health::default()), oneshot::channel());
        let mut command = Command::new(allot);
        command.arg("tether").arg(std::process::id().to_string()).arg("--").args(words);
        // In a group of its own, so that Ctrl-C reaches only the parent, which stops things in order.
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null());
        Self {
            name: name.to_owned(),
            health: health.subscribe(),
            stop,
            task: tokio::spawn(keep_running(name.to_owned(), command, health, stopped)),
        }
    }

    pub async fn stop_all(children: impl IntoIterator<Item = Self>) {
        let asked = children.into_iter().map(|child| {
            child.stop.send(()).ok();
            child.task
        });
        for task in asked.collect::<Vec<_>>() {
            task.await.ok();
        }
    }
}

async fn keep_running(
    name: String,
    mut command: Command,
    health: watch::Sender<Health>,
    mut stop: oneshot::Receiver<()>,
) {
    loop {
        let started = Instant::now();
        let ending = match command.kill_on_drop(true).spawn() {
            Ok(mut child) => {
                let pid = child.id().unwrap_or_default();
                health.send_modify(|health| health.pid = pid);
                tokio::select! {
                    status = child.wait() => status.map_or_else(|error| error.to_string(), |status| status.to_string()),
                    _ = &mut stop => {
                        kill(Pid::from_raw(pid as i32), Signal::SIGTERM).ok();
                        if timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
                            child.kill().await.ok();
                        }
                        return;
                    }
                }
            }
            Err(error) => error.to_string(),
        };
        health.send_modify(|health| {
            health.deaths = if started.elapsed() < HEALTHY_AFTER { health.deaths + 1 } else { 1 }
        });
        output::note(&format!("{name} ended ({ending}); restarting it"));
        let delay =
            (FIRST_RESTART_DELAY * (1 << health.borrow().deaths.min(10))).min(MAX_RESTART_DELAY);
        tokio::select! {
            () = sleep(delay) => {}
            _ = &mut stop => return,
        }
    }
}
