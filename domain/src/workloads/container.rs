//! Checks what a spec says of how a pod runs, and puts it in the one form that is stored.
//!
//! Much of it ends up in a container engine's arguments, so each text has a grammar that leaves it nothing but data.

use std::collections::BTreeSet;

use allot_bus_schemas::{
    Port, Probe, PullPolicy, Refusal, Scheme, SeccompProfile, Security, ServiceType, Source,
    UidGidSource, WorkloadSpec,
    limits::{UPLOAD_BYTES, UPLOAD_PART_BYTES},
    privileges,
};

use super::{
    environment,
    needs::{check_faults, incomplete},
    storage,
};
use crate::names::{check_count, check_word};

const IMAGE_BYTES: usize = 512;
const PROBE_PATH_BYTES: usize = 1_024;
const MAX_PULL_SECRETS: usize = 16;
pub(super) const MAX_PORTS: usize = 64;
const MAX_GROUPS: usize = 256;
const MAX_PROBE_SECONDS: u32 = 3_600;

pub(super) fn normalise(
    spec: &mut WorkloadSpec,
    warnings: &mut Vec<String>,
) -> Result<(), Refusal> {
    check_program(spec)?;
    spec.upload
        .iter()
        .try_for_each(|own| check_upload(&own.sha256, own.parts))
        .map_err(|r| r.within("upload"))?;
    environment::normalise(&mut spec.environment_variables, warnings)
        .map_err(|r| r.within("environmentVariables"))?;
    check_count(spec.image_pull_secrets.len(), MAX_PULL_SECRETS, "pull secrets")?;
    if let Some(security) = &mut spec.security {
        normalise_security(security).map_err(|refusal| refusal.within("security"))?;
    }
    if spec.image.is_empty() {
        check_host_process(spec)?;
        // A policy's default may have given these.
        if std::mem::take(&mut spec.image_pull_policy) != 0 || !spec.image_pull_secrets.is_empty() {
            spec.image_pull_secrets.clear();
            warnings.push("it has no image, so how to pull one is left out".into());
        }
    } else if check_word::<PullPolicy>(spec.image_pull_policy, "imagePullPolicy")?
        == PullPolicy::Unspecified
    {
        let last = spec.image.rsplit('/').next().unwrap_or_default();
        let moves = !last.contains(':') || last.ends_with(":latest");
        spec.set_image_pull_policy(if moves {
            PullPolicy::Always
        } else {
            PullPolicy::IfNotPresent
        });
    }
    if !spec.image.is_empty() && spec.working_dir == "/" {
        warnings.push(
            "what it writes in its working directory / is lost when an attempt ends; any other folder is kept".into(),
        );
    }
    storage::normalise(spec, warnings).map_err(|refusal| refusal.within("storage"))?;
    let host_network = spec.security.as_ref().is_some_and(|security| security.host_network());
    normalise_ports(&mut spec.ports, host_network).map_err(|refusal| refusal.within("ports"))?;
    for port in spec.ports.iter().filter(|port| !port.is_public()) {
        warnings.push(format!(
            "port {} is published only on its node's loopback address; service-type NodePort opens it to all who can reach \
             the node",
            port.container
        ));
    }
    let probe = spec.probes.as_mut().and_then(|probes| probes.readiness.as_mut());
    probe
        .map_or(Ok(()), normalise_probe)
        .map_err(|refusal| refusal.within("readiness").within("probes"))
}

/// The digest becomes part of a subject.
pub fn check_upload(sha256: &str, parts: u32) -> Result<(), Refusal> {
    if sha256.len() != 64
        || !sha256.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
        || parts == 0
    {
        return Err(Refusal::invalid("it names no upload; `--upload DIR` makes one"));
    }
    check_count(parts as usize, UPLOAD_BYTES / UPLOAD_PART_BYTES, "parts of an upload")
}

