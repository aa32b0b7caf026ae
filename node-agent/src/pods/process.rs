//! A pod as processes of the host, beneath their shepherd.

use std::{
    io::{PipeWriter, Read},
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use nix::{
    errno::Errno,
    sys::{
        prctl,
        signal::{Signal, kill},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};
use tokio::{
    signal::unix::{self, SignalKind},
    time::{Instant, sleep_until},
};

use super::{
    enter::Complaint,
    folder::Exit,
    network, readiness, secrets,
    shepherd::{Ending, Pod},
    tree,
};
use crate::Helper;

/// Killing is repeated, since a process can fork between being found and being killed.
const KILL_AGAIN: Duration = Duration::from_millis(10);

pub async fn run(pod: &Arc<Pod>, sink: &PipeWriter, stops: unix::Signal) -> anyhow::Result<Exit> {
    let launch = &pod.launch;
    if let Some(cgroup) = &launch.cgroup {
        cgroup
            .limit(&launch.limits())
            .and_then(|()| cgroup.deny(&launch.denied_devices))
            .context("cannot confine it")?;
    }
    network::attach(&pod.folder, launch, None).await?;

    prctl::set_child_subreaper(true)?;
    let children = unix::signal(SignalKind::child())?;
    let main = start(pod, sink)?;
    pod.note(|state| state.started = true);
    readiness::probe(pod, network::namespace(launch));
    let mut ending = watch(main, pod.grace(), children, stops).await;
    ending.out_of_memory = launch.cgroup.as_ref().is_some_and(|cgroup| cgroup.ran_out_of_memory());
    Ok(ending.into_exit(launch))
}

/// The helper confines itself and becomes the program. Its standard input is a socket, on which it gets the secrets, and says why if it cannot.
fn start(pod: &Pod, sink: &PipeWriter) -> anyhow::Result<Pid> {
    let (mut complaints, complain) = UnixStream::pair()?;
    let mut command = Helper::EnterPod { folder: pod.folder.path().to_owned() }.command();
    // In a group of its own, or a script's `kill 0` would reach the shepherd.
    command
        .env_clear()
        .process_group(0)
        .stdin(OwnedFd::from(complain))
        .stdout(sink.try_clone()?)
        .stderr(sink.try_clone()?);
    let mut child = command.spawn()?;
    drop(command);
    secrets::send(&complaints, &pod.secrets)?;
    let mut said = Vec::new();
    if complaints.read_to_end(&mut said)? == 0 {
        return Ok(Pid::from_raw(child.id().cast_signed()));
    }
    child.wait()?;
    Err(serde_json::from_slice::<Complaint>(&said)?.into())
}

/// Returns once no process is left.
async fn watch(main: Pid, grace: Duration, mut children: unix::Signal, mut stops: unix::Signal) -> Ending {
    let (mut end, mut kill_at, mut stop_asked) = (None, None, false);
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Err(Errno::ECHILD) => return end.unwrap_or_else(|| ending(None, true)),
            Ok(WaitStatus::StillAlive) => {}
            // The status of a process that a real-time signal ended comes as an error, without its id.
            status
                if end.is_none()
                    && status.map_or_else(|_| kill(main, None).is_err(), |status| status.pid() == Some(main)) =>
            {
                end = Some(ending(status.ok(), kill_at.is_some()));
                // What it leaves behind has the rest of the grace period if there is one, and otherwise none.
                kill_at.get_or_insert_with(Instant::now);
                continue;
            }
            Ok(_) | Err(_) => continue,
        }
        // Only after reaping, so that a program which had already ended is not taken for one that was stopped.
        if stop_asked && kill_at.is_none() {
            tree::signal_descendants(main, Signal::SIGTERM);
            kill_at = Some(Instant::now() + grace);
        }
        tokio::select! {
            _ = children.recv() => {}
            _ = stops.recv() => stop_asked = true,
            () = sleep_until(kill_at.unwrap_or_else(Instant::now)), if kill_at.is_some() => {
                tree::signal_descendants(main, Signal::SIGKILL);
                kill_at = Some(Instant::now() + KILL_AGAIN);
            }
        }
    }
}

fn ending(status: Option<WaitStatus>, stopped: bool) -> Ending {
    let (exit_code, message) = match status {
        Some(WaitStatus::Exited(_, code)) => (code, String::new()),
        Some(WaitStatus::Signaled(_, signal, _)) => (128 + signal as i32, format!("ended by {signal}")),
        _ => (255, "ended by a real-time signal".to_owned()),
    };
    Ending { exit_code, message, stopped, out_of_memory: false }
}
