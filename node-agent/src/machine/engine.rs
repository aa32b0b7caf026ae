//! The container engine, which is driven through its command line. Podman and Docker share nearly all of that.

use std::{path::Path, process::Stdio, time::Duration};

use allot_bus_schemas::Finding;
use anyhow::{Context, bail};
use prost::Message;
use serde_json::Value;
use tokio::{process::Command, time::timeout};

use super::programs::{on_path, output_of};
use crate::{Settings, cgroups::Cgroups, pods::firewall};

/// For every command but pulling and waiting. Creating a container of a large image can take minutes.
const TIMEOUT: Duration = Duration::from_secs(600);
const TIMEOUT_AT_START: Duration = Duration::from_secs(10);

#[derive(Clone, Message)]
pub struct Engine {
    #[prost(string, tag = 1)]
    program: String,
    #[prost(bool, tag = 2)]
    pub docker: bool,
    /// Those that come before its subcommand.
    #[prost(string, repeated, tag = 3)]
    options: Vec<String>,
    /// Empty for its own default.
    #[prost(string, tag = 4)]
    pub network: String,
    /// It can put a container beneath a cgroup of the agent's.
    #[prost(bool, tag = 5)]
    pub takes_cgroup: bool,
    #[prost(bool, tag = 6)]
    pub reads_cdi: bool,
    #[prost(uint32, tag = 7)]
    pub major: u32,
    #[prost(uint32, tag = 8)]
    pub minor: u32,
}

impl Engine {
    /// `Ok(None)` if the operator wants none.
    pub async fn find(
        settings: &Settings,
        cgroups: Option<&Cgroups>,
    ) -> Result<Option<Self>, Finding> {
        let program = match &settings.container_engine {
            Some(stated) if stated.as_os_str() == "none" => return Ok(None),
            Some(stated) => on_path(stated),
            None => on_path("podman").or_else(|| on_path("docker")),
        };
        let remedy = "install podman and catatonit, or Docker; or give --container-engine none";
        let name = settings.container_engine.as_deref().unwrap_or(Path::new("podman")).display();
        let program = program.ok_or_else(|| {
            Finding::new("no-containers", format!("{name} is not installed"), remedy)
        })?;
        let examined = timeout(TIMEOUT_AT_START, Self::examine(&program, settings, cgroups)).await;
        examined.context("it does not answer").flatten().map(Some).map_err(|error| {
            Finding::new(
                "no-containers",
                format!("{} does not work: {error:#}", program.display()),
                "try it by hand as the agent's user, or name another with --container-engine",
            )
        })
    }

    async fn examine(
        program: &Path,
        settings: &Settings,
        cgroups: Option<&Cgroups>,
    ) -> anyhow::Result<Self> {
        let network = settings.container_network.clone().unwrap_or_default();
        let mut engine = Self {
            program: program.to_str().context("its path is not UTF-8")?.to_owned(),
            network,
            ..Self::default()
        };
        let version = engine.ask(&["--version"]).await?;
        let mut numbers = version.split([' ', '.']).filter_map(|word| word.parse().ok());
        (engine.major, engine.minor) = numbers.next().zip(numbers.next()).unwrap_or_default();
        engine.docker = version.starts_with("Docker");
        if engine.docker {
            let info: Value =
                serde_json::from_str(&engine.ask(&["info", "--format={{json .}}"]).await?)?;
            if let Some(error) = info["ServerErrors"][0].as_str() {
                bail!("{error}");
            }
            engine.takes_cgroup = info["CgroupDriver"] == "cgroupfs";
            engine.reads_cdi = info["CDISpecDirs"][0].is_string();
        } else if nix::unistd::geteuid().is_root() {
            // It cannot start a container beneath a cgroup that has no controllers, so then it goes its own way.
            engine.takes_cgroup =
                cgroups.is_some_and(|cgroups| ["cpu", "pids"].iter().all(|own| cgroups.has(own)));
            engine.options.extend(engine.takes_cgroup.then(|| "--cgroup-manager=cgroupfs".into()));
            // Podman prefers crun, which refuses a machine with both versions of cgroups.
            if cgroups.is_some_and(Cgroups::is_hybrid) && on_path("runc").is_some() {
                engine.options.push("--runtime=runc".into());
            }
        }
        // Without firewalls, every container on the engine's network could reach every other.
        if nix::unistd::geteuid().is_root() && !firewall::is_available() && engine.network != "host"
        {
            engine.network = "none".into();
        }
        // Podman opens its store only for a real command. The many agents of `allot up` would queue for that.
        if !engine.docker && !settings.is_personal() {
            engine.ask(&["ps", "--quiet"]).await?;
        }
        if !["", "none", "host"].contains(&engine.network.as_str()) {
            engine.inspect("network", &engine.network).await.context("--container-network")?;
        }
        Ok(engine)
    }

    pub fn finding(&self, settings: &Settings) -> Option<Finding> {
        (self.network == "none" && settings.container_network.as_deref() != Some("none")).then(
            || {
                Finding::new(
                    "no-container-network",
                    "containers cannot be kept apart without nftables, so they have no network",
                    "install nftables and iptables, and restart the agent",
                )
            },
        )
    }

    pub fn command(&self, words: &[impl AsRef<str>]) -> Command {
        let mut command = Command::new(&self.program);
        command
            .args(&self.options)
            .args(words.iter().map(AsRef::as_ref))
            .stdin(Stdio::null())
            .kill_on_drop(true);
        command
    }

    /// Otherwise some bytes of a program's input would end the engine's process. Docker cannot do without any.
    pub fn no_detach_keys(&self) -> &'static str {
        if self.docker {
            "--detach-keys=ctrl-_,ctrl-^,ctrl-_,ctrl-^,ctrl-_"
        } else {
            "--detach-keys="
        }
    }

    /// What it prints, or else its complaint.
    pub async fn ask(&self, words: &[impl AsRef<str>]) -> anyhow::Result<String> {
        Self::finish(&mut self.command(words), TIMEOUT).await
    }

    pub async fn finish(command: &mut Command, patience: Duration) -> anyhow::Result<String> {
        output_of(command, patience, |line| !line.contains("--help")).await
    }

    /// `kind` is `image`, `container` or `network`.
    pub async fn inspect(&self, kind: &str, name: &str) -> anyhow::Result<Value> {
        let mut found: Vec<Value> =
            serde_json::from_str(&self.ask(&[kind, "inspect", "--", name]).await?)?;
        found.pop().context("the container engine does not know it")
    }
}
