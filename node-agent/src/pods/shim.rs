//! The small process that stands over one pod, so that the pod needs neither the agent nor the bus.
//!
//! It starts the pod, keeps its output, and passes on a stop as SIGTERM and then SIGKILL. It records the exit only when
//! the pod's last process is gone and all that it held is given back, and that record is what frees the pod's GPUs.

use std::{
    collections::BTreeMap,
    io::{self, PipeWriter, Write},
    path::{Path, PathBuf},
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
    process::Child,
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

/// The pipe normally closes with the last process, but one may have passed its end to a process outside the pod. And
/// shared storage may hang.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(5);

/// A failure this soon after the agent killed one of the pod's processes is put down to that.
const KILL_EXPLAINS: Duration = Duration::from_secs(60);

/// For the last output to reach them. Its GPUs are free only afterwards.
const VISITOR_TIMEOUT: Duration = Duration::from_secs(1);

const RECORD_AGAIN: Duration = Duration::from_secs(1);

pub struct Pod {
    pub folder: Folder,
    pub launch: Launch,
    pub secrets: PodSecrets,
    /// Where each is mounted, and by which process.
    pub buckets: Mutex<Vec<(PathBuf, Child)>>,
    pub ports: Ports,
    /// Each visitor holds a receiver, so that the shim stays a moment for them.
    pub sessions: watch::Sender<()>,
    /// Who waits for each visitor's host process.
    pub exec_waiters: Mutex<BTreeMap<Pid, oneshot::Sender<i32>>>,
    /// Set once the hook library is known to load: what the image preloads itself.
    pub beside_hook: OnceLock<String>,
    state: Mutex<State>,
}

impl Pod {
    pub fn update(&self, change: impl FnOnce(&mut State)) -> io::Result<()> {
        let mut state = lock(&self.state);
        change(&mut state);
        self.folder.record_state(&state)?;
        // This wakes the agent, which may be gone by now.
        io::stdout().write_all(b"\n").ok();
        Ok(())
    }

    /// On a full disk the pod goes on, and is only shown as it last was.
    pub fn note(&self, change: impl FnOnce(&mut State)) {
        self.update(change).ok();
    }

    pub fn grace(&self) -> Duration {
        Duration::from_secs(self.launch.assignment.grace_seconds.into())
    }
}

/// How the pod's main process ended.
pub struct Ending {
    pub exit_code: i32,
    pub message: String,
    pub stopped: bool,
    pub out_of_memory: bool,
}

pub fn run(folder: Folder) -> anyhow::Result<()> {
    // First, since an agent that has lost the folder finds the shim by this name.
    prctl::set_name(tree::SHIM_NAME)?;
    let secrets = secrets::receive(io::stdout())?;
    let launch = folder.launch()?;
    let (buckets, sessions, exec_waiters, beside_hook, state) = Default::default();
    let ports = match Ports::claim(&launch) {
        Ok(ports) => ports,
        Err(error) => return runtime()?.block_on(turn_away(&folder, &launch, &error)),
    };
    let pod = Arc::new(Pod {
        launch,
        folder,
        secrets,
        buckets,
        ports,
        sessions,
        exec_waiters,
        beside_hook,
        state,
    });
    setsid()?;
    let runtime = runtime()?;
    let exit = runtime.block_on(tend(&pod))?;
    // On a full disk, giving up would make finished work look interrupted, and it would run again.
    while pod.folder.record_exit(&exit).is_err() && pod.folder.has_records() {
        thread::sleep(RECORD_AGAIN);
    }
    runtime.block_on(async { timeout(VISITOR_TIMEOUT, pod.sessions.closed()).await.ok() });
    runtime.shutdown_background();
    Ok(())
}

fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

async fn turn_away(folder: &Folder, launch: &Launch, error: &anyhow::Error) -> anyhow::Result<()> {
    release(folder, launch).await.ok();
    Ok(folder.record_exit(&Exit::turned_away(error))?)
}

async fn tend(pod: &Arc<Pod>) -> io::Result<Exit> {
    let stops = unix::signal(SignalKind::terminate())?;
    let (mut sink, kept) = keep_output(pod)?;
    if !pod.launch.fresh_start.is_empty() {
        writeln!(sink, "allot: {}", pod.launch.fresh_start).ok();
    }
    let mut exit = see_through(pod, &sink, stops).await.unwrap_or_else(|error| {
        if error.is::<NoOverlay>() || error.is::<NoFirewall>() {
            Exit::turned_away(&error)
        } else {
            Exit::not_started(&error)
        }
    });
    // This comes before the release, which may free the room that the container took.
    let has_failed = exit.end.cause() == EndCause::Exited && !exit.end.is_success();
    if has_failed && Space::of(pod.folder.path()).is_some_and(Space::is_full) {
        exit.end.code = codes::DISK_FULL.into();
        exit.end.message = "its node's disk was full".into();
    }
    if !exit.started && exit.end.cause() == EndCause::Exited {
        writeln!(sink, "allot: {}", exit.end.message).ok();
    }
    if let Err(error) = storage::finish_uploads(pod).await
        && exit.end.is_success()
    {
        (exit.end.exit_code, exit.end.message) = (Some(1), error.to_string());
    }
    if let Err(error) = release(&pod.folder, &pod.launch).await {
        writeln!(sink, "allot: {error:#}").ok();
    }
    drop(sink);
    kept.recv_timeout(OUTPUT_TIMEOUT).ok();
    let failed = exit.started && exit.end.cause() == EndCause::Exited && !exit.end.is_success();
    if let Some((why, _)) = pod.folder.kill().filter(|(_, age)| failed && *age < KILL_EXPLAINS) {
        (exit.end.code, exit.end.message) = (why.code, why.message);
    }
    Ok(exit)
}

async fn see_through(
    pod: &Arc<Pod>,
    sink: &PipeWriter,
    stops: unix::Signal,
) -> anyhow::Result<Exit> {
    let launch = &pod.launch;
    let readiness = if readiness::probe_of(launch).is_some() {
        Readiness::Starting
    } else {
        Readiness::Unspecified
    };
    let status = PodStatus {
        readiness: readiness.into(),
        gpu_memory_enforcement: launch.enforcement,
        fresh_start: launch.fresh_start.clone(),
        ..PodStatus::default()
    };
    // It is recorded with the first change.
    lock(&pod.state).status = status;
    // Without this record the pod could not be told to stop.
    pod.folder.record_shim(Pid::this())?;
    if launch.locks_memory() {
        let (_, most) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
        setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY)
            .or_else(|_| setrlimit(Resource::RLIMIT_MEMLOCK, most, most))?;
    }
    upload::unpack(pod).await?;
    match &launch.engine {
        Some(engine) => container::run(pod, engine, sink, stops).await,
        None => process::run(pod, sink, stops).await,
    }
}

/// The receiver closes once all that was written to the pipe is stored.
fn keep_output(pod: &Arc<Pod>) -> io::Result<(PipeWriter, mpsc::Receiver<()>)> {
    let ((source, sink), (keeping, kept), (recording, recorded)) =
        (io::pipe()?, mpsc::channel(), mpsc::channel());
    let (own, also_keeping) = (pod.clone(), keeping.clone());
    thread::spawn(move || {
        output::record(source, own.folder.path(), own.launch.output_limit);
        drop((recording, keeping));
    });
    if !pod.launch.output_copy.is_empty() {
        let own = pod.clone();
        thread::spawn(move || {
            output::copy(
                own.folder.path(),
                Path::new(&own.launch.output_copy),
                own.launch.output_limit,
                &recorded,
            );
            drop(also_keeping);
        });
    }
    Ok((sink, kept))
}

impl Ending {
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
