//! A pod's secrets on its node. They pass from process to process over sockets and pipes, and never
//! touch the disk.

use std::{
    io::{self, Read},
    os::{fd::AsFd, unix::net::UnixStream},
};

use allot_bus_schemas::{KeyOf, PodSecrets, Source, Values, WorkloadSpec};
use anyhow::{Context, bail, ensure};
use prost::Message;

use super::launch::Launch;

/// Returns whether the agent must fetch secrets or config maps before it starts this pod.
pub fn are_needed(spec: &WorkloadSpec) -> bool {
    let needs_secrets = |source| match source {
        Source::Git(git) => !git.password_secret.is_empty(),
        Source::S3(s3) => !s3.access_key_secret.is_empty(),
        source => matches!(source, Source::Secret(_) | Source::ConfigMap(_)),
    };
    spec.environment_variables.iter().any(|variable| variable.pod_field_ref.is_none())
        || !spec.image_pull_secrets.is_empty()
        || spec.mounts().iter().any(|mount| needs_secrets(mount.source))
}

/// Encodes the secrets with their length first, so that the shim (the process that supervises the
/// pod) can tell if the agent died halfway through sending them.
pub fn framed(secrets: &PodSecrets) -> Vec<u8> {
    secrets.encode_length_delimited_to_vec()
}

/// Reads what [`framed`] has encoded, until the sender shuts the socket down.
pub fn receive(socket: impl AsFd) -> io::Result<PodSecrets> {
    let mut bytes = Vec::new();
    UnixStream::from(socket.as_fd().try_clone_to_owned()?).read_to_end(&mut bytes)?;
    Ok(PodSecrets::decode_length_delimited(bytes.as_slice())?)
}

pub fn credential<'a>(secrets: &'a PodSecrets, name: &str, key: &str) -> anyhow::Result<&'a [u8]> {
    value_in(secrets.credentials.get(name), name, key)
}

/// Returns a value as text, without the line break that a file leaves at its end.
pub fn credential_text<'a>(
    secrets: &'a PodSecrets,
    name: &str,
    key: &str,
) -> anyhow::Result<&'a str> {
    match str::from_utf8(credential(secrets, name, key)?) {
        Ok(text) if !text.contains('\0') => Ok(text.trim_end_matches(['\r', '\n'])),
        _ => bail!("the {key} of {name} is not text"),
    }
}

fn value_in<'a>(source: Option<&'a Values>, name: &str, key: &str) -> anyhow::Result<&'a [u8]> {
    let value = source.and_then(|source| source.values.get(key));
    Ok(value.with_context(|| format!("{name} has no key {key}"))?)
}

/// Returns the variables that the pod's spec names, with their values.
pub fn environment(
    launch: &Launch,
    secrets: &PodSecrets,
) -> anyhow::Result<Vec<(String, Vec<u8>)>> {
    let mut variables = Vec::new();
    for variable in launch.spec().environment_variables {
        let value = if let Some(KeyOf { name, key }) = &variable.secret {
            credential(secrets, name, key)?.to_vec()
        } else if let Some(KeyOf { name, key }) = &variable.config_map {
            value_in(secrets.config_maps.get(name), name, key)?.to_vec()
        } else if let Some(field) = &variable.pod_field_ref {
            pod_field(launch, &field.path).into_bytes()
        } else {
            // A literal value may be secret too, so it comes with the secrets and not in the spec.
            secrets.environment.get(&variable.name).cloned().unwrap_or_default()
        };
        ensure!(
            !value.contains(&0),
            "the value for {} has a NUL byte; mount it as a file",
            variable.name
        );
        variables.push((variable.name, value));
    }
    Ok(variables)
}

/// Returns a field of the pod by its Kubernetes path.
fn pod_field(launch: &Launch, path: &str) -> String {
    match path {
        "metadata.name" => launch.pod_name(),
        "metadata.namespace" => launch.assignment.project.clone(),
        _ => launch.assignment.node.clone(),
    }
}