fn check_program(spec: &WorkloadSpec) -> Result<(), Refusal> {
    if spec.command.first().map_or(spec.image.is_empty(), String::is_empty) {
        return Err(
            incomplete("there is nothing to run; give a command or an image").within("command")
        );
    }
    if spec
        .command
        .iter()
        .chain(&spec.args)
        .chain([&spec.working_dir])
        .any(|word| word.contains('\0'))
    {
        return Err(Refusal::invalid("a program cannot be given a NUL character; remove it")
            .within("command"));
    }
    if !spec.image.is_empty() && !is_image(&spec.image) {
        let problem = "it is not an image's name; write it like registry/name:tag, with the name in lower case";
        return Err(Refusal::invalid(problem).within("image"));
    }
    if !spec.working_dir.is_empty() && !spec.working_dir.starts_with('/') {
        return Err(Refusal::invalid("it is a path where the pod runs, so start it with /")
            .within("workingDir"));
    }
    Ok(())
}

/// `[HOST[:PORT]/]NAME[:TAG][@DIGEST]`. It leaves no room for podman's other transports, such as `oci:/path`.
fn is_image(text: &str) -> bool {
    let word = |text: &str| {
        text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let (named, digest) = text.split_once('@').unwrap_or((text, "sha256:0"));
    let (name, tag) =
        named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((named, "latest"));
    let (registry, path) = name.split_once('/').unwrap_or(("localhost", name));
    let (host, port) = registry.split_once(':').unwrap_or((registry, "0"));
    text.len() <= IMAGE_BYTES
        && digest.split_once(':').is_some_and(|(algorithm, hash)| word(algorithm) && word(hash))
        && word(tag)
        && word(host)
        && port.parse::<u16>().is_ok()
        && path.split('/').all(|part| word(part) && !part.contains(char::is_uppercase))
}

fn check_host_process(spec: &WorkloadSpec) -> Result<(), Refusal> {
    let security = spec.security.clone().unwrap_or_default();
    let own_user =
        matches!(security.uid_gid_source(), UidGidSource::Unspecified | UidGidSource::FromIdpToken);
    if !own_user {
        let problem = "a host process runs as its submitter; leave the user out, or give an image";
        return Err(incomplete(problem).within("security"));
    }
    let stated = [
        ("storage", spec.mounts().iter().any(|mount| !matches!(mount.source, Source::Volume(_)))),
        ("ports", !spec.ports.is_empty()),
        ("security.capabilities", security.capabilities.iter().any(|name| name != "IPC_LOCK")),
        ("security.readOnlyRootFilesystem", security.read_only_root_filesystem()),
        ("security.allowPrivilegeEscalation", security.allow_privilege_escalation()),
        ("security.seccompProfileType", security.seccomp_profile_type != 0),
        ("security.privileged", security.privileged()),
    ];
    match stated.into_iter().find(|(_, stated)| *stated) {
        Some((field, _)) => {
            Err(incomplete("that is for containers; give an image, or remove it").within(field))
        }
        None => Ok(()),
    }
}

fn normalise_security(security: &mut Security) -> Result<(), Refusal> {
    let capabilities = security.capabilities.iter().map(|name| privileges::read_capability(name));
    let capabilities: Result<BTreeSet<_>, _> = capabilities.collect();
    security.capabilities =
        capabilities.map_err(|refusal| refusal.within("capabilities"))?.into_iter().collect();
    check_word::<SeccompProfile>(security.seccomp_profile_type, "seccompProfileType")?;

    let groups = groups_of(security).map_err(|refusal| refusal.within("supplementalGroups"))?;
    let (uid, gid) = (security.run_as_uid, security.run_as_gid);
    let chosen = uid.is_some() || gid.is_some() || !groups.is_empty();
    let source = check_word::<UidGidSource>(security.uid_gid_source, "uidGidSource")?;
    let faults = [
        (
            chosen && source == UidGidSource::FromIdpToken,
            "uidGidSource",
            "make it custom, or leave out the ids",
        ),
        (
            security.run_as_non_root() && uid == Some(0),
            "runAsUid",
            "0 is root; give another, or leave out runAsNonRoot",
        ),
        (
            uid.iter().chain(&gid).chain(&groups).any(|id| *id > i32::MAX as u32),
            "runAsUid",
            "give ids below 2^31",
        ),
    ];
    let lacking = [
        (!chosen && source == UidGidSource::Custom, "uidGidSource", "give runAsUid too"),
        (gid.is_some() && uid.is_none(), "runAsGid", "give runAsUid too"),
    ];
    check_faults(&faults, &lacking)?;
    if chosen {
        security.set_uid_gid_source(UidGidSource::Custom);
    }
    Ok(())
}

pub(super) fn groups_of(security: &Security) -> Result<Vec<u32>, Refusal> {
    let words =
        security.supplemental_groups.split(',').map(str::trim).filter(|word| !word.is_empty());
    let groups: Result<Vec<u32>, _> = words.map(str::parse).collect();
    let groups = groups
        .map_err(|_| Refusal::invalid("give numbers with commas between them, such as 100,2001"))?;
    check_count(groups.len(), MAX_GROUPS, "supplemental groups").map(|()| groups)
}

pub(super) fn check_port(port: u32) -> Result<(), Refusal> {
    u16::try_from(port)
        .ok()
        .filter(|port| *port > 0)
        .map(drop)
        .ok_or_else(|| Refusal::invalid("give a port from 1 to 65535"))
}

fn normalise_ports(ports: &mut [Port], host_network: bool) -> Result<(), Refusal> {
    check_count(ports.len(), MAX_PORTS, "ports")?;
    if host_network && !ports.is_empty() {
        return Err(Refusal::invalid(
            "on the host's network a port needs no publishing; remove them",
        ));
    }
    let (mut inside, mut outside) = (BTreeSet::new(), BTreeSet::new());
    for port in ports {
        check_port(port.container).map_err(|refusal| refusal.within("container"))?;
        port.external.map_or(Ok(()), check_port).map_err(|refusal| refusal.within("external"))?;
        check_word::<ServiceType>(port.service_type, "serviceType")?;
        if port.external.is_some() {
            port.set_service_type(ServiceType::NodePort);
        }
        if !inside.insert(port.container)
            || port.external.is_some_and(|external| !outside.insert(external))
        {
            return Err(Refusal::invalid("a port is listed twice; list it once"));
        }
    }
    Ok(())
}

fn normalise_probe(probe: &mut Probe) -> Result<(), Refusal> {
    for (field, value, least) in [
        ("initialDelaySeconds", probe.initial_delay_seconds(), 0),
        ("periodSeconds", *probe.period_seconds.get_or_insert(10), 1),
        ("timeoutSeconds", *probe.timeout_seconds.get_or_insert(1), 1),
        ("successThreshold", *probe.success_threshold.get_or_insert(1), 1),
        ("failureThreshold", *probe.failure_threshold.get_or_insert(3), 1),
    ] {
        if !(least..=MAX_PROBE_SECONDS).contains(&value) {
            return Err(Refusal::invalid(format!(
                "give a number from {least} to {MAX_PROBE_SECONDS}"
            ))
            .within(field));
        }
    }
    let handler = probe.handler.get_or_insert_default();
    let checked = match (&mut handler.http_get, &handler.tcp_socket) {
        (None, Some(socket)) => check_port(socket.port),
        (Some(get), None)
            if get.path.len() > PROBE_PATH_BYTES
                || !get.path.chars().all(|c| c.is_ascii_graphic()) =>
        {
            Err(Refusal::invalid(
                "give a path such as /health, with spaces and other letters percent-encoded",
            ))
        }
        (Some(get), None) => {
            get.path = format!("/{}", get.path.trim_start_matches('/'));
            check_word::<Scheme>(get.scheme, "scheme").and_then(|_| check_port(get.port))
        }
        (None, None) => Err(incomplete("give httpGet or tcpSocket")),
        _ => Err(Refusal::invalid("give one of httpGet and tcpSocket")),
    };
    checked.map_err(|refusal| refusal.within("handler"))
}
