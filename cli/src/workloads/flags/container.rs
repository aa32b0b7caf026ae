//! The flags that say how a container runs on its node.

use allot_bus_schemas::{
    ExposedUrl, HttpGet, Port, Probe, ProbeHandler, Probes, PullPolicy, PullSecret, SeccompProfile,
    Security, ServiceType, TcpSocket, UidGidSource, WorkloadSpec,
};
use clap::Args;
use nix::unistd::{getgid, getuid};

use super::{Fields, Flags, stated};
use crate::arguments::word;

#[derive(Args)]
#[command(next_help_heading = "Container")]
pub struct Container {
    /// Always, IfNotPresent or Never [default: Always for the tag latest, else IfNotPresent]
    #[arg(long, value_name = "POLICY", value_parser = word::<PullPolicy>)]
    image_pull_policy: Option<PullPolicy>,
    /// A credential of the type registry, to pull with
    #[arg(long, value_name = "CREDENTIAL")]
    image_pull_secret: Vec<String>,
    /// Publish a port on the node, such as container=8080 or container=8080,external=30080
    #[arg(long, value_name = "FIELDS", value_parser = port)]
    port: Vec<Port>,
    /// Give a port a URL for browsers, such as 8888 or container=8888,authusers=ann:bo,authgroups=ml. Host processes listen on $PORT
    #[arg(long, value_name = "FIELDS", value_parser = exposed)]
    external_url: Vec<ExposedUrl>,
    /// It is ready once this port takes connections, or with PORT/PATH once it answers that GET. Host processes can have one too
    #[arg(long, value_name = "PORT[/PATH]", value_parser = probe)]
    readiness_probe: Option<Probe>,
    /// A Linux capability, such as IPC_LOCK
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    capability: Vec<String>,
    /// Run with your UID and GID on this machine
    #[arg(long, conflicts_with_all = ["run_as_uid", "run_as_gid", "uid_gid_source"])]
    run_as_user: bool,
    /// The user that it runs as
    #[arg(long, value_name = "UID")]
    run_as_uid: Option<u32>,
    /// Its main group
    #[arg(long, value_name = "GID")]
    run_as_gid: Option<u32>,
    /// Its further groups
    #[arg(long, value_name = "GIDS")]
    supplemental_groups: Option<String>,
    /// fromTheImage, or fromIdpToken for your UID in the cluster [default: that with shared storage, else the image's]
    #[arg(long, value_name = "SOURCE", value_parser = word::<UidGidSource>)]
    uid_gid_source: Option<UidGidSource>,
    /// Do not start if it would run as root
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    run_as_non_root: Option<bool>,
    /// It can write only to what it mounts
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    read_only_root_filesystem: Option<bool>,
    /// Let programs such as sudo gain privileges inside it
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    allow_privilege_escalation: Option<bool>,
    /// RuntimeDefault or Unconfined
    #[arg(long, value_name = "PROFILE", value_parser = word::<SeccompProfile>)]
    seccomp_profile: Option<SeccompProfile>,
    /// Lift all confinement; it takes the privilege
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    privileged: Option<bool>,
    /// Share the node's network; it takes the privilege
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    host_network: Option<bool>,
    /// Share the node's shared memory; it takes the privilege
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    host_ipc: Option<bool>,
}

pub fn number(text: &str) -> Result<u32, String> {
    text.parse().map_err(|_| format!("{text:?} is not a port; give a number"))
}

fn port(text: &str) -> Result<Port, String> {
    let own = Fields::read(text, "container=8080,external=30080,service-type=NodePort")?;
    let (container, external) =
        (number(&own.text("container"))?, own.get("external").map(number).transpose()?);
    Ok(Port {
        container,
        external,
        service_type: own.word::<ServiceType>("service-type")?,
        exclude: false,
    })
}

fn exposed(text: &str) -> Result<ExposedUrl, String> {
    if let Ok(container) = text.parse() {
        return Ok(ExposedUrl { container, ..ExposedUrl::default() });
    }
    let own = Fields::read(text, "container=8888,authusers=ann:bo,authgroups=ml")?;
    let (authorized_users, authorized_groups) = (own.list("authusers"), own.list("authgroups"));
    Ok(ExposedUrl {
        container: number(&own.text("container"))?,
        authorized_users,
        authorized_groups,
        ..ExposedUrl::default()
    })
}

fn probe(text: &str) -> Result<Probe, String> {
    let handler = match text.split_once('/') {
        Some((port, path)) => ProbeHandler {
            http_get: Some(HttpGet { path: path.to_owned(), port: number(port)?, scheme: 0 }),
            tcp_socket: None,
        },
        None => {
            ProbeHandler { http_get: None, tcp_socket: Some(TcpSocket { port: number(text)? }) }
        }
    };
    Ok(Probe { handler: Some(handler), ..Probe::default() })
}

impl Flags for Container {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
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
        spec.image_pull_policy = self.image_pull_policy.unwrap_or_default().into();
        spec.image_pull_secrets =
            self.image_pull_secret.into_iter().map(|name| PullSecret { name }).collect();
        spec.probes = self.readiness_probe.map(|probe| Probes { readiness: Some(probe) }.into());
        (spec.security, spec.ports, spec.exposed_urls) =
            (stated(security).map(Box::new), self.port, self.external_url);
        Ok(())
    }
}
