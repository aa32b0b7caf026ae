//! Running a pod as a container, by way of the command line of Docker or podman.
//!
//! The shim, the process that supervises the pod, pulls the image, prepares the mounts, and creates
//! and starts the container. The container's first program is the starter, which waits for the
//! pod's environment variables before it executes the pod's command. The shim uses that pause to
//! attach networks and load the firewall, so the pod's own program never runs without them. The
//! shim then waits for the container to end. [`remove`] is part of the cleanup after the pod has
//! ended.

mod arguments;
mod image;
mod image_access;
mod image_files;
mod kept;
mod networking;

use std::{io::PipeWriter, os::fd::OwnedFd, path::PathBuf, pin::pin, sync::Arc, time::Duration};

use allot_bus_schemas::codes;
use anyhow::{bail, ensure};
pub use image::Image;
use kept::Kept;
use nix::unistd::Pid;
use serde_json::Value;
use tokio::{
    process::Child,
    signal::unix,
    time::{sleep, timeout},
};

use super::{
    console::MainConsole,
    environment,
    exec_socket::{self, Container, RunningPod},
    folder::Exit,
    hook,
    launch::Launch,
    readiness,
    shim::{Pod, Termination},
    starter::{self, VariablePipe},
    storage,
};
use crate::machine::engine::Engine;

const START_POLL_INTERVAL: Duration = Duration::from_millis(50);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// How many failed calls to the engine are made before giving up, which takes a minute or more.
/// [`remove`] ignores this limit if only the engine can confirm that the container is dead.
const MAX_ENGINE_FAILURES: u32 = 60;

/// Everything that a container mounts.
struct Mounts {
    kept: Kept,
    /// The mount point on the node for each of the spec's mounts, in the same order.
    sources: Vec<PathBuf>,
}

struct Started {
    id: String,
    /// The engine's process that relays the container's streams.
    relay: Child,
}

pub async fn run(
    pod: &Arc<Pod>,
    engine: &Engine,
    output_pipe: &PipeWriter,
    mut stop_signals: unix::Signal,
) -> anyhow::Result<Exit> {
    // Podman's monitor reports a kill for lack of memory by a file `oom` in the working directory.
    std::env::set_current_dir(pod.folder.path())?;

    // Pulling and mounting can take long, so a stop cancels them.
    let pulled = tokio::select! {
        pulled = image::fetch(pod, engine) => pulled,
        _ = stop_signals.recv() => return Ok(Exit::interrupted(false)),
    };
    let image = match pulled {
        Ok(image) => image,
        Err(error) => {
            let mut exit = Exit::not_started(&error);
            exit.end.code = codes::IMAGE_PULL.into();
            return Ok(exit);
        }
    };
    let mounts = tokio::select! {
        mounts = prepare_mounts(pod, engine, &image, output_pipe) => mounts?,
        _ = stop_signals.recv() => return Ok(Exit::interrupted(false)),
    };

    let container = start(pod, engine, &image, &mounts, output_pipe).await?;
    Ok(supervise(pod, engine, container, stop_signals).await)
}

async fn prepare_mounts(
    pod: &Arc<Pod>,
    engine: &Engine,
    image: &Image,
    output_pipe: &PipeWriter,
) -> anyhow::Result<Mounts> {
    let kept = kept::prepare(pod, engine, image).await?;
    let sources = storage::prepare(pod, output_pipe, kept.scratch_mount.as_deref()).await?;
    Ok(Mounts { kept, sources })
}

async fn start(
    pod: &Arc<Pod>,
    engine: &Engine,
    image: &Image,
    mounts: &Mounts,
    output_pipe: &PipeWriter,
) -> anyhow::Result<Started> {
    let launch = &pod.launch;
    let has_other_uid =
        launch.user().uid.is_some() || image.user().parse::<u32>().is_ok_and(|uid| uid > 0);
    ensure!(
        has_other_uid || !launch.security().run_as_non_root(),
        "it must not run as root, and its image names no other UID; give runAsUid"
    );

    pod.update(|state| state.may_have_container = true)?;
    let mut variables = environment::of(pod)?;
    let starter_folder = starter::install(pod)?;
    let mut pipe = VariablePipe::new(pod)?;
    let create = arguments::create(pod, engine, image, mounts, &starter_folder, &pipe)?;
    let id = engine.ask(&create).await?;
    pod.update_best_effort(|state| state.container.clone_from(&id));
    let (mut relay, stdin) = start_attached(launch, engine, &id, output_pipe)?;
    let description = wait_until_started(engine, &id, &mut relay).await?;

    // Until the starter gets its variables, it holds the pod's program back.
    let ports = networking::published_ports(launch, &description);
    let listeners = networking::set_up(pod, &description, &ports).await?.map(Arc::new);
    hook::try_in_container(pod, engine, &id, image).await;
    hook::preload(pod, &mut variables);
    tokio::spawn(async move {
        pipe.send(&variables).await;
        // What is in the pipe would be lost if the pipe were closed before the starter opens it.
        std::future::pending::<()>().await
    });

    if let Some(listeners) = &listeners {
        let running = RunningPod {
            listeners: listeners.clone(),
            container: Some(Container {
                id: id.clone(),
                working_dir: mounts.kept.working_dir.clone(),
            }),
            stdin: stdin.into(),
            engine: relay.id().map(|pid| Pid::from_raw(pid.cast_signed())),
        };
        // The pod runs all the same without an exec socket.
        exec_socket::listen(pod, running).ok();
    }
    let layer = description["GraphDriver"]["Data"]["UpperDir"].as_str();
    let pid = description["State"]["Pid"].as_i64().and_then(|pid| pid.try_into().ok());
    pod.update_best_effort(|state| {
        state.container_layer = layer.unwrap_or_default().to_owned();
        state.container_pid = pid.unwrap_or(0);
        state.started = true;
        state.status.ports = ports;
    });
    if let Some(listeners) = listeners {
        readiness::start(pod, listeners);
    }
    Ok(Started { id, relay })
}

