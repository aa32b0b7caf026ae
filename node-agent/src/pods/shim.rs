//! The shim: a small process that supervises one pod, so that the pod needs neither the agent nor
//! the bus.
//!
//! The agent has it forked by [`super::forker`], and gives it the folder with the records of one
//! run (one attempt of one pod). The shim's standard input is the folder's lock file, which holds
//! the shim's process id and stays locked while the shim lives. Its standard output is a socket, on
//! which it receives the pod's secrets and then tells the agent of each change of state.
//!
//! The shim starts the pod and stores its output. It takes SIGTERM as the request to stop, which it
//! passes on to the pod, followed by SIGKILL after the grace period. It records the exit only when
//! the pod's last process is gone and all that the pod held is freed. That record is what frees the
//! pod's GPUs, so they are never given to another pod while this one still uses them.

use std::{
    collections::BTreeMap,
    io::{self, PipeWriter, Write},
    path::Path,
    sync::{Arc, Mutex, OnceLock, mpsc},
    thread,
    time::Duration,
};

use allot_bus_schemas::{
    EndCause, PodEnd, PodSecrets, PodStatus, Readiness, codes, units::format_bytes,
};
use nix::{
    sys::{
        prctl,
        resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit},
    },
    unistd::{Pid, setsid},
};
use tokio::{
    signal::unix::{self, SignalKind},
    sync::{oneshot, watch},
    time::timeout,
};

use super::{
    container,
    firewall::NoFirewall,
    folder::{Exit, Folder, State},
    launch::Launch,
    network::NoOverlay,
    output,
    ports::Ports,
    process, readiness, release, secrets, storage, tree, upload,
};
use crate::{lock, machine::disk::Space};

/// How long the shim waits for the last output to be stored. The pipe normally closes with the
/// pod's last process, but a process may have passed the pipe's write end to a process outside the
/// pod. Shared storage may also hang.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(5);

/// A failure this soon after the agent killed one of the pod's processes is blamed on that kill.
const KILL_BLAME_WINDOW: Duration = Duration::from_secs(60);

/// How long the shim waits for clients of the exec socket to receive the last output. It is short
/// because an agent may wait for the shim to end before it frees the pod's GPUs.
const SESSION_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

const RECORD_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// What the shim knows about its pod. The shim's tasks and threads share it.
pub struct Pod {
    pub folder: Folder,
    pub launch: Launch,
    pub secrets: PodSecrets,
    pub buckets: Mutex<Vec<storage::MountedBucket>>,
    pub ports: Ports,
    /// Each session on the exec socket holds a receiver, so that the shim can wait for them to end.
    pub sessions: watch::Sender<()>,
    /// Where to send the exit code of each exec session's host process.
    pub exec_waiters: Mutex<BTreeMap<Pid, oneshot::Sender<i32>>>,
    /// The image's own `LD_PRELOAD`. It is set only once a test has shown that the pod can load the
    /// hook library, which Allot preloads into pods that share a GPU.
    pub image_preload: OnceLock<String>,
    state: Mutex<State>,
}

impl Pod {
    /// Changes the pod's state, records it in the folder, and wakes the agent.
    pub fn update(&self, change: impl FnOnce(&mut State)) -> io::Result<()> {
        let mut state = lock(&self.state);
        change(&mut state);
        self.folder.record_state(&state)?;
        // The write fails if the agent has gone. The next agent polls the folder instead.
        io::stdout().write_all(b"\n").ok();
        Ok(())
    }

    /// Like [`Self::update`], for a change that only users see. If the disk is full, the pod goes
    /// on and is shown as it last was.
    pub fn update_best_effort(&self, change: impl FnOnce(&mut State)) {
        self.update(change).ok();
    }

    pub fn grace_period(&self) -> Duration {
        Duration::from_secs(self.launch.assignment.grace_seconds.into())
    }
}

/// How the pod's main process ended.
pub struct Termination {
    pub exit_code: i32,
    pub message: String,
    /// The shim had told the pod to stop.
    pub stopped: bool,
    pub out_of_memory: bool,
}

impl Termination {
    pub fn into_exit(self, launch: &Launch) -> Exit {
        let cause = if self.stopped { EndCause::Interrupted } else { EndCause::Exited };
        let mut end = PodEnd {
            cause: cause.into(),
            exit_code: Some(self.exit_code),
            message: self.message,
            code: String::new(),
        };
        if self.out_of_memory && self.exit_code != 0 && !self.stopped {
            end.code = codes::OUT_OF_MEMORY.into();
            end.message = match launch.limits().memory_bytes {
                Some(limit) => {
                    format!("killed for going over its memory limit of {}", format_bytes(limit))
                }
                None => "killed because its node ran out of memory".into(),
            };
        }
        Exit { started: true, end }
    }
}

/// The shim's entry point.
pub fn run(folder: Folder) -> anyhow::Result<()> {
    // This comes first, because if the folder is deleted, the agent finds the shim by its process
    // name.
    prctl::set_name(tree::SHIM_NAME)?;
    let secrets = secrets::receive(io::stdout())?;
    let launch = folder.launch()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ports = match Ports::claim(&launch) {
        Ok(ports) => ports,
        Err(error) => {
            runtime.block_on(release(&folder, &launch)).ok();
            return Ok(folder.record_exit(&Exit::failed_on_node(&error))?);
        }
    };
    let pod = Arc::new(Pod {
        folder,
        launch,
        secrets,
        ports,
        buckets: Mutex::default(),
        sessions: watch::Sender::default(),
        exec_waiters: Mutex::default(),
        image_preload: OnceLock::new(),
        state: Mutex::default(),
    });
    // In its own session, the shim gets none of the signals that are meant for the agent's group.
    setsid()?;
    let exit = runtime.block_on(supervise(&pod))?;
    // On a full disk, giving up would make finished work look interrupted, and it would run again.
    while pod.folder.record_exit(&exit).is_err() && pod.folder.has_records() {
        thread::sleep(RECORD_RETRY_INTERVAL);
    }
    runtime.block_on(async { timeout(SESSION_DRAIN_TIMEOUT, pod.sessions.closed()).await.ok() });
    runtime.shutdown_background();
    Ok(())
}

