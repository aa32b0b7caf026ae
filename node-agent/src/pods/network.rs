//! Attaching a pod's networks by CNI, and detaching them.
//!
//! An attachment is written down before it is made, and struck out only once it is undone. A mount point keeps the
//! namespace alive until then, since its NICs could not be handed back from one that had gone with the pod.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Stdio,
    thread,
    time::Duration,
};

use allot_bus_schemas::GangNetwork;
use anyhow::{Context, anyhow, bail};
use nix::sched::{CloneFlags, setns, unshare};
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, process::Command, sync::oneshot, time::timeout};

use super::{
    folder::Folder,
    gang::overlay,
    launch::{Attachment, Launch},
    mounts,
};
use crate::machine::networks::find_plugin;

const TIMEOUT: Duration = Duration::from_secs(60);
const NAMESPACE: &str = "net";

/// The pod may do better on another node, or with the ids of another attempt.
#[derive(Debug, thiserror::Error)]
#[error("cannot join its gang's network")]
pub struct NoOverlay;

/// The mount point of the namespace of a pod that has further networks, its gang's, or a firewall inside.
pub fn namespace(launch: &Launch) -> Option<PathBuf> {
    let has_own = !launch.attachments.is_empty()
        || launch.gang_on(GangNetwork::Overlay).is_some()
        || (launch.firewall.is_some() && !launch.is_on_node_network());
    has_own.then(|| launch.mount_folder().join(NAMESPACE))
}

/// On a thread of its own, since a thread that has entered a namespace stays there.
pub async fn within<T: Send + 'static>(
    namespace: File,
    work: impl FnOnce() -> T + Send + 'static,
) -> anyhow::Result<T> {
    let (tell, told) = oneshot::channel();
    thread::Builder::new().spawn(move || {
        tell.send(setns(namespace, CloneFlags::CLONE_NEWNET).map(|()| work())).ok()
    })?;
    told.await?.context("entering its network takes an agent that runs as root")
}

fn record_of(number: usize) -> String {
    format!("network.{number}")
}

/// In a container's namespace, or else in a new one.
pub async fn attach(
    folder: &Folder,
    launch: &Launch,
    existing: Option<PathBuf>,
) -> anyhow::Result<()> {
    let Some(path) = namespace(launch) else { return Ok(()) };
    let namespace = existing.as_ref().map_or_else(new_namespace, |path| Ok(File::open(path)?));
    mounts::bind(launch, NAMESPACE, &namespace.context("cannot make its network namespace")?)?;
    if existing.is_none() {
        add(
            launch,
            "lo",
            &json!({"cniVersion": "0.3.1", "name": "lo", "type": "loopback"}),
            &Value::Null,
        )
        .await?;
    }
    if let Some(gang) = launch.gang_on(GangNetwork::Overlay) {
        overlay::join(launch, gang, &path).await.context(NoOverlay)?;
    }
    for (number, Attachment { network, interface, plugins }) in
        launch.attachments.iter().enumerate()
    {
        let mut result = Value::Null;
        folder.write(&record_of(number), b"")?;
        for plugin in plugins {
            let added = add(launch, interface, &serde_json::from_str(plugin)?, &result).await;
            result = added.with_context(|| format!("cannot attach the network {network}"))?;
        }
        folder.write(&record_of(number), result.to_string().as_bytes())?;
    }
    Ok(())
}

fn new_namespace() -> anyhow::Result<File> {
    let make = || {
        unshare(CloneFlags::CLONE_NEWNET)?;
        Ok(File::open("/proc/thread-self/ns/net")?)
    };
    thread::spawn(make).join().map_err(|_| anyhow!("its thread failed"))?
}

pub fn is_attached(folder: &Folder) -> bool {
    folder.path().join(record_of(0)).exists()
}

/// The first is struck out last, so it stands for any that is left. One that fails does not keep the others attached.
pub async fn detach(folder: &Folder, launch: &Launch) -> anyhow::Result<()> {
    let mut outcome = Ok(());
    for (number, Attachment { network, interface, plugins }) in
        launch.attachments.iter().enumerate().rev()
    {
        let record = folder.path().join(record_of(number));
        let Ok(result) =
            fs::read(&record).map(|text| serde_json::from_slice(&text).unwrap_or_default())
        else {
            continue;
        };
        for plugin in plugins.iter().rev() {
            let mut plugin: Value = serde_json::from_str(plugin)?;
            // Without a namespace, as after a reboot, a plugin may do nothing. Its address has yet to be given back.
            let is_gone = !namespace(launch).is_some_and(|path| path.exists());
            let kind =
                plugin["ipam"]["type"].as_str().filter(|_| is_gone).or(plugin["type"].as_str());
            let deleted =
                call(kind.unwrap_or_default(), launch, "DEL", interface, &plugin, &result).await;
            if deleted.is_err()
                && plugin.as_object_mut().is_some_and(|own| own.remove("ipam").is_some())
            {
                // Trouble with its address must not keep the NIC from coming back.
                call(
                    plugin["type"].as_str().unwrap_or_default(),
                    launch,
                    "DEL",
                    interface,
                    &plugin,
                    &result,
                )
                .await
                .ok();
            }
            outcome = outcome.and(
                deleted.map(drop).with_context(|| format!("cannot detach the network {network}")),
            );
        }
        if outcome.is_ok() {
            fs::remove_file(record)?;
        }
    }
    outcome
}

async fn add(
    launch: &Launch,
    interface: &str,
    configuration: &Value,
    previous: &Value,
) -> anyhow::Result<Value> {
    call(
        configuration["type"].as_str().unwrap_or_default(),
        launch,
        "ADD",
        interface,
        configuration,
        previous,
    )
    .await
}

async fn call(
    kind: &str,
    launch: &Launch,
    verb: &str,
    interface: &str,
    configuration: &Value,
    previous: &Value,
) -> anyhow::Result<Value> {
    let mut configuration = configuration.clone();
    if !previous.is_null() {
        configuration["prevResult"] = previous.clone();
    }
    let program = find_plugin(&launch.cni_path, kind)
        .with_context(|| format!("the plugin {kind} is not installed"))?;
    let namespace = namespace(launch).filter(|path| path.exists()).unwrap_or_default();
    let pod = format!(
        "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={}",
        launch.assignment.project,
        launch.pod_name()
    );
    let mut command = Command::new(program);
    command.env("CNI_NETNS", Path::new(&namespace)).envs([
        ("CNI_COMMAND", verb),
        ("CNI_CONTAINERID", &launch.token),
        ("CNI_IFNAME", interface),
        ("CNI_PATH", &launch.cni_path),
        ("CNI_ARGS", &pod),
    ]);
    let mut plugin = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let exchange = async {
        plugin
            .stdin
            .take()
            .context("it has no input")?
            .write_all(configuration.to_string().as_bytes())
            .await?;
        anyhow::Ok(plugin.wait_with_output().await?)
    };
    let done = timeout(TIMEOUT, exchange)
        .await
        .with_context(|| format!("the plugin {kind} does not answer"))??;
    let answer: Value = serde_json::from_slice(&done.stdout).unwrap_or_default();
    if !done.status.success() {
        bail!(
            "{kind}: {}",
            answer["msg"].as_str().unwrap_or(String::from_utf8_lossy(&done.stderr).trim())
        );
    }
    Ok(answer)
}
