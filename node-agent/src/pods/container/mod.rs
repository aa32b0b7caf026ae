//! A pod as a container: pull, create, start, stop and remove.

mod arguments;
pub mod program;

use std::{io::PipeWriter, path::PathBuf, pin::pin, sync::Arc, time::Duration};

use allot_bus_schemas::{Finding, Port, PullPolicy, codes};
use anyhow::{Context, bail, ensure};
use serde_json::Value;
use tokio::{
    process::Child,
    signal::unix,
    time::{sleep, timeout},
};

use super::{
    folder::Exit,
    launch::Launch,
    mounts, network, readiness,
    shepherd::{Ending, Pod},
};
use crate::machine::engine::Engine;

const PULL_PATIENCE: Duration = Duration::from_secs(3_600);
const POLL_START: Duration = Duration::from_millis(50);
const TRY_AGAIN: Duration = Duration::from_secs(1);

/// For how many tries a silent engine is waited for, where there is another way to be sure that the container is dead.
const TRIES: u32 = 60;

pub async fn run(pod: &Arc<Pod>, engine: &Engine, sink: &PipeWriter, mut stops: unix::Signal) -> anyhow::Result<Exit> {
    // Podman's monitor leaves its sign of a kill for memory in the working directory.
    std::env::set_current_dir(pod.folder.path())?;
    let prepare = async { (fetch_image(pod, engine).await, mounts::bind_host_paths(pod.launch.clone()).await) };
    let (image, sources) = tokio::select! {
        prepared = prepare => prepared,
        _ = stops.recv() => return Ok(Exit::interrupted(false)),
    };
    let image = match image {
        Ok(image) => image,
        Err(error) => {
            let mut exit = Exit::not_started(&error);
            exit.end.code = codes::IMAGE_PULL.into();
            return Ok(exit);
        }
    };
    let (attached, container) = start(pod, engine, &image, &sources?, sink).await?;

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
    let Some(exit_code) = state["ExitCode"].as_i64().and_then(|code| i32::try_from(code).ok()) else {
        return Ok(Exit::interrupted(true));
    };
    // Under cgroup v1 podman's own flag stays false.
    let out_of_memory = state["OOMKilled"] == true
        || pod.folder.path().join("oom").exists()
        || pod.launch.cgroup.as_ref().is_some_and(|cgroup| cgroup.ran_out_of_memory());
    Ok(Ending { exit_code, message: String::new(), stopped, out_of_memory }.into_exit(&pod.launch))
}

/// Returns the engine's description of it.
async fn fetch_image(pod: &Pod, engine: &Engine) -> anyhow::Result<Value> {
    let spec = pod.launch.spec();
    let (name, full_name) = (&spec.image, with_registry(&spec.image));
    if spec.image_pull_policy() != PullPolicy::Always {
        // Never by the short name, which podman matches with that of any registry, and so with any submitter's image.
        let mut found = engine.inspect("image", &full_name).await;
        if found.is_err() && *name != full_name {
            found = engine.inspect("image", &format!("localhost/{name}")).await;
        }
        match found {
            Ok(image) => return Ok(image),
            Err(error) if spec.image_pull_policy() == PullPolicy::Never => {
                return Err(error.context(format!("{name} is not on the node, and its pull policy is Never")));
            }
            Err(_) => {}
        }
    }
    pod.note(|state| state.status.notice = Some(Finding::new(codes::PULLING, format!("pulling {name}"), "")));
    // Saying how it is to be fetched keeps podman from reading the start of a name as another way, such as a file.
    let source = if engine.docker { full_name.clone() } else { format!("docker://{full_name}") };
    engine
        .ask_within(PULL_PATIENCE, &["pull", "--quiet", "--", &source])
        .await
        .with_context(|| format!("cannot pull {name}"))?;
    pod.note(|state| state.status.notice = None);
    engine.inspect("image", &full_name).await
}

/// As Docker and Kubernetes read a name.
fn with_registry(name: &str) -> String {
    match name.split_once('/') {
        Some((first, _)) if first == "localhost" || first.contains(['.', ':']) => name.to_owned(),
        Some(_) => format!("docker.io/{name}"),
        None => format!("docker.io/library/{name}"),
    }
}

/// Returns the engine's process that carries its output, and its id.
async fn start(
    pod: &Arc<Pod>,
    engine: &Engine,
    image: &Value,
    sources: &[PathBuf],
    sink: &PipeWriter,
) -> anyhow::Result<(Child, String)> {
    let launch = &pod.launch;
    let user_of_image = image["Config"]["User"].as_str().unwrap_or_default().split(':').next().unwrap_or_default();
    ensure!(
        !launch.security().run_as_non_root
            || launch.user().uid.is_some()
            || user_of_image.parse::<u32>().is_ok_and(|uid| uid > 0),
        "it must not run as root, and its image names no other UID; give runAsUid"
    );
    pod.update(|state| state.may_have_container = true)?;
    let container = engine.ask(&arguments::create(pod, engine, image, sources)?).await?;
    pod.note(|state| state.container.clone_from(&container));
    if !engine.docker {
        // Its namespaces now exist, and its program has yet to start.
        engine.ask(&["init", &container]).await?;
    }
    if !launch.attachments.is_empty() {
        network::attach(&pod.folder, launch, namespace_of(&engine.inspect("container", &container).await?)).await?;
    }

    let mut attached = engine
        .command(&["start", "--attach", &container])
        .stdout(sink.try_clone()?)
        .stderr(sink.try_clone()?)
        .spawn()?;
    let seen = loop {
        let gave_up = attached.try_wait()?.is_some();
        let seen = engine.inspect("container", &container).await?;
        if ["running", "stopped", "exited"].iter().any(|status| seen["State"]["Status"] == *status) {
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
    let published = |port: &Port| {
        let external =
            seen["NetworkSettings"]["Ports"][format!("{}/tcp", port.container)][0]["HostPort"].as_str()?.parse().ok();
        Some(Port { external, ..*port })
    };
    pod.note(|state| {
        (state.started, state.status.ports) = (true, launch.spec().ports.iter().filter_map(published).collect())
    });
    if let Some(namespace) = namespace_of(&seen) {
        readiness::probe(pod, Some(namespace));
    }
    Ok((attached, container))
}

fn namespace_of(container: &Value) -> Option<PathBuf> {
    container["State"]["Pid"].as_u64().filter(|pid| *pid > 0).map(|pid| format!("/proc/{pid}/ns/net").into())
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
    engine.ask(&["ps", "--all", "--quiet", "--filter", filter]).await.is_ok_and(|found| found.is_empty())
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

#[cfg(test)]
mod tests {
    #[test]
    fn a_short_name_is_on_docker_hub() {
        let names =
            ["ubuntu:24.04", "pytorch/pytorch", "nvcr.io/nvidia/pytorch", "localhost/own"].map(super::with_registry);
        assert_eq!(
            names,
            ["docker.io/library/ubuntu:24.04", "docker.io/pytorch/pytorch", "nvcr.io/nvidia/pytorch", "localhost/own"]
        );
    }
}
