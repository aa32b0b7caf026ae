//! The small process that stands over one pod, so that the pod needs neither the agent nor the bus.
//!
//! It starts the program, keeps its output, and passes on a stop as SIGTERM and then SIGKILL. It records the exit only
//! when the pod's last process is gone, and that record is what frees the pod's GPUs.

use std::{
    fs,
    io::{self, Write},
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use allot_bus_schemas::{EndCause, PodEnd};
use nix::{
    errno::Errno,
    sys::{
        prctl,
        signal::{Signal, kill},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::{Pid, setsid},
};
use tokio::{
    signal::unix::{self, SignalKind},
    time::{Instant, sleep_until},
};

use super::{
    folder::{Exit, Folder, Launch, TOKEN_VARIABLE},
    output, tree,
};

/// The program that runs the agent must hand this subcommand to [`run`].
pub const SUBCOMMAND: &str = "shepherd";

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Killing is repeated, since a process can fork between being found and being killed.
const KILL_AGAIN: Duration = Duration::from_millis(10);

/// The pipe normally closes with the last process, but one may have passed its end to a process outside the pod.
const OUTPUT_PATIENCE: Duration = Duration::from_secs(5);

const RECORD_AGAIN: Duration = Duration::from_secs(1);

pub fn run(folder: &Path) -> anyhow::Result<()> {
    let folder = Folder::at(folder);
    let launch = folder.launch()?;
    setsid()?;
    prctl::set_child_subreaper(true)?;
    prctl::set_name(c"allot-shepherd")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let exit = runtime.block_on(tend(&folder, &launch))?;
    // On a full disk, giving up would make finished work look interrupted, and it would run again.
    while folder.record_exit(&exit).is_err() && folder.exists() {
        thread::sleep(RECORD_AGAIN);
    }
    Ok(())
}

async fn tend(folder: &Folder, launch: &Launch) -> io::Result<Exit> {
    let (children, stops) = (unix::signal(SignalKind::child())?, unix::signal(SignalKind::terminate())?);
    let (output, sink) = io::pipe()?;
    let main = match start(folder, launch, sink) {
        Ok(main) => main,
        Err((message, error)) => {
            let message = format!("{message}: {error}");
            output::record(format!("allot: {message}\n").as_bytes(), folder.path());
            return Ok(Exit::not_started(&message, &error));
        }
    };
    let (recorded, done_recording) = mpsc::channel::<()>();
    let path = folder.path().to_owned();
    thread::spawn(move || {
        output::record(output, &path);
        drop(recorded);
    });

    // Without the record the pod could not be told to stop, so it does not run on.
    let stoppable = folder.record_start().is_ok();
    // The agent may be gone by now.
    io::stdout().write_all(b"\n").ok();
    let grace = Duration::from_secs(launch.assignment.grace_seconds.into());
    let end = watch(main, grace, (!stoppable).then(Instant::now), children, stops).await;
    done_recording.recv_timeout(OUTPUT_PATIENCE).ok();
    Ok(Exit { started: true, end })
}

fn start(folder: &Folder, launch: &Launch, output: io::PipeWriter) -> Result<Pid, (String, io::Error)> {
    let pod = &launch.assignment;
    let run = pod.run.unwrap_or_default();
    let directory =
        if pod.working_dir.is_empty() { folder.path().join("work") } else { pod.working_dir.clone().into() };
    let usable =
        if pod.working_dir.is_empty() { fs::create_dir(&directory) } else { fs::read_dir(&directory).map(drop) };
    usable.map_err(|error| (format!("cannot work in {}", directory.display()), error))?;

    let mut words = pod.command.iter().chain(&pod.args);
    let program = words.next().map_or("", String::as_str);
    let failed = |error| (format!("cannot start {program:?}"), error);
    let environment = [
        ("PATH", PATH),
        ("CUDA_VISIBLE_DEVICES", &pod.gpu_uuids.join(",")),
        ("ALLOT_WORKLOAD", &pod.workload),
        ("ALLOT_PROJECT", &pod.project),
        ("ALLOT_NODE", &pod.node),
        ("ALLOT_RANK", &run.index.to_string()),
        ("ALLOT_ATTEMPT", &run.attempt.to_string()),
        (TOKEN_VARIABLE, &launch.token),
    ];
    let mut command = Command::new(program);
    // In a group of its own, or a script's `kill 0` would reach the shepherd.
    command.args(words).env_clear().envs(environment).current_dir(directory).process_group(0);
    command.stdin(Stdio::null()).stdout(output.try_clone().map_err(failed)?).stderr(output);
    Ok(Pid::from_raw(command.spawn().map_err(failed)?.id() as i32))
}

/// Returns how the main process ended, once no process is left.
async fn watch(
    main: Pid,
    grace: Duration,
    mut kill_at: Option<Instant>,
    mut children: unix::Signal,
    mut stops: unix::Signal,
) -> PodEnd {
    let mut end: Option<PodEnd> = None;
    let mut stop_asked = false;
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Err(Errno::ECHILD) => {
                return end.unwrap_or_else(|| PodEnd { cause: EndCause::Interrupted.into(), ..PodEnd::default() });
            }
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

fn ending(status: Option<WaitStatus>, stopped: bool) -> PodEnd {
    let (exit_code, message) = match status {
        Some(WaitStatus::Exited(_, code)) => (code, String::new()),
        Some(WaitStatus::Signaled(_, signal, _)) => (128 + signal as i32, format!("ended by {signal}")),
        _ => (255, "ended by a real-time signal".to_owned()),
    };
    let cause = if stopped { EndCause::Interrupted } else { EndCause::Exited };
    PodEnd { cause: cause.into(), exit_code: Some(exit_code), message }
}
