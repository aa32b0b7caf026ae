//! The agent's side of a run: following its shim to the end, and cleaning up if there is none.

use std::{fs::File, io, os::fd::OwnedFd, process::Stdio, time::Duration};

use allot_bus_schemas::{PodEnd, PodSecrets, PodStatus};
use nix::sys::signal::{Signal, kill};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    process::Command,
    sync::{Notify, oneshot},
    time::sleep,
};

use super::{
    folder::{Exit, Folder},
    hook, release, secrets, tree,
};
use crate::Helper;

/// A shim that the agent did not start has no socket to it, so it is polled.
const POLL_ADOPTED: Duration = Duration::from_millis(200);
const POLL_BRIEFLY: Duration = Duration::from_millis(10);

/// Each change of status is an event. After this many, a pod has one in each pause.
const PROMPT_CHANGES: u32 = 12;
const PAUSE_BETWEEN_CHANGES: Duration = Duration::from_secs(30);

pub enum Progress {
    Stands { started: bool, status: PodStatus },
    Ended(PodEnd),
}

/// Its socket, on which it writes a byte at each change of its state.
pub struct Shim(UnixStream);

/// Starts the shim of a run, and sends it the pod's secrets.
///
/// The shim's standard input is the folder's `lock`, so the lock is held from before the shim
/// exists until it is gone. Its standard output is a socket to the agent. The secrets go over that
/// socket, so that they are never on disk or on a command line.
pub async fn spawn(folder: &Folder, lock: File, secrets: &PodSecrets) -> io::Result<Shim> {
    let (agent_end, shim_end) = std::os::unix::net::UnixStream::pair()?;
    agent_end.set_nonblocking(true)?;
    let mut socket = UnixStream::from_std(agent_end)?;

    // The command is dropped with this statement, which closes the agent's copies of the lock and
    // of the shim's end of the socket.
    let mut child = Command::from(Helper::Shim { folder: folder.path().to_owned() }.command())
        .env_remove("ALLOT_JOIN_TOKEN")
        .stdin(lock)
        .stdout(OwnedFd::from(shim_end))
        .stderr(Stdio::null())
        .spawn()?;
    // The wait only prevents a zombie. The shim records how the pod ended in the folder.
    tokio::spawn(async move { child.wait().await });

    socket.write_all(&secrets::framed(secrets)).await?;
    socket.shutdown().await?;
    Ok(Shim(socket))
}

/// Tells how the run stands until it has ended, but not the end. `noted` is notified when the agent has recorded something.
pub async fn see_through(
    folder: &Folder,
    mut shim: Option<Shim>,
    stop: oneshot::Receiver<()>,
    noted: &Notify,
    tell: &impl Fn(Progress),
) -> PodEnd {
    let watched = shim.is_some() || folder.is_tended();
    let changed = Notify::new();
    tokio::select! {
        () = outlive(folder, shim.as_mut(), &changed) => {}
        () = relay_status(folder, [&changed, noted], tell) => {}
        () = relay_stop(folder, stop) => {}
    }
    let exit = match folder.exit() {
        Some(exit) => exit,
        None => clean_up_after_shim(folder, watched).await,
    };
    tell(Progress::Stands { started: exit.started, status: status_of(folder).1 });
    exit.end
}

fn status_of(folder: &Folder) -> (bool, PodStatus) {
    let mut state = folder.state();
    state.status.notice = state
        .status
        .notice
        .or(folder.kill().map(|(why, _)| why))
        .or(state.lacks_hook.then(hook::notice_of_lack));
    state.status.idle = folder.is_idle();
    (state.started, state.status)
}

/// Returns once the shim is gone.
async fn outlive(folder: &Folder, shim: Option<&mut Shim>, changed: &Notify) {
    if let Some(Shim(socket)) = shim {
        while socket.read_u8().await.is_ok() {
            changed.notify_one();
        }
        // Its lock may last an instant longer than its socket.
        if folder.exit().is_some() {
            return;
        }
    }
    while folder.is_tended() {
        changed.notify_one();
        sleep(POLL_ADOPTED).await;
    }
}

/// Never returns.
async fn relay_status(folder: &Folder, [changed, noted]: [&Notify; 2], tell: &impl Fn(Progress)) {
    let (mut told, mut changes) = (Default::default(), 0);
    loop {
        tokio::select! {
            () = changed.notified() => {}
            () = noted.notified() => {}
        }
        let now = status_of(folder);
        if now != told {
            (told, changes) = (now.clone(), changes + 1);
            tell(Progress::Stands { started: now.0, status: now.1 });
            if changes >= PROMPT_CHANGES {
                sleep(PAUSE_BETWEEN_CHANGES).await;
            }
        }
    }
}

/// Never returns. The shim keeps the time of the grace period, so that it runs out even without an agent.
async fn relay_stop(folder: &Folder, stop: oneshot::Receiver<()>) {
    if stop.await.is_ok() {
        while folder.is_tended() {
            if let Some(shim) = folder.shim() {
                kill(shim, Signal::SIGTERM).ok();
                break;
            }
            sleep(POLL_BRIEFLY).await;
        }
    }
    std::future::pending().await
}

/// The shim was killed, the machine restarted, or the run never began. No process of it may keep a GPU.
///
/// The shim's id is that of the run's session, but unless it was `watched` until just now it may be another's by now.
async fn clean_up_after_shim(folder: &Folder, watched: bool) -> Exit {
    if let Ok(launch) = folder.launch() {
        // These include the engine's and the plugins' processes that were at work for it.
        while tree::kill_orphans(&launch.mark(), folder.shim().filter(|_| watched)) > 0 {
            sleep(POLL_BRIEFLY).await;
        }
        release(folder, &launch)
            .await
            .unwrap_or_else(|error| tracing::warn!("{}: {error:#}", launch.pod_name()));
    }
    let exit = Exit::interrupted(folder.state().started);
    folder.record_exit(&exit).ok();
    exit
}
