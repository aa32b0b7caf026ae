//! Attaching a pod's networks by CNI, and detaching them.
//!
//! An attachment is recorded in the folder of the run (one attempt of a pod) before it is made, and
//! the record is removed only once the attachment is undone. So after a crash at any point,
//! detaching every recorded network leaks no NIC and no address. A mount point keeps the pod's
//! namespace alive until then, since NICs could not be handed back from a namespace that had gone
//! with the pod.

use std::{
    fs::{self, File},
    path::PathBuf,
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

const PLUGIN_TIMEOUT: Duration = Duration::from_secs(60);

/// The name of the mount point that keeps the namespace alive.
const NAMESPACE_MOUNT: &str = "net";

/// The pod could not join the overlay, the private network of its gang (the pods that start
/// together with it). This error queues the pod again, since it may do better on another node, or
/// with the VXLAN ids of another attempt.
#[derive(Debug, thiserror::Error)]
#[error("cannot join its gang's network")]
pub struct NoOverlay;

/// Returns the mount point of the pod's network namespace. A pod has one if it has additional
/// networks, an overlay, or a firewall inside its namespace.
pub fn namespace(launch: &Launch) -> Option<PathBuf> {
    let is_needed = !launch.attachments.is_empty()
        || launch.gang_on(GangNetwork::Overlay).is_some()
        || (launch.firewall.is_some() && !launch.is_on_node_network());
    if is_needed { Some(launch.mount_folder().join(NAMESPACE_MOUNT)) } else { None }
}

/// Runs `work` in a network namespace. It uses a new thread, since a thread that has entered a
/// namespace stays there.
pub async fn within<T: Send + 'static>(
    namespace: File,
    work: impl FnOnce() -> T + Send + 'static,
) -> anyhow::Result<T> {
    let (sender, receiver) = oneshot::channel();
    thread::Builder::new().spawn(move || {
        let result = setns(namespace, CloneFlags::CLONE_NEWNET).map(|()| work());
        sender.send(result).ok();
    })?;
    receiver.await?.context("entering its network takes an agent that runs as root")
}

/// The record is empty while the network is being attached, and then holds the plugins' result.
fn record_name(index: usize) -> String {
    format!("network.{index}")
}

/// Attaches the pod's networks, in the namespace of its container or else in a new one.
pub async fn attach(
    folder: &Folder,
    launch: &Launch,
    container_namespace: Option<PathBuf>,
) -> anyhow::Result<()> {
    let Some(mount_point) = namespace(launch) else { return Ok(()) };
    let opened = match &container_namespace {
        Some(path) => File::open(path).map_err(anyhow::Error::from),
        None => new_namespace(),
    };
    mounts::bind(launch, NAMESPACE_MOUNT, &opened.context("cannot make its network namespace")?)?;
    if container_namespace.is_none() {
        let config = json!({"cniVersion": "0.3.1", "name": "lo", "type": "loopback"});
        Interface { launch, name: "lo" }.add(&config, &Value::Null).await?;
    }
    if let Some(gang) = launch.gang_on(GangNetwork::Overlay) {
        overlay::join(launch, gang, &mount_point).await.context(NoOverlay)?;
    }
    for (index, attachment) in launch.attachments.iter().enumerate() {
        let Attachment { network, interface, plugins } = attachment;
        let interface = Interface { launch, name: interface };
        folder.write(&record_name(index), b"")?;
        let mut result = Value::Null;
        for config in plugins {
            let added = interface.add(&serde_json::from_str(config)?, &result).await;
            result = added.with_context(|| format!("cannot attach the network {network}"))?;
        }
        folder.write(&record_name(index), result.to_string().as_bytes())?;
    }
    Ok(())
}

fn new_namespace() -> anyhow::Result<File> {
    let create = || {
        unshare(CloneFlags::CLONE_NEWNET)?;
        Ok(File::open("/proc/thread-self/ns/net")?)
    };
    thread::spawn(create).join().map_err(|_| anyhow!("its thread failed"))?
}

/// Returns whether any network may still be attached. [`detach`] removes the first record last.
pub fn is_attached(folder: &Folder) -> bool {
    folder.path().join(record_name(0)).exists()
}

