//! Running a pod as processes of the host, beneath its shim, the process that supervises it.
//!
//! The shim is a subreaper, so every process of the pod stays its descendant, even a daemon. The
//! pod has therefore ended exactly when the shim has no child left. When the main process ends, the
//! shim kills the others.

use std::{
    fs::File,
    io::{self, PipeWriter, Write},
    os::fd::OwnedFd,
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
    unistd::{Pid, geteuid},
};
use tokio::{
    signal::unix::{self, SignalKind},
    sync::oneshot,
    time::{Instant, sleep_until},
};

use super::{
    console::{MainConsole, Streams},
    enter::{self, Entry},
    environment,
    exec_socket::{self, RunningPod},
    firewall,
    folder::Exit,
    gang::Peers,
    hook,
    listeners::{Listeners, Processes},
    network, readiness,
    shim::{Pod, Termination},
    starter, tree,
};
use crate::{Helper, lock};

/// Killing is repeated, since a process can fork between being found and being killed.
const KILL_RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub async fn run(
    pod: &Arc<Pod>,
    output_pipe: &PipeWriter,
    stop_signals: unix::Signal,
) -> anyhow::Result<Exit> {
    let launch = &pod.launch;
    if let Some(cgroup) = &launch.cgroup {
        cgroup.limit(&launch.limits()).context("cannot confine it")?;
        cgroup.deny(&launch.denied_devices).context("cannot confine it")?;
    }
    let listeners = Arc::new(set_up_network(pod).await?);
    hook::try_on_host(pod).await;

    prctl::set_child_subreaper(true)?;
    let child_signals = unix::signal(SignalKind::child())?;
    let main = start_main(pod, output_pipe)?;
    let running = RunningPod {
        listeners: listeners.clone(),
        container: None,
        stdin: main.stdin.into(),
        engine: None,
    };
    // The pod runs all the same without an exec socket.
    exec_socket::listen(pod, running).ok();
    pod.update_best_effort(|state| state.started = true);
    readiness::start(pod, listeners);

    let mut termination = reap_all(pod, main.pid, child_signals, stop_signals).await;
    termination.out_of_memory =
        launch.cgroup.as_ref().is_some_and(|cgroup| cgroup.ran_out_of_memory());
    Ok(termination.into_exit(launch))
}

/// Attaches the pod's networks and installs its firewall.
async fn set_up_network(pod: &Pod) -> anyhow::Result<Listeners> {
    let launch = &pod.launch;
    network::attach(&pod.folder, launch, None).await?;
    if let Some(namespace) = network::namespace(launch) {
        firewall::inside::install(pod).await?;
        return Ok(Listeners::InNamespace(File::open(namespace)?));
    }
    let uid = if launch.switch_user { launch.user().uid() } else { geteuid().as_raw() };
    firewall::on_node::install(pod, uid).await?;
    Ok(Listeners::on_node(Processes::BeneathShim, uid))
}

struct MainProcess {
    pid: Pid,
    /// The shim's end of the standard input, if the spec keeps that open.
    stdin: Option<OwnedFd>,
}

fn start_main(pod: &Pod, output_pipe: &PipeWriter) -> anyhow::Result<MainProcess> {
    let spec = pod.launch.spec();
    if Peers::of(&pod.launch).is_some_and(|peers| peers.is_mpi()) {
        starter::install(pod)?;
    }
    let console = MainConsole::open(&spec, output_pipe)?;
    let entry = Entry {
        has_terminal: spec.tty(),
        has_input: spec.stdin(),
        command: starter::wrap_mpi_worker(pod, [spec.command, spec.args].concat()),
        variables: environment::of(pod)?,
    };
    let stdin = if entry.has_input || entry.has_terminal { Some(console.stdin) } else { None };
    let pid = enter::fork_into(&pod.folder, &pod.launch, entry, console.program)?;
    Ok(MainProcess { pid, stdin })
}

