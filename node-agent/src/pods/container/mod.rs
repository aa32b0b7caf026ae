//! A pod as a container: pull, create, start, stop and remove.

mod arguments;
mod image;
mod image_access;
mod kept;
mod networking;
mod program;

use std::{io::PipeWriter, path::PathBuf, pin::pin, sync::Arc, time::Duration};

use allot_bus_schemas::{PodEnd, codes};
use anyhow::{bail, ensure};
use nix::unistd::Pid;
use serde_json::Value;
use tokio::{
    process::Child,
    signal::unix,
    time::{sleep, timeout},
};

use super::{
    console::Ends,
    environment,
    exec_socket::{self, Inside},
    folder::Exit,
    hook,
    launch::Launch,
    readiness,
    shim::{Ending, Pod},
    starter::{self, Feed},
    storage,
};
use crate::machine::engine::Engine;

const POLL_START: Duration = Duration::from_millis(50);
const TRY_AGAIN: Duration = Duration::from_secs(1);

/// For how many tries a silent engine is waited for, where there is another way to be sure that the container is dead.
const TRIES: u32 = 60;

pub async fn run(
    pod: &Arc<Pod>,
    engine: &Engine,
    sink: &PipeWriter,
    mut stops: unix::Signal,
) -> anyhow::Result<Exit> {
    // Podman's monitor leaves its sign of a kill for memory in the working directory.
    std::env::set_current_dir(pod.folder.path())?;
    let prepare = async {
        let image = image::fetch(pod, engine).await.map_err(|error| Exit::not_started(&error))?;
        let mounts = async {
            let kept = kept::prepare(pod, engine, &image).await?;
            let sources = storage::prepare(pod, sink, kept.scratch_mount.as_deref()).await?;
            anyhow::Ok((kept, sources))
        };
        let mounts = mounts.await;
        Ok::<_, Exit>((image, mounts))
    };
    let (image, mounts) = tokio::select! {
        prepared = prepare => match prepared {
            Ok(prepared) => prepared,
            Err(exit) => return Ok(Exit { end: PodEnd { code: codes::IMAGE_PULL.into(), ..exit.end }, ..exit }),
        },
        _ = stops.recv() => return Ok(Exit::interrupted(false)),
    };
    let (kept, sources) = mounts?;
    let (attached, container) = start(pod, engine, &image, &kept, &sources, sink).await?;

    let mut ended = pin!(outlive(engine, &container, attached));
    let (state, stopped) = tokio::select! {
        biased;
        state = &mut ended => (state, false),
        _ = stops.recv() => {
            // It fails if the container has just ended by itself.
            let stopped = engine.ask(&["kill", "--signal=TERM", &container]).await.is_ok();
            let mut patience = pod.grace();
            loop {
                if let Ok(state) = timeout(patience, &mut ended).await {
                    break (state, stopped);
                }
                engine.ask(&["kill", "--signal=KILL", &container]).await.ok();
                patience = TRY_AGAIN;
            }
        }
    };
    let Some(exit_code) = state["ExitCode"].as_i64().and_then(|code| i32::try_from(code).ok())
    else {
        return Ok(Exit::interrupted(true));
    };
    // Under cgroup v1 podman's own flag stays false.
    let out_of_memory = state["OOMKilled"] == true
        || pod.folder.path().join("oom").exists()
        || pod.launch.cgroup.as_ref().is_some_and(|cgroup| cgroup.ran_out_of_memory());
    Ok(Ending { exit_code, message: String::new(), stopped, out_of_memory }.into_exit(&pod.launch))
}

