//! The flags of `submit` that say how a pod runs on its node.

use allot_bus_schemas::{
    HostPath, HttpGet, Port, Probe, ProbeHandler, Probes, PullPolicy, SeccompProfile, Security, ServiceType, Storage,
    TcpSocket, UidGidSource, Word, WorkloadSpec,
};
use clap::Args;
use nix::unistd::{getgid, getuid};

use crate::arguments::word;

#[derive(Args)]
#[command(next_help_heading = "Container")]
pub struct Container {
    /// Always, IfNotPresent or Never [default: Always for the tag latest, else IfNotPresent]
    #[arg(long, value_name = "POLICY", value_parser = word::<PullPolicy>)]
    image_pull_policy: Option<PullPolicy>,
    /// Mount a folder of the node, such as path=/data,mount=/data,readwrite
    #[arg(long, value_name = "FIELDS", value_parser = host_path)]
    host_path: Vec<HostPath>,
    /// Publish a port on the node, such as container=8080 or container=8080,external=30080
    #[arg(long, value_name = "FIELDS", value_parser = port)]
    port: Vec<Port>,
    /// It is ready once this port takes connections, or with PORT/PATH once it answers that GET
    #[arg(long, value_name = "PORT[/PATH]", value_parser = probe)]
    readiness_probe: Option<Probe>,
    /// Give it an empty HOME
    #[arg(long)]
    create_home_dir: bool,
    /// A Linux capability, such as IPC_LOCK
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    capability: Vec<String>,
    /// Run with your UID and GID on this machine
    #[arg(long, conflicts_with_all = ["run_as_uid", "run_as_gid", "uid_gid_source"])]
    run_as_user: bool,
    #[arg(long, value_name = "UID")]
    run_as_uid: Option<u32>,
    #[arg(long, value_name = "GID")]
    run_as_gid: Option<u32>,
    #[arg(long, value_name = "GIDS")]
    supplemental_groups: Option<String>,
    /// fromTheImage, or fromIdpToken for your UID in the cluster [default: that with a host path, else the image's]
    #[arg(long, value_name = "SOURCE", value_parser = word::<UidGidSource>)]
    uid_gid_source: Option<UidGidSource>,
    /// Do not start if it would run as root
    #[arg(long)]
    run_as_non_root: bool,
    #[arg(long)]
    read_only_root_filesystem: bool,
    /// Let programs such as sudo gain privileges inside it
    #[arg(long)]
    allow_privilege_escalation: bool,
    /// RuntimeDefault or Unconfined
    #[arg(long, value_name = "PROFILE", value_parser = word::<SeccompProfile>)]
    seccomp_profile: Option<SeccompProfile>,
    #[arg(long)]
    privileged: bool,
    #[arg(long)]
    host_network: bool,
    #[arg(long)]
    host_ipc: bool,
}

/// A field without `=` has the value `true`.
fn fields(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split(',').map(|field| field.split_once('=').unwrap_or((field, "true")))
}

fn host_path(text: &str) -> Result<HostPath, String> {
    let mut mount = HostPath::default();
    for (name, value) in fields(text) {
        match name {
            "path" => value.clone_into(&mut mount.path),
            "mount" => value.clone_into(&mut mount.mount_path),
            "readwrite" => mount.read_only = Some(!value.parse::<bool>().map_err(|_| "readwrite is true or false")?),
            other => return Err(format!("{other:?} is not known; write it like path=/data,mount=/data,readwrite")),
        }
    }
    if mount.mount_path.is_empty() {
        mount.mount_path.clone_from(&mount.path);
    }
    Ok(mount)
}

fn number(text: &str) -> Result<u32, String> {
    text.parse().map_err(|_| format!("{text:?} is not a port; give a number"))
}

fn port(text: &str) -> Result<Port, String> {
    let mut port = Port::default();
    for (name, value) in fields(text) {
        match name {
            "container" => port.container = number(value)?,
            "external" => port.external = Some(number(value)?),
            "service-type" => port.set_service_type(ServiceType::from_word(value)?),
            other => return Err(format!("{other:?} is not known; write it like container=8080,external=30080")),
        }
    }
    Ok(port)
}

fn probe(text: &str) -> Result<Probe, String> {
    let handler = match text.split_once('/') {
        Some((port, path)) => ProbeHandler {
            http_get: Some(HttpGet { path: path.to_owned(), port: number(port)?, scheme: 0 }),
            tcp_socket: None,
        },
        None => ProbeHandler { http_get: None, tcp_socket: Some(TcpSocket { port: number(text)? }) },
    };
    Ok(Probe { handler: Some(handler), ..Probe::default() })
}

impl Container {
    /// With only these flags' fields set.
    pub fn into_spec(self) -> WorkloadSpec {
        let security = Security {
            uid_gid_source: self.uid_gid_source.unwrap_or_default().into(),
            run_as_uid: self.run_as_user.then(|| getuid().as_raw()).or(self.run_as_uid),
            run_as_gid: self.run_as_user.then(|| getgid().as_raw()).or(self.run_as_gid),
            supplemental_groups: self.supplemental_groups.unwrap_or_default(),
            run_as_non_root: self.run_as_non_root,
            capabilities: self.capability,
            read_only_root_filesystem: self.read_only_root_filesystem,
            allow_privilege_escalation: self.allow_privilege_escalation,
            seccomp_profile_type: self.seccomp_profile.unwrap_or_default().into(),
            privileged: self.privileged,
            host_network: self.host_network,
            host_ipc: self.host_ipc,
        };
        WorkloadSpec {
            image_pull_policy: self.image_pull_policy.unwrap_or_default().into(),
            security: Some(security).filter(|security| *security != Security::default()),
            storage: (!self.host_path.is_empty()).then_some(Storage { host_path: self.host_path }),
            ports: self.port,
            probes: self.readiness_probe.map(|probe| Probes { readiness: Some(probe) }),
            create_home_dir: self.create_home_dir,
            ..WorkloadSpec::default()
        }
    }
}
