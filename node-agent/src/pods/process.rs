//! A pod as processes of the host, beneath their shim.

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
    console::Ends,
    enter::{self, Entry},
    environment,
    exec_socket::{self, Inside},
    firewall,
    folder::Exit,
    gang::Peers,
    hook,
    listeners::{Listeners, Processes},
    network, readiness,
    shim::{Ending, Pod},
    starter, tree,
};
use crate::{Helper, lock};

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
    let listeners = Arc::new(match network::namespace(launch) {
        Some(namespace) => {
            firewall::inside::install(pod).await?;
            Listeners::InNamespace(File::open(namespace)?)
        }
        None => {
            let uid = if launch.switch_user { launch.user().uid() } else { geteuid().as_raw() };
            firewall::on_node::install(pod, uid).await?;
            Listeners::on_node(Processes::BeneathShim, uid)
        }
    });

    hook::try_on_host(pod).await;
    prctl::set_child_subreaper(true)?;
    let children = unix::signal(SignalKind::child())?;
    let (main, input) = start(pod, sink)?;
    // Without a door it runs all the same.
    exec_socket::listen(
        pod,
        Inside { listeners: listeners.clone(), container: None, input: input.into(), engine: None },
    )
    .ok();
    pod.note(|state| state.started = true);
    readiness::probe(pod, listeners);
    let mut ending = watch(pod, main, children, stops).await;
    ending.out_of_memory = launch.cgroup.as_ref().is_some_and(|cgroup| cgroup.ran_out_of_memory());
    Ok(ending.into_exit(launch))
}

/// Returns it with its input, if that is to stay open.
fn start(pod: &Pod, sink: &PipeWriter) -> anyhow::Result<(Pid, Option<OwnedFd>)> {
    let spec = pod.launch.spec();
    if Peers::of(&pod.launch).is_some_and(|peers| peers.is_mpi()) {
        starter::install(pod)?;
    }
    let (input, theirs) = Ends::of_pod(&spec, sink)?;
    let (has_terminal, has_input) = (spec.tty(), spec.stdin());
    let command = starter::around(pod, [spec.command, spec.args].concat());
    let entry = Entry { command, variables: environment::of(pod)?, has_terminal, has_input };
    let main = enter::fork_into(&pod.folder, &pod.launch, entry, theirs)?;
    Ok((main, (has_input || has_terminal).then_some(input)))
}

/// A visitor's program. `input` is the shim's end of that in `theirs`.
pub fn spawn(pod: &Pod, entry: &Entry, input: &OwnedFd, theirs: Ends) -> io::Result<Pid> {
    let (read, write) = match entry.has_terminal {
        true => io::pipe().map(|(read, write)| (read.into(), write.into()))?,
        false => (theirs.input, input.try_clone()?),
    };
    let mut command = Helper::EnterPod { folder: pod.folder.path().to_owned() }.command();
    let child =
        command.env_clear().stdin(read).stdout(theirs.output).stderr(theirs.errors).spawn()?;
    drop(command);
    File::from(write).write_all(&entry.framed())?;
    Ok(Pid::from_raw(child.id().cast_signed()))
}

/// Its exit code. The shim reaps all its children in one place.
pub fn await_exec(pod: &Pod, process: Pid) -> oneshot::Receiver<i32> {
    let (tell, told) = oneshot::channel();
    lock(&pod.exec_waiters).insert(process, tell);
    told
}

/// Returns once no process is left.
async fn watch(
    pod: &Pod,
    main: Pid,
    mut children: unix::Signal,
    mut stops: unix::Signal,
) -> Ending {
    let (mut end, mut kill_at, mut stop_asked) = (None, None, false);
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Err(Errno::ECHILD) => return end.unwrap_or_else(|| ending(None, true)),
            Ok(WaitStatus::StillAlive) => {}
            // The status of a process that a real-time signal ended comes as an error, without its id.
            status
                if end.is_none()
                    && status.map_or_else(
                        |_| kill(main, None).is_err(),
                        |status| status.pid() == Some(main),
                    ) =>
            {
                end = Some(ending(status.ok(), kill_at.is_some()));
                // What it leaves behind has the rest of the grace period if there is one, and otherwise none.
                kill_at.get_or_insert_with(Instant::now);
                continue;
            }
            status => {
                let guest =
                    status.ok().and_then(|status| lock(&pod.exec_waiters).remove(&status.pid()?));
                guest.and_then(|guest| guest.send(ending(status.ok(), false).exit_code).ok());
                // One that a real-time signal ended.
                lock(&pod.exec_waiters)
                    .retain(|process, _| status.is_ok() || kill(*process, None).is_ok());
                continue;
            }
        }
        // Only after reaping, so that a program which had already ended is not taken for one that was stopped.
        if stop_asked && kill_at.is_none() {
            tree::signal_descendants(main, Signal::SIGTERM);
            kill_at = Some(Instant::now() + pod.grace());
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
        Some(WaitStatus::Signaled(_, signal, _)) => {
            (128 + signal as i32, format!("ended by {signal}"))
        }
        _ => (255, "ended by a real-time signal".to_owned()),
    };
    Ending { exit_code, message, stopped, out_of_memory: false }
}
