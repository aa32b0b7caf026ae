//! The agent's side of a run: starting its shim, following the shim to its end, and cleaning up if
//! the shim died without recording an exit.
//!
//! All facts come from the run's folder. A shim that this agent started also has a socket to it,
//! which only says when to read the folder again. A shim that was *adopted* from an earlier agent
//! has no such socket, so its folder is polled.

use std::{fs::File, io, time::Duration};

use allot_bus_schemas::{PodEnd, PodSecrets, PodStatus};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    sync::{Notify, oneshot},
    time::sleep,
};

use super::{
    folder::{Exit, Folder},
    forker::Forker,
    hook, release, secrets, tree,
};

/// How often the folder of an adopted shim is read.
const ADOPTED_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// How often the agent checks for something that should take only a moment.
const SHORT_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Each change of a pod's status becomes an event in the log. So that a flapping pod cannot flood
/// the log, only this many changes are reported at once, and later ones at intervals.
const MAX_UNTHROTTLED_CHANGES: u32 = 12;
const THROTTLED_CHANGE_INTERVAL: Duration = Duration::from_secs(30);

pub enum Progress {
    /// The run's current status.
    Status {
        started: bool,
        status: PodStatus,
    },
    Ended(PodEnd),
}

/// The socket to a shim, on which the shim writes a byte at each change of its state.
pub struct Shim(UnixStream);

/// Starts the shim of a run, and sends it the pod's secrets. They go over the shim's socket, so
/// that they are never on disk or on a command line.
pub async fn spawn(
    forker: &Forker,
    folder: &Folder,
    lock: File,
    secrets: &PodSecrets,
) -> io::Result<Shim> {
    let mut socket = forker.fork(folder, lock).await?;
    socket.write_all(&secrets::framed(secrets)).await?;
    socket.shutdown().await?;
    Ok(Shim(socket))
}

/// Follows a run until it has ended, and returns its end.
///
/// `shim` is `None` for an adopted run. `report` gets each change of status, but not the end. The
/// agent notifies `agent_wrote` when it has itself recorded something in the folder.
pub async fn watch_until_end(
    folder: &Folder,
    mut shim: Option<Shim>,
    stop: oneshot::Receiver<()>,
    agent_wrote: &Notify,
    report: &impl Fn(Progress),
) -> PodEnd {
    let saw_shim_alive = shim.is_some() || folder.has_shim();
    let shim_wrote = Notify::new();
    tokio::select! {
        () = wait_for_shim(folder, shim.as_mut(), &shim_wrote) => {}
        () = relay_status(folder, &shim_wrote, agent_wrote, report) => {}
        () = relay_stop(folder, stop) => {}
    }
    let exit = match folder.exit() {
        Some(exit) => exit,
        None => {
            // The shim's process id is also the id of the run's session. But unless the shim was
            // alive until just now, another process may have been given that id since.
            let session = if saw_shim_alive { folder.shim() } else { None };
            clean_up_after_shim(folder, session).await
        }
    };
    report(Progress::Status { started: exit.started, status: Snapshot::read(folder).status });
    exit.end
}

/// What the shim and the agent have recorded about a run's status.
#[derive(Clone, Default, PartialEq)]
struct Snapshot {
    started: bool,
    status: PodStatus,
}

impl Snapshot {
    fn read(folder: &Folder) -> Self {
        let state = folder.state();
        let mut status = state.status;
        if status.notice.is_none() {
            status.notice = folder.last_kill().map(|(reason, _)| reason);
        }
        if status.notice.is_none() && state.lacks_hook {
            status.notice = Some(hook::not_loaded_notice());
        }
        status.idle = folder.is_idle();
        Self { started: state.started, status }
    }
}

/// Returns once the shim is gone. Until then it notifies `shim_wrote` of each possible change.
async fn wait_for_shim(folder: &Folder, shim: Option<&mut Shim>, shim_wrote: &Notify) {
    if let Some(Shim(socket)) = shim {
        while socket.read_u8().await.is_ok() {
            shim_wrote.notify_one();
        }
        // A shim that ends may release its lock an instant after it closes its socket. Checking for
        // the exit record first avoids sleeping for a whole poll interval in the loop below.
        if folder.exit().is_some() {
            return;
        }
    }
    while folder.has_shim() {
        shim_wrote.notify_one();
        sleep(ADOPTED_POLL_INTERVAL).await;
    }
}

/// Reports each change of status, and never returns.
async fn relay_status(
    folder: &Folder,
    shim_wrote: &Notify,
    agent_wrote: &Notify,
    report: &impl Fn(Progress),
) {
    let mut reported = Snapshot::default();
    let mut change_count = 0;
    loop {
        tokio::select! {
            () = shim_wrote.notified() => {}
            () = agent_wrote.notified() => {}
        }
        let current = Snapshot::read(folder);
        if current == reported {
            continue;
        }
        reported = current.clone();
        report(Progress::Status { started: current.started, status: current.status });
        change_count += 1;
        if change_count >= MAX_UNTHROTTLED_CHANGES {
            sleep(THROTTLED_CHANGE_INTERVAL).await;
        }
    }
}

/// Passes a request to stop on to the shim, and never returns. The shim times the grace period, so
/// that it runs out even without an agent.
async fn relay_stop(folder: &Folder, stop: oneshot::Receiver<()>) {
    if stop.await.is_ok() {
        // A shim that has only just started records its process id once it handles SIGTERM.
        while folder.has_shim() {
            if let Some(shim) = folder.shim() {
                kill(shim, Signal::SIGTERM).ok();
                break;
            }
            sleep(SHORT_POLL_INTERVAL).await;
        }
    }
    std::future::pending().await
}

/// Ends a run whose shim was killed, whose machine restarted, or that never began. None of its
/// processes may keep a GPU.
async fn clean_up_after_shim(folder: &Folder, session: Option<Pid>) -> Exit {
    if let Ok(launch) = folder.launch() {
        // The orphans include processes of the engine and of CNI plugins that worked for the run.
        while tree::kill_orphans(&launch.mark(), session) > 0 {
            sleep(SHORT_POLL_INTERVAL).await;
        }
        if let Err(error) = release(folder, &launch).await {
            tracing::warn!("{}: {error:#}", launch.pod_name());
        }
    }
    let exit = Exit::interrupted(folder.state().started);
    folder.record_exit(&exit).ok();
    exit
}
