//! A pod's secrets on its node. They pass from process to process over sockets and pipes, and never touch the disk.

use std::{
    io::{self, Read},
    os::{fd::AsFd, unix::net::UnixStream},
};

use allot_bus_schemas::{KeyOf, PodSecrets, Source, Values, WorkloadSpec};
use anyhow::{Context, ensure};
use prost::Message;

use super::launch::Launch;

pub fn are_needed(spec: &WorkloadSpec) -> bool {
    let needs_them = |source| match source {
        Source::Git(git) => !git.password_secret.is_empty(),
        Source::S3(s3) => !s3.access_key_secret.is_empty(),
        source => matches!(source, Source::Secret(_) | Source::ConfigMap(_)),
    };
    spec.environment_variables.iter().any(|variable| variable.pod_field_ref.is_none())
        || !spec.image_pull_secrets.is_empty()
        || spec.mounts().iter().any(|mount| needs_them(mount.source))
}

/// With their length first, so that the receiver can tell if the sender died halfway.
pub fn framed(secrets: &PodSecrets) -> Vec<u8> {
    secrets.encode_length_delimited_to_vec()
}

pub fn receive(socket: impl AsFd) -> io::Result<PodSecrets> {
    let mut bytes = Vec::new();
    UnixStream::from(socket.as_fd().try_clone_to_owned()?).read_to_end(&mut bytes)?;
    Ok(PodSecrets::decode_length_delimited(bytes.as_slice())?)
}

pub fn credential<'a>(secrets: &'a PodSecrets, name: &str, key: &str) -> anyhow::Result<&'a [u8]> {
    value_in(secrets.credentials.get(name), name, key)
}

/// Without the line break that a file leaves at its end.
pub fn credential_text<'a>(
    secrets: &'a PodSecrets,
    name: &str,
    key: &str,
) -> anyhow::Result<&'a str> {
    let text =
        str::from_utf8(credential(secrets, name, key)?).ok().filter(|text| !text.contains('\0'));
    Ok(text
        .with_context(|| format!("the {key} of {name} is not text"))?
        .trim_end_matches(['\r', '\n']))
}

fn value_in<'a>(values: Option<&'a Values>, name: &str, key: &str) -> anyhow::Result<&'a [u8]> {
    Ok(values
        .and_then(|own| own.values.get(key))
        .with_context(|| format!("{name} has no key {key}"))?)
}

/// Those that its spec names.
pub fn environment(
    launch: &Launch,
    secrets: &PodSecrets,
) -> anyhow::Result<Vec<(String, Vec<u8>)>> {
    let mut all = Vec::new();
    for variable in launch.spec().environment_variables {
        let value = match (&variable.secret, &variable.config_map, &variable.pod_field_ref) {
            (Some(KeyOf { name, key }), ..) => credential(secrets, name, key)?.to_vec(),
            (_, Some(KeyOf { name, key }), _) => {
                value_in(secrets.config_maps.get(name), name, key)?.to_vec()
            }
            (.., Some(field)) => match field.path.as_str() {
                "metadata.name" => launch.pod_name().into_bytes(),
                "metadata.namespace" => launch.assignment.project.clone().into_bytes(),
                _ => launch.assignment.node.clone().into_bytes(),
            },
            _ => secrets.environment.get(&variable.name).cloned().unwrap_or_default(),
        };
        ensure!(
            !value.contains(&0),
            "the value for {} has a NUL byte; mount it as a file",
            variable.name
        );
        all.push((variable.name, value));
    }
    Ok(all)
}