/// Starts the program of an exec session. `stdin` is the shim's end of `streams.stdin`.
pub fn spawn_exec(pod: &Pod, entry: &Entry, stdin: &OwnedFd, streams: Streams) -> io::Result<Pid> {
    // The helper reads the entry (what to run) from its standard input. A terminal would echo and
    // alter it.
    let (entry_reader, entry_writer) = if entry.has_terminal {
        let (reader, writer) = io::pipe()?;
        (reader.into(), writer.into())
    } else {
        (streams.stdin, stdin.try_clone()?)
    };
    // The `Command` holds the shim's copy of `entry_reader`, and is dropped at the end of this
    // statement. The helper is then the only reader, so the write below fails if it has died.
    let child = Helper::EnterPod { folder: pod.folder.path().to_owned() }
        .command()
        .env_clear()
        .stdin(entry_reader)
        .stdout(streams.stdout)
        .stderr(streams.stderr)
        .spawn()?;
    File::from(entry_writer).write_all(&entry.framed())?;
    Ok(Pid::from_raw(child.id().cast_signed()))
}

/// Returns a channel for the exit code of an exec session's process. The session cannot wait for
/// the process itself, because the shim reaps all its children in one place.
pub fn await_exec(pod: &Pod, process: Pid) -> oneshot::Receiver<i32> {
    let (sender, receiver) = oneshot::channel();
    lock(&pod.exec_waiters).insert(process, sender);
    receiver
}

/// Reaps the shim's children and carries out a stop. Returns once no process is left.
async fn reap_all(
    pod: &Pod,
    main: Pid,
    mut child_signals: unix::Signal,
    mut stop_signals: unix::Signal,
) -> Termination {
    let mut main_termination = None;
    let mut kill_at: Option<Instant> = None;
    let mut is_stop_requested = false;
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Err(Errno::ECHILD) => {
                let unknown = || Termination { stopped: true, ..termination_of(None) };
                return main_termination.unwrap_or_else(unknown);
            }
            Ok(WaitStatus::StillAlive) => {}
            result => {
                // `nix` reports a process that a real-time signal ended as an error, without its
                // id.
                let status = result.ok();
                if main_termination.is_none() && was_reaped(main, status) {
                    let stopped = kill_at.is_some();
                    main_termination = Some(Termination { stopped, ..termination_of(status) });
                    // The other processes get the rest of the grace period if one has begun.
                    kill_at.get_or_insert_with(Instant::now);
                } else {
                    notify_exec_waiter(pod, status);
                }
                continue;
            }
        }
        // A stop is acted on only after reaping, so that a program which had already ended is not
        // taken for one that was stopped.
        if is_stop_requested && kill_at.is_none() {
            tree::signal_descendants(main, Signal::SIGTERM);
            kill_at = Some(Instant::now() + pod.grace_period());
        }
        tokio::select! {
            _ = child_signals.recv() => {}
            _ = stop_signals.recv() => is_stop_requested = true,
            () = sleep_until(kill_at.unwrap_or_else(Instant::now)), if kill_at.is_some() => {
                tree::signal_descendants(main, Signal::SIGKILL);
                kill_at = Some(Instant::now() + KILL_RETRY_INTERVAL);
            }
        }
    }
}

/// Returns whether `process` is the one that was just reaped. Without a status, that is so if the
/// process no longer exists.
fn was_reaped(process: Pid, status: Option<WaitStatus>) -> bool {
    match status {
        Some(status) => status.pid() == Some(process),
        None => kill(process, None).is_err(),
    }
}

/// Sends the exit code to the exec session whose process was just reaped, if there is one.
fn notify_exec_waiter(pod: &Pod, status: Option<WaitStatus>) {
    let mut waiters = lock(&pod.exec_waiters);
    for (_, waiter) in waiters.extract_if(.., |process, _| was_reaped(*process, status)) {
        waiter.send(termination_of(status).exit_code).ok();
    }
}

fn termination_of(status: Option<WaitStatus>) -> Termination {
    let (exit_code, message) = match status {
        Some(WaitStatus::Exited(_, code)) => (code, String::new()),
        Some(WaitStatus::Signaled(_, signal, _)) => {
            (128 + signal as i32, format!("ended by {signal}"))
        }
        _ => (255, "ended by a real-time signal".to_owned()),
    };
    Termination { exit_code, message, stopped: false, out_of_memory: false }
}