/// Runs the pod, frees what it held, and returns the exit to record.
async fn supervise(pod: &Arc<Pod>) -> io::Result<Exit> {
    let stop_signals = unix::signal(SignalKind::terminate())?;
    let (mut output_pipe, output_stored) = start_storing_output(pod)?;
    // If the pod starts without its previous attempt's files, `fresh_start` says why.
    if !pod.launch.fresh_start.is_empty() {
        writeln!(output_pipe, "allot: {}", pod.launch.fresh_start).ok();
    }
    let mut exit = match run_pod(pod, &output_pipe, stop_signals).await {
        Ok(exit) => exit,
        Err(error) if error.is::<NoOverlay>() || error.is::<NoFirewall>() => {
            Exit::failed_on_node(&error)
        }
        Err(error) => Exit::not_started(&error),
    };

    // The disk is checked before `release` removes the container, which may free space.
    if has_failed(&exit.end) && Space::of(pod.folder.path()).is_some_and(Space::is_full) {
        exit.end.code = codes::DISK_FULL.into();
        exit.end.message = "its node's disk was full".into();
    }
    if !exit.started && exit.end.cause() == EndCause::Exited {
        writeln!(output_pipe, "allot: {}", exit.end.message).ok();
    }
    if let Err(error) = storage::finish_uploads(pod).await
        && exit.end.is_success()
    {
        exit.end.exit_code = Some(1);
        exit.end.message = error.to_string();
    }
    if let Err(error) = release(&pod.folder, &pod.launch).await {
        writeln!(output_pipe, "allot: {error:#}").ok();
    }
    // The threads that store the output end once the last writer has closed the pipe.
    drop(output_pipe);
    output_stored.recv_timeout(OUTPUT_TIMEOUT).ok();

    if exit.started
        && has_failed(&exit.end)
        && let Some((reason, age)) = pod.folder.last_kill()
        && age < KILL_BLAME_WINDOW
    {
        exit.end.code = reason.code;
        exit.end.message = reason.message;
    }
    Ok(exit)
}

/// Returns whether the pod failed by itself, rather than being stopped.
fn has_failed(end: &PodEnd) -> bool {
    end.cause() == EndCause::Exited && !end.is_success()
}

/// Starts the pod and waits for it to end. An error means that it did not start.
async fn run_pod(
    pod: &Arc<Pod>,
    output_pipe: &PipeWriter,
    stop_signals: unix::Signal,
) -> anyhow::Result<Exit> {
    let launch = &pod.launch;
    // This status reaches the disk with the first update.
    lock(&pod.state).status = initial_status(launch);
    // Without this record the pod could not be told to stop.
    pod.folder.record_shim(Pid::this())?;
    if launch.locks_memory() {
        raise_locked_memory_limit()?;
    }
    upload::unpack(pod).await?;
    match &launch.engine {
        Some(engine) => container::run(pod, engine, output_pipe, stop_signals).await,
        None => process::run(pod, output_pipe, stop_signals).await,
    }
}

fn initial_status(launch: &Launch) -> PodStatus {
    let readiness = match readiness::probe_of(launch) {
        Some(_) => Readiness::Starting,
        None => Readiness::Unspecified,
    };
    PodStatus {
        readiness: readiness.into(),
        gpu_memory_enforcement: launch.enforcement,
        fresh_start: launch.fresh_start.clone(),
        ..PodStatus::default()
    }
}

/// Makes `RLIMIT_MEMLOCK` unlimited. If the shim lacks the privilege to do so, it raises the soft
/// limit to the hard limit instead.
fn raise_locked_memory_limit() -> nix::Result<()> {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY)
        .or_else(|_| setrlimit(Resource::RLIMIT_MEMLOCK, hard_limit, hard_limit))
}

/// Returns the pipe for the pod's output, and a channel that disconnects once all that was written
/// to the pipe is stored.
fn start_storing_output(pod: &Arc<Pod>) -> io::Result<(PipeWriter, mpsc::Receiver<()>)> {
    let (reader, writer) = io::pipe()?;
    // Nothing is ever sent on these channels. Each disconnects when the threads that hold its
    // senders have ended. `recorded` waits for the thread that writes the output to the pod's
    // folder. `stored` waits for that thread and for the one that copies the output to shared
    // storage.
    let (storing, stored) = mpsc::channel();
    let (recording, recorded) = mpsc::channel();
    thread::spawn({
        let pod = pod.clone();
        let storing = storing.clone();
        move || {
            let _senders = [recording, storing];
            output::record(reader, pod.folder.path(), pod.launch.output_limit);
        }
    });
    if !pod.launch.output_copy.is_empty() {
        let pod = pod.clone();
        thread::spawn(move || {
            let _storing = storing;
            let destination = Path::new(&pod.launch.output_copy);
            output::copy(pod.folder.path(), destination, pod.launch.output_limit, &recorded);
        });
    }
    Ok((writer, stored))
}
