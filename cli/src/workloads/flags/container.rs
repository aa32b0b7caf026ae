//! The flags that say how a container runs on its node. A few also apply to a host process, which
//! is a pod that runs without an image.

use allot_bus_schemas::{
    ExposedUrl, HttpGet, Port, Probe, ProbeHandler, Probes, PullPolicy, PullSecret, SeccompProfile,
    Security, ServiceType, TcpSocket, UidGidSource, WorkloadSpec,
};
use clap::Args;
use nix::unistd::{getgid, getuid};

use super::{
    fields::{Fields, port_number},
    traits::SpecFlags,
};
use crate::{
    parsers::{if_specified, word},
    switch::Switch,
};

#[derive(Args)]
#[command(next_help_heading = "Container")]
pub struct Container {
    /// When to pull the image: Always, IfNotPresent or Never [default: Always if the tag is latest,
    /// and IfNotPresent otherwise]
    #[arg(long, value_name = "POLICY", value_parser = word::<PullPolicy>)]
    image_pull_policy: Option<PullPolicy>,
    /// Pull the image with this credential, which must have the type registry
    #[arg(long, value_name = "CREDENTIAL")]
    image_pull_secret: Vec<String>,
    /// Publish a container's port on its node, such as container=8080 or
    /// container=8080,external=30080
    #[arg(long, value_name = "FIELDS", value_parser = port)]
    port: Vec<Port>,
    /// Give a port a URL for browsers, such as 8888 or
    /// container=8888,authusers=ann:bo,authgroups=ml. A host process must listen on $PORT
    #[arg(long, value_name = "FIELDS", value_parser = exposed_url)]
    external_url: Vec<ExposedUrl>,
    /// Count a pod as ready once PORT accepts connections, or once a GET of PORT/PATH succeeds.
    /// This also works for host processes
    #[arg(long, value_name = "PORT[/PATH]", value_parser = probe)]
    readiness_probe: Option<Probe>,
    /// Add these Linux capabilities, such as IPC_LOCK, separated by commas
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    capability: Vec<String>,
    /// Run with the UID and GID that you have on this machine
    #[arg(long, conflicts_with_all = ["run_as_uid", "run_as_gid", "uid_gid_source"])]
    run_as_user: bool,
    /// Run with this user id
    #[arg(long, value_name = "UID")]
    run_as_uid: Option<u32>,
    /// Run with this primary group id
    #[arg(long, value_name = "GID")]
    run_as_gid: Option<u32>,
    /// Run with these additional group ids
    #[arg(long, value_name = "GIDS")]
    supplemental_groups: Option<String>,
    /// Where the UID and GID come from: fromTheImage, or fromIdpToken for those that Allot has
    /// recorded for your user
    /// [default: fromIdpToken if shared storage is mounted, and fromTheImage otherwise]
    #[arg(long, value_name = "SOURCE", value_parser = word::<UidGidSource>)]
    uid_gid_source: Option<UidGidSource>,
    /// Refuse to start the container if it would run as root
    #[arg(long, switch())]
    run_as_non_root: Option<bool>,
    /// Make the image's files read-only, so that the container can write only to its mounts
    #[arg(long, switch())]
    read_only_root_filesystem: Option<bool>,
    /// Let programs such as sudo gain privileges inside the container
    #[arg(long, switch())]
    allow_privilege_escalation: Option<bool>,
    /// The filter for system calls: RuntimeDefault or Unconfined
    #[arg(long, value_name = "PROFILE", value_parser = word::<SeccompProfile>)]
    seccomp_profile: Option<SeccompProfile>,
    /// Run the container without any confinement. This needs the privilege `privileged`
    #[arg(long, switch())]
    privileged: Option<bool>,
    /// Share the node's network. This needs the privilege `host-network`
    #[arg(long, switch())]
    host_network: Option<bool>,
    /// Share the node's shared memory. This needs the privilege `host-ipc`
    #[arg(long, switch())]
    host_ipc: Option<bool>,
}

fn port(text: &str) -> Result<Port, String> {
    let fields = Fields::parse(text, "container=8080,external=30080,service-type=NodePort")?;
    Ok(Port {
        container: port_number(&fields.text("container"))?,
        external: fields.get("external").map(port_number).transpose()?,
        service_type: fields.word::<ServiceType>("service-type")?,
        exclude: false,
    })
}

fn exposed_url(text: &str) -> Result<ExposedUrl, String> {
    if let Ok(container) = text.parse() {
        return Ok(ExposedUrl { container, ..ExposedUrl::default() });
    }
    let fields = Fields::parse(text, "container=8888,authusers=ann:bo,authgroups=ml")?;
    Ok(ExposedUrl {
        container: port_number(&fields.text("container"))?,
        authorized_users: fields.list("authusers"),
        authorized_groups: fields.list("authgroups"),
        ..ExposedUrl::default()
    })
}

fn probe(text: &str) -> Result<Probe, String> {
    let handler = match text.split_once('/') {
        Some((port, path)) => ProbeHandler {
            http_get: Some(HttpGet { path: path.to_owned(), port: port_number(port)?, scheme: 0 }),
            tcp_socket: None,
        },
        None => ProbeHandler {
            http_get: None,
            tcp_socket: Some(TcpSocket { port: port_number(text)? }),
        },
    };
    Ok(Probe { handler: Some(handler), ..Probe::default() })
}

impl SpecFlags for Container {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        let security = Security {
            uid_gid_source: self.uid_gid_source.unwrap_or_default().into(),
            run_as_uid: if self.run_as_user { Some(getuid().as_raw()) } else { self.run_as_uid },
            run_as_gid: if self.run_as_user { Some(getgid().as_raw()) } else { self.run_as_gid },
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
        spec.security = if_specified(security).map(Box::new);
        spec.ports = self.port;
        spec.exposed_urls = self.external_url;
        Ok(())
    }
}