/// Starts a container that has been created. Returns the engine's process that relays its streams,
/// and the shim's end of its standard input if the spec keeps that open.
fn start_attached(
    launch: &Launch,
    engine: &Engine,
    id: &str,
    output_pipe: &PipeWriter,
) -> anyhow::Result<(Child, Option<OwnedFd>)> {
    let spec = launch.spec();
    let MainConsole { stdin, program } = MainConsole::open(&spec, output_pipe)?;
    let has_input = spec.stdin() || spec.tty();
    let mut command = engine.command(&["start", "--attach"]);
    if has_input {
        command.args(["--interactive", engine.no_detach_keys()]).stdin(program.stdin);
    }
    let relay = command.arg(id).stdout(program.stdout).stderr(program.stderr).spawn()?;
    Ok((relay, if has_input { Some(stdin) } else { None }))
}

/// Returns the engine's description of the container, once that runs or has already ended.
async fn wait_until_started(engine: &Engine, id: &str, relay: &mut Child) -> anyhow::Result<Value> {
    loop {
        // The relay is checked first, or a container that starts and ends between the two checks
        // would be taken for one that never started.
        let relay_has_ended = relay.try_wait()?.is_some();
        let description = engine.inspect("container", id).await?;
        let state = &description["State"];
        if matches!(state["Status"].as_str(), Some("running" | "stopped" | "exited")) {
            return Ok(description);
        }
        if relay_has_ended {
            let error = state["Error"].as_str().filter(|error| !error.is_empty());
            bail!("{}", error.unwrap_or("the engine cannot start it"));
        }
        sleep(START_POLL_INTERVAL).await;
    }
}

/// Waits for the container to end, and stops it on request.
async fn supervise(
    pod: &Pod,
    engine: &Engine,
    Started { id, relay }: Started,
    mut stop_signals: unix::Signal,
) -> Exit {
    let mut ended = pin!(wait_until_ended(engine, &id, relay));
    let mut stopped = false;
    let state = tokio::select! {
        biased;
        state = &mut ended => state,
        _ = stop_signals.recv() => {
            // The kill fails if the container has just ended by itself.
            stopped = engine.ask(&["kill", "--signal=TERM", &id]).await.is_ok();
            let mut time_left = pod.grace_period();
            loop {
                if let Ok(state) = timeout(time_left, &mut ended).await {
                    break state;
                }
                engine.ask(&["kill", "--signal=KILL", &id]).await.ok();
                time_left = RETRY_INTERVAL;
            }
        }
    };
    let exit_code = state["ExitCode"].as_i64().and_then(|code| i32::try_from(code).ok());
    let Some(exit_code) = exit_code else { return Exit::interrupted(true) };
    // Under cgroup v1, podman's own flag stays false.
    let out_of_memory = state["OOMKilled"] == true
        || pod.folder.path().join("oom").exists()
        || pod.launch.cgroup.as_ref().is_some_and(|cgroup| cgroup.ran_out_of_memory());
    Termination { exit_code, message: String::new(), stopped, out_of_memory }.into_exit(&pod.launch)
}

/// Returns the container's last state, or null if the engine has lost it.
///
/// The relay may end before the container does, for example when the engine restarts.
async fn wait_until_ended(engine: &Engine, id: &str, mut relay: Child) -> Value {
    relay.wait().await.ok();
    let mut failures = 0;
    while failures < MAX_ENGINE_FAILURES {
        match engine.inspect("container", id).await {
            Ok(mut description) if description["State"]["Running"] != true => {
                return description["State"].take();
            }
            Ok(_) => {
                engine.command(&["wait", id]).output().await.ok();
            }
            Err(_) if is_gone(engine, &format!("id={id}")).await => break,
            Err(_) => failures += 1,
        }
        sleep(RETRY_INTERVAL).await;
    }
    Value::Null
}

/// Returns whether the engine answers, and has no container that matches the filter.
async fn is_gone(engine: &Engine, filter: &str) -> bool {
    let matching = engine.ask(&["ps", "--all", "--quiet", "--filter", filter]).await;
    matching.is_ok_and(|ids| ids.is_empty())
}

/// Kills and removes a run's container.
///
/// If the container is not in a cgroup that the agent manages, only the engine can say that the
/// container is dead. The function then waits until the engine says so, however long that takes.
pub async fn remove(launch: &Launch, engine: &Engine) -> anyhow::Result<()> {
    let name = launch.name();
    let mut command = vec!["rm", "--force", "--volumes"];
    if !engine.docker {
        command.push("--time=0");
    }
    command.push(&name);

    let mut failures = 0;
    loop {
        let Err(error) = engine.ask(&command).await else { return Ok(()) };
        if is_gone(engine, &format!("name={name}")).await {
            return Ok(());
        }
        failures += 1;
        if failures >= MAX_ENGINE_FAILURES && launch.cgroup.is_some() {
            return Err(error.context("cannot remove its container"));
        }
        sleep(RETRY_INTERVAL).await;
    }
}