/// Detaches the recorded networks in reverse order, and returns the first error.
///
/// After a failure the remaining networks are still detached, but their records stay for a retry.
pub async fn detach(folder: &Folder, launch: &Launch) -> anyhow::Result<()> {
    let mut outcome = Ok(());
    for (index, attachment) in launch.attachments.iter().enumerate().rev() {
        let Attachment { network, interface, plugins } = attachment;
        let interface = Interface { launch, name: interface };
        let record = folder.path().join(record_name(index));
        let Ok(recorded) = fs::read(&record) else { continue };
        // An attachment that was never completed has no result.
        let result = serde_json::from_slice(&recorded).unwrap_or(Value::Null);
        for config in plugins.iter().rev() {
            let deleted = interface.delete(serde_json::from_str(config)?, &result).await;
            let deleted = deleted.with_context(|| format!("cannot detach the network {network}"));
            outcome = outcome.and(deleted);
        }
        if outcome.is_ok() {
            fs::remove_file(record)?;
        }
    }
    outcome
}

/// One network interface of a pod, for which CNI plugins are called.
struct Interface<'a> {
    launch: &'a Launch,
    name: &'a str,
}

impl Interface<'_> {
    /// Returns the plugin's result. `previous` is that of the plugin before it, or null.
    async fn add(&self, config: &Value, previous: &Value) -> anyhow::Result<Value> {
        self.call(plugin_of(config), "ADD", config, previous).await
    }

    async fn delete(&self, mut config: Value, previous: &Value) -> anyhow::Result<()> {
        // Without a namespace, as after a reboot, the main plugin may do nothing. The address must
        // still be given back, so the IPAM plugin is called directly.
        let plugin = match config["ipam"]["type"].as_str() {
            Some(ipam_plugin) if self.existing_namespace().is_none() => ipam_plugin,
            _ => plugin_of(&config),
        };
        let Err(error) = self.call(plugin, "DEL", &config, previous).await else { return Ok(()) };
        // Trouble with the address must not keep the NIC from coming back, so try without IPAM.
        if config.as_object_mut().is_some_and(|fields| fields.remove("ipam").is_some()) {
            self.call(plugin_of(&config), "DEL", &config, previous).await.ok();
        }
        Err(error)
    }

    fn existing_namespace(&self) -> Option<PathBuf> {
        namespace(self.launch).filter(|path| path.exists())
    }

    async fn call(
        &self,
        plugin: &str,
        verb: &str,
        config: &Value,
        previous: &Value,
    ) -> anyhow::Result<Value> {
        let launch = self.launch;
        let mut config = config.clone();
        if !previous.is_null() {
            config["prevResult"] = previous.clone();
        }
        let program = find_plugin(&launch.cni_path, plugin)
            .with_context(|| format!("the plugin {plugin} is not installed"))?;
        let pod_arguments = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={}",
            launch.assignment.project,
            launch.pod_name()
        );
        let mut child = Command::new(program)
            .env("CNI_COMMAND", verb)
            .env("CNI_NETNS", self.existing_namespace().unwrap_or_default())
            .env("CNI_CONTAINERID", &launch.token)
            .env("CNI_IFNAME", self.name)
            .env("CNI_PATH", &launch.cni_path)
            .env("CNI_ARGS", pod_arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let exchange = async {
            let mut stdin = child.stdin.take().context("it has no input")?;
            stdin.write_all(config.to_string().as_bytes()).await?;
            // The plugin reads until its input is closed.
            drop(stdin);
            anyhow::Ok(child.wait_with_output().await?)
        };
        let output = timeout(PLUGIN_TIMEOUT, exchange)
            .await
            .with_context(|| format!("the plugin {plugin} does not answer"))??;
        // A plugin prints nothing for a deletion that succeeds.
        let answer = serde_json::from_slice(&output.stdout).unwrap_or(Value::Null);
        if !output.status.success() {
            let errors = String::from_utf8_lossy(&output.stderr);
            bail!("{plugin}: {}", answer["msg"].as_str().unwrap_or(errors.trim()));
        }
        Ok(answer)
    }
}

/// Returns the name of the plugin that a configuration is for. Without one, no plugin is found.
fn plugin_of(config: &Value) -> &str {
    config["type"].as_str().unwrap_or_default()
}
