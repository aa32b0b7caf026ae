//! Checks the fields that say what a pod runs and how, whether in a container or as a host process.
//!
//! Many of these fields end up in a container engine's arguments. Each text must therefore match a
//! grammar that keeps the engine from mistaking it for an option.

use allot_bus_schemas::{
    PullPolicy, Refusal, Source, UidGidSource, WorkloadSpec,
    limits::{UPLOAD_BYTES, UPLOAD_PART_BYTES},
};

use super::{
    environment,
    fault::{Fault, incomplete, invalid},
    ports, security, storage,
};
use crate::{
    names::{check_count, check_word},
    within::Within,
};

const MAX_IMAGE_NAME_BYTES: usize = 512;
const MAX_PULL_SECRETS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Runtime {
    Container,
    HostProcess,
}

impl Runtime {
    /// Returns how a pod of a complete spec runs.
    pub fn of(spec: &WorkloadSpec) -> Self {
        if spec.image.is_empty() { Self::HostProcess } else { Self::Container }
    }
}

pub(super) fn normalise(
    spec: &mut WorkloadSpec,
    runtime: Runtime,
    warnings: &mut Vec<String>,
) -> Result<(), Fault> {
    check_program(spec, runtime)?;
    if let Some(upload) = &spec.upload {
        check_upload(&upload.sha256, upload.parts).within("upload")?;
    }
    environment::normalise(&mut spec.environment_variables, warnings)
        .within("environmentVariables")?;
    check_count(spec.image_pull_secrets.len(), MAX_PULL_SECRETS, "pull secrets")?;
    if let Some(security) = &mut spec.security {
        security::normalise(security).within("security")?;
    }
    match runtime {
        Runtime::Container => normalise_container(spec, warnings)?,
        Runtime::HostProcess => normalise_host_process(spec, warnings)?,
    }
    storage::normalise(spec, warnings).within("storage")?;
    ports::normalise_published(spec, warnings).within("ports")?;
    if let Some(probe) = spec.probes.as_mut().and_then(|probes| probes.readiness.as_mut()) {
        ports::normalise_probe(probe).within("probes.readiness")?;
    }
    Ok(())
}

/// Checks a reference to an upload, a folder that the submitter sent with `--upload`. The digest
/// becomes part of a NATS subject, so it must be hex.
pub fn check_upload(sha256: &str, parts: u32) -> Result<(), Refusal> {
    let is_hex = sha256.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
    if sha256.len() != 64 || !is_hex || parts == 0 {
        return Err(Refusal::invalid("it names no upload; `--upload DIR` makes one"));
    }
    check_count(parts as usize, UPLOAD_BYTES / UPLOAD_PART_BYTES, "parts of an upload")
}

fn check_program(spec: &WorkloadSpec, runtime: Runtime) -> Result<(), Fault> {
    let has_program = match spec.command.first() {
        Some(program) => !program.is_empty(),
        // A container without a command runs its image's entrypoint.
        None => runtime == Runtime::Container,
    };
    if !has_program {
        return incomplete("command", "there is nothing to run; give a command or an image");
    }
    let mut words = spec.command.iter().chain(&spec.args).chain([&spec.working_dir]);
    if words.any(|word| word.contains('\0')) {
        return invalid("command", "a program cannot be given a NUL character; remove it");
    }
    if !spec.image.is_empty() && !is_image_name(&spec.image) {
        return invalid(
            "image",
            "it is not an image's name; write it like registry/name:tag, with the name in lower \
             case",
        );
    }
    if !spec.working_dir.is_empty() && !spec.working_dir.starts_with('/') {
        return invalid("workingDir", "it is a path where the pod runs, so start it with /");
    }
    Ok(())
}

/// Accepts `[HOST[:PORT]/]NAME[:TAG][@DIGEST]`, and so none of podman's other transports, such as
/// `oci:/path`. A part that is absent is replaced by a valid placeholder before it is checked.
fn is_image_name(text: &str) -> bool {
    let is_word = |text: &str| {
        text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let (name_and_tag, digest) = text.split_once('@').unwrap_or((text, "sha256:0"));
    let (name, tag) = match name_and_tag.rsplit_once(':') {
        // A colon before a slash belongs to the registry's port.
        Some((name, tag)) if !tag.contains('/') => (name, tag),
        _ => (name_and_tag, "latest"),
    };
    let (registry, path) = name.split_once('/').unwrap_or(("localhost", name));
    let (host, port) = registry.split_once(':').unwrap_or((registry, "0"));
    text.len() <= MAX_IMAGE_NAME_BYTES
        && digest.split_once(':').is_some_and(|(method, hash)| is_word(method) && is_word(hash))
        && is_word(tag)
        && is_word(host)
        && port.parse::<u16>().is_ok()
        && path.split('/').all(|part| is_word(part) && !part.contains(char::is_uppercase))
}

fn normalise_container(spec: &mut WorkloadSpec, warnings: &mut Vec<String>) -> Result<(), Refusal> {
    let pull_policy: PullPolicy = check_word(spec.image_pull_policy, "imagePullPolicy")?;
    if pull_policy == PullPolicy::Unspecified {
        // As in Kubernetes, an image is pulled each time unless a tag or a digest pins it.
        let last_part = spec.image.rsplit('/').next().unwrap_or_default();
        let is_pinned = last_part.contains(':') && !last_part.ends_with(":latest");
        let default = if is_pinned { PullPolicy::IfNotPresent } else { PullPolicy::Always };
        spec.set_image_pull_policy(default);
    }
    if spec.working_dir == "/" {
        let warning = "what it writes in its working directory / is lost when an attempt ends; any \
                       other folder is kept";
        warnings.push(warning.into());
    }
    Ok(())
}

/// Checks a spec that has no image. The faults here count as incomplete, because an asset or a
/// policy may still supply an image.
fn normalise_host_process(
    spec: &mut WorkloadSpec,
    warnings: &mut Vec<String>,
) -> Result<(), Fault> {
    let user_source = spec.security.as_ref().map(|security| security.uid_gid_source());
    if matches!(user_source, Some(UidGidSource::Custom | UidGidSource::FromTheImage)) {
        let problem = "a host process runs as its submitter; leave the user out, or give an image";
        return incomplete("security", problem);
    }
    if let Some(field) = container_only_field(spec) {
        return incomplete(field, "that is for containers; give an image, or remove it");
    }
    // These are dropped and not refused, because a policy's default may have supplied them.
    if spec.image_pull_policy != 0 || !spec.image_pull_secrets.is_empty() {
        spec.image_pull_policy = 0;
        spec.image_pull_secrets.clear();
        warnings.push("it has no image, so its pull policy and pull secrets are ignored".into());
    }
    Ok(())
}

/// Returns the first field of the spec that only a container can honour.
fn container_only_field(spec: &WorkloadSpec) -> Option<&'static str> {
    let security = spec.security.clone().unwrap_or_default();
    if spec.mounts().iter().any(|mount| !matches!(mount.source, Source::Volume(_))) {
        Some("storage")
    } else if !spec.ports.is_empty() {
        Some("ports")
    } else if security.capabilities.iter().any(|name| name != "IPC_LOCK") {
        Some("security.capabilities")
    } else if security.read_only_root_filesystem() {
        Some("security.readOnlyRootFilesystem")
    } else if security.allow_privilege_escalation() {
        Some("security.allowPrivilegeEscalation")
    } else if security.seccomp_profile_type != 0 {
        Some("security.seccompProfileType")
    } else if security.privileged() {
        Some("security.privileged")
    } else {
        None
    }
}
