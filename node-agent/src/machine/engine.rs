//! Finds the container engine, and drives it through its command line. Podman and Docker have
//! nearly the same command line.

use std::{path::Path, process::Stdio, time::Duration};

use allot_bus_schemas::Finding;
use anyhow::{Context, bail};
use nix::unistd::geteuid;
use prost::Message;
use serde_json::Value;
use tokio::{process::Command, time::timeout};

use super::programs::{on_path, output_of};
use crate::{Settings, cgroups::Cgroups, pods::firewall};

/// The timeout of every command except those that pull an image or wait for a container. It is long
/// because creating a container from a large image can take minutes.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(600);

/// The timeout for finding out whether the engine works, which holds up the agent's start.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Message)]
pub struct Engine {
    #[prost(string, tag = 1)]
    program: String,
    #[prost(bool, tag = 2)]
    pub docker: bool,
    /// The options that come before the subcommand.
    #[prost(string, repeated, tag = 3)]
    options: Vec<String>,
    /// The network that containers join. This is empty for the engine's default.
    #[prost(string, tag = 4)]
    pub network: String,
    /// Whether the engine can put a container beneath one of the agent's cgroups.
    #[prost(bool, tag = 5)]
    pub takes_cgroup: bool,
    /// Whether Docker has CDI turned on. This is not set for Podman, which always reads CDI.
    #[prost(bool, tag = 6)]
    pub reads_cdi: bool,
    #[prost(uint32, tag = 7)]
    pub major: u32,
    #[prost(uint32, tag = 8)]
    pub minor: u32,
}

impl Engine {
    /// Returns `Ok(None)` if the operator wants no engine, and a finding if none works.
    pub async fn find(
        settings: &Settings,
        cgroups: Option<&Cgroups>,
    ) -> Result<Option<Self>, Finding> {
        let program = match &settings.container_engine {
            Some(specified) if specified.as_os_str() == "none" => return Ok(None),
            Some(specified) => on_path(specified),
            None => on_path("podman").or_else(|| on_path("docker")),
        };
        let Some(program) = program else {
            let name = settings.container_engine.as_deref().unwrap_or(Path::new("podman"));
            return Err(Finding::new(
                "no-containers",
                format!("{} is not installed", name.display()),
                "install podman and catatonit, or Docker; or give --container-engine none",
            ));
        };
        let probed = timeout(PROBE_TIMEOUT, Self::probe(&program, settings, cgroups)).await;
        match probed.context("it does not answer").flatten() {
            Ok(engine) => Ok(Some(engine)),
            Err(error) => Err(Finding::new(
                "no-containers",
                format!("{} does not work: {error:#}", program.display()),
                "try it by hand as the agent's user, or name another with --container-engine",
            )),
        }
    }

    async fn probe(
        program: &Path,
        settings: &Settings,
        cgroups: Option<&Cgroups>,
    ) -> anyhow::Result<Self> {
        let mut engine = Self {
            program: program.to_str().context("its path is not UTF-8")?.to_owned(),
            network: settings.container_network.clone().unwrap_or_default(),
            ..Self::default()
        };
        let version = engine.ask(&["--version"]).await?;
        let numbers: Vec<u32> =
            version.split([' ', '.']).filter_map(|word| word.parse().ok()).collect();
        if let [major, minor, ..] = numbers[..] {
            engine.major = major;
            engine.minor = minor;
        }
        engine.docker = version.starts_with("Docker");

        let is_root = geteuid().is_root();
        if engine.docker {
            engine.read_docker_info().await?;
        } else if is_root && let Some(cgroups) = cgroups {
            engine.choose_podman_options(cgroups);
        }
        // Without firewalls, every container on the engine's network could reach every other.
        if is_root && !firewall::is_available() && engine.network != "host" {
            engine.network = "none".into();
        }
        // Podman opens its store only for a real command, so one is tried. The many agents of
        // `allot up` skip that, because they would queue for the one store that they share.
        if !engine.docker && !settings.is_personal() {
            engine.ask(&["ps", "--quiet"]).await?;
        }
        if !["", "none", "host"].contains(&engine.network.as_str()) {
            engine.inspect("network", &engine.network).await.context("--container-network")?;
        }
        Ok(engine)
    }

    async fn read_docker_info(&mut self) -> anyhow::Result<()> {
        let info: Value = serde_json::from_str(&self.ask(&["info", "--format={{json .}}"]).await?)?;
        if let Some(error) = info["ServerErrors"][0].as_str() {
            bail!("{error}");
        }
        self.takes_cgroup = info["CgroupDriver"] == "cgroupfs";
        self.reads_cdi = info["CDISpecDirs"][0].is_string();
        Ok(())
    }

    fn choose_podman_options(&mut self, cgroups: &Cgroups) {
        // Podman cannot start a container beneath a cgroup that lacks these controllers. It is then
        // left to choose the cgroup itself.
        self.takes_cgroup = cgroups.has("cpu") && cgroups.has("pids");
        if self.takes_cgroup {
            self.options.push("--cgroup-manager=cgroupfs".into());
        }
        // Podman prefers crun, which refuses a machine with both versions of cgroups.
        if cgroups.is_hybrid() && on_path("runc").is_some() {
            self.options.push("--runtime=runc".into());
        }
    }

    /// Returns a finding if containers have no network although the operator wants one.
    pub fn network_problem(&self, settings: &Settings) -> Option<Finding> {
        if self.network != "none" || settings.container_network.as_deref() == Some("none") {
            return None;
        }
        Some(Finding::new(
            "no-container-network",
            "containers cannot be kept apart without nftables, so they have no network",
            "install nftables and iptables, and restart the agent",
        ))
    }

    pub fn command(&self, arguments: &[impl AsRef<str>]) -> Command {
        let mut command = Command::new(&self.program);
        command
            .args(&self.options)
            .args(arguments.iter().map(AsRef::as_ref))
            .stdin(Stdio::null())
            .kill_on_drop(true);
        command
    }

    /// Returns the option that keeps bytes in a program's input from detaching the engine's client.
    /// Docker insists on some sequence of keys, so it gets an unlikely one.
    pub fn no_detach_keys(&self) -> &'static str {
        if self.docker {
            "--detach-keys=ctrl-_,ctrl-^,ctrl-_,ctrl-^,ctrl-_"
        } else {
            "--detach-keys="
        }
    }

    /// Runs the engine with these arguments, and returns its output or its error message.
    pub async fn ask(&self, arguments: &[impl AsRef<str>]) -> anyhow::Result<String> {
        Self::finish(&mut self.command(arguments), COMMAND_TIMEOUT).await
    }

    /// Runs a command from [`Self::command`]. The engine's advice to try `--help` is not an error
    /// message, and is skipped.
    pub async fn finish(command: &mut Command, timeout: Duration) -> anyhow::Result<String> {
        output_of(command, timeout, |line| !line.contains("--help")).await
    }

    /// Returns the engine's description of an `image`, a `container` or a `network`.
    pub async fn inspect(&self, kind: &str, name: &str) -> anyhow::Result<Value> {
        let mut found: Vec<Value> =
            serde_json::from_str(&self.ask(&[kind, "inspect", "--", name]).await?)?;
        found.pop().context("the container engine does not know it")
    }
}