/// Returns the engine's process that carries its output, and its id.
async fn start(
    pod: &Arc<Pod>,
    engine: &Engine,
    image: &Value,
    kept: &kept::Kept,
    sources: &[PathBuf],
    sink: &PipeWriter,
) -> anyhow::Result<(Child, String)> {
    let launch = &pod.launch;
    let user_of_image =
        image["Config"]["User"].as_str().unwrap_or_default().split(':').next().unwrap_or_default();
    ensure!(
        !launch.security().run_as_non_root()
            || launch.user().uid.is_some()
            || user_of_image.parse::<u32>().is_ok_and(|uid| uid > 0),
        "it must not run as root, and its image names no other UID; give runAsUid"
    );
    pod.update(|state| state.may_have_container = true)?;
    let (mut variables, folder) = (environment::of(pod)?, starter::install(pod)?);
    let mut feed = Feed::new(pod)?;
    let container =
        engine.ask(&arguments::create(pod, engine, image, kept, sources, &folder, &feed)?).await?;
    pod.note(|state| state.container.clone_from(&container));
    let spec = launch.spec();
    let ((input, theirs), has_input) = (Ends::of_pod(&spec, sink)?, spec.stdin() || spec.tty());
    let mut command = engine.command(&["start", "--attach"]);
    if has_input {
        command.args(["--interactive", engine.no_detach_keys()]).stdin(theirs.input);
    }
    let mut attached =
        command.arg(&container).stdout(theirs.output).stderr(theirs.errors).spawn()?;
    drop(command);
    let seen = loop {
        let gave_up = attached.try_wait()?.is_some();
        let seen = engine.inspect("container", &container).await?;
        if ["running", "stopped", "exited"].iter().any(|status| seen["State"]["Status"] == *status)
        {
            break seen;
        } else if gave_up {
            bail!(
                "{}",
                seen["State"]["Error"]
                    .as_str()
                    .filter(|error| !error.is_empty())
                    .unwrap_or("the engine cannot start it")
            );
        }
        sleep(POLL_START).await;
    };
    // The starter holds its program back until it has its variables, so that starts with all its networks and its
    // firewall.
    let ports = networking::published_ports(launch, &seen);
    let listeners = networking::set_up(pod, &seen, &ports).await?.map(Arc::new);
    hook::try_in_container(pod, engine, &container, image).await;
    hook::preload(pod, &mut variables);
    tokio::spawn(async move {
        feed.send(&variables).await;
        // What is in the pipe would be lost if that were closed before the starter has opened it.
        std::future::pending::<()>().await
    });
    if let Some(listeners) = &listeners {
        let inside = Inside {
            listeners: listeners.clone(),
            container: Some((container.clone(), kept.working_dir.clone())),
            input: has_input.then_some(input).into(),
            engine: attached.id().map(|id| Pid::from_raw(id.cast_signed())),
        };
        exec_socket::listen(pod, inside).ok();
    }
    pod.note(|state| {
        state.container_layer =
            seen["GraphDriver"]["Data"]["UpperDir"].as_str().unwrap_or_default().to_owned();
        state.container_pid =
            seen["State"]["Pid"].as_i64().and_then(|pid| pid.try_into().ok()).unwrap_or(0);
        state.started = true;
        state.status.ports = ports;
    });
    if let Some(listeners) = listeners {
        readiness::probe(pod, listeners);
    }
    Ok((attached, container))
}

/// Returns its last state, or null if the engine has lost it. The engine's process may end first, as when it restarts.
async fn outlive(engine: &Engine, container: &str, mut attached: Child) -> Value {
    attached.wait().await.ok();
    let mut tries = 0;
    while tries < TRIES {
        match engine.inspect("container", container).await {
            Ok(mut seen) if seen["State"]["Running"] != true => return seen["State"].take(),
            Ok(_) => drop(engine.command(&["wait", container]).output().await),
            Err(_) if is_gone(engine, &format!("id={container}")).await => break,
            Err(_) => tries += 1,
        }
        sleep(TRY_AGAIN).await;
    }
    Value::Null
}

async fn is_gone(engine: &Engine, filter: &str) -> bool {
    engine
        .ask(&["ps", "--all", "--quiet", "--filter", filter])
        .await
        .is_ok_and(|found| found.is_empty())
}

/// Without a cgroup of the agent's, only the engine can say that the container is dead, so this waits until it does.
pub async fn remove(launch: &Launch, engine: &Engine) -> anyhow::Result<()> {
    let name = launch.name();
    let words: Vec<_> = ["rm", "--force", "--volumes"]
        .into_iter()
        .chain((!engine.docker).then_some("--time=0"))
        .chain([name.as_str()])
        .collect();
    let mut tries = 0;
    loop {
        let Err(error) = engine.ask(&words).await else { return Ok(()) };
        tries += 1;
        if is_gone(engine, &format!("name={name}")).await {
            return Ok(());
        } else if tries >= TRIES && launch.cgroup.is_some() {
            return Err(error.context("cannot remove its container"));
        }
        sleep(TRY_AGAIN).await;
    }
}
