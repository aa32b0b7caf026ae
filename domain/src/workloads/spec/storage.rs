//! Checks what a pod mounts.
//!
//! Many of these fields end up in the arguments of git, rclone, mount and the container engine.
//! Each text must therefore match a grammar that keeps those programs from mistaking it for an
//! option.

use std::collections::BTreeSet;

use allot_bus_schemas::{
    EmptyDir, Git, HostPath, Medium, Mount, Nfs, Pvc, S3, Source, Storage, WorkloadSpec,
    privileges, units,
};
use url::Url;

use super::fault::{Fault, incomplete, invalid};
use crate::{
    names::{check_count, check_word},
    within::Within,
};

const MAX_MOUNTS: usize = 64;

/// The limit on a URL, a bucket, a branch and the like.
const MAX_WORD_BYTES: usize = 1_024;

pub(super) fn normalise(spec: &mut WorkloadSpec, warnings: &mut Vec<String>) -> Result<(), Fault> {
    if let Some(storage) = &mut spec.storage {
        normalise_items(storage, warnings)?;
    }
    let mounts = spec.mounts();
    check_count(mounts.len(), MAX_MOUNTS, "mounts")?;
    let mut paths = BTreeSet::new();
    for mount in &mounts {
        if !paths.insert(mount.path) {
            return Err(Fault::invalid(format!(
                "two volumes are mounted at {}; give each a path of its own",
                mount.path
            )));
        }
    }
    // The engine creates a mount point as root, which must not happen in the node's own folders.
    for outer in mounts.iter().filter(|mount| is_writable_host_storage(mount)) {
        if mounts.iter().any(|inner| is_inside(inner, outer)) {
            return Err(Fault::invalid(
                "a volume is mounted inside a writable host path or NFS export; mount them side by \
                 side",
            ));
        }
    }
    Ok(())
}

fn is_writable_host_storage(mount: &Mount<'_>) -> bool {
    mount.is_writable && matches!(mount.source, Source::HostPath(_) | Source::Nfs(_))
}

fn is_inside(inner: &Mount<'_>, outer: &Mount<'_>) -> bool {
    inner.path.strip_prefix(outer.path).is_some_and(|rest| rest.starts_with('/'))
}

fn normalise_items(storage: &mut Storage, warnings: &mut Vec<String>) -> Result<(), Fault> {
    for host_path in &mut storage.host_path {
        normalise_host_path(host_path).within("hostPath")?;
    }
    for export in &mut storage.nfs {
        normalise_nfs(export).within("nfs")?;
    }
    for folder in &mut storage.empty_dir_volume {
        normalise_empty_dir(folder, warnings).within("emptyDirVolume")?;
    }
    for git in &mut storage.git {
        normalise_git(git).within("git")?;
    }
    for s3 in &mut storage.s3 {
        normalise_s3(s3).within("s3")?;
    }
    for volume in &mut storage.config_map_volume {
        require(&volume.config_map, "configMapVolume.configMap")?;
        normalise_mount_path(&mut volume.mount_path, "configMapVolume.mountPath")?;
    }
    for volume in &mut storage.secret_volume {
        require(&volume.secret, "secretVolume.secret")?;
        normalise_mount_path(&mut volume.mount_path, "secretVolume.mountPath")?;
    }
    for volume in &mut storage.data_volume {
        require(&volume.id, "dataVolume.id")?;
        normalise_mount_path(&mut volume.mount_path, "dataVolume.mountPath")?;
    }
    for claim in &mut storage.pvc {
        normalise_claim(claim, warnings).within("pvc")?;
    }
    Ok(())
}

fn normalise_host_path(host_path: &mut HostPath) -> Result<(), Fault> {
    host_path.read_only.get_or_insert(true);
    normalise_path(&mut host_path.path, "path")?;
    normalise_mount_path(&mut host_path.mount_path, "mountPath")
}

fn normalise_nfs(export: &mut Nfs) -> Result<(), Fault> {
    export.read_only.get_or_insert(true);
    require(&export.server, "server")?;
    export.server = privileges::read_server(&export.server).within("server")?;
    normalise_path(&mut export.path, "path")?;
    normalise_mount_path(&mut export.mount_path, "mountPath")
}

fn normalise_empty_dir(folder: &mut EmptyDir, warnings: &mut Vec<String>) -> Result<(), Fault> {
    normalise_mount_path(&mut folder.path, "path")?;
    let medium: Medium = check_word(folder.medium, "medium")?;
    if folder.size_limit.is_empty() {
        return Ok(());
    }
    if units::parse_bytes(&folder.size_limit).within("sizeLimit")? == 0 {
        return invalid("sizeLimit", "give more than 0");
    }
    if medium != Medium::Memory {
        warnings.push(format!("the sizeLimit of {} is not enforced on disk", folder.path));
    }
    Ok(())
}

fn normalise_git(git: &mut Git) -> Result<(), Fault> {
    normalise_mount_path(&mut git.path, "path")?;
    require(&git.repository, "repository")?;
    let schemes = ["https://", "http://", "ssh://", "git://"];
    if !is_scp_style_address(&git.repository) && !is_url(&git.repository, &schemes) {
        return invalid(
            "repository",
            "write it like https://host/path or git@host:path, with any password or token in a \
             credential",
        );
    }
    if git.uses_ssh() {
        require(&git.password_secret, "passwordSecret")?;
    }
    for (field, name) in [("branch", &git.branch), ("revision", &git.revision)] {
        if !name.is_empty() && !is_word(name, "-._/+") {
            return invalid(field, "give a branch, a tag or a commit's whole hash");
        }
    }
    Ok(())
}

/// Accepts git's short form of an SSH address, `USER@HOST:PATH`.
fn is_scp_style_address(text: &str) -> bool {
    let Some((user, host_and_path)) = text.split_once('@') else { return false };
    let Some((_, path)) = text.split_once(':') else { return false };
    is_word(user, "-._")
        && is_word(host_and_path, "-._~:/+")
        && !path.starts_with(['-', ':'])
        && !path.starts_with("//")
}

fn normalise_s3(s3: &mut S3) -> Result<(), Fault> {
    normalise_mount_path(&mut s3.path, "path")?;
    require(&s3.bucket, "bucket")?;
    if !is_word(&s3.bucket, "-._/=") || s3.bucket.split('/').any(|part| part == "..") {
        return invalid("bucket", "give a bucket's name, and perhaps a prefix after a slash");
    }
    if !s3.url.is_empty() && !is_url(&s3.url, &["https://", "http://"]) {
        return invalid("url", "write it like https://host, with any key in a credential");
    }
    Ok(())
}

fn normalise_claim(claim: &mut Pvc, warnings: &mut Vec<String>) -> Result<(), Fault> {
    if let Some(info) = &claim.claim_info
        && (!info.size.is_empty() || info.access_modes.is_some())
    {
        warnings.push(format!(
            "the size and the access modes of the volume {} are not enforced",
            claim.claim_name
        ));
    }
    require(&claim.claim_name, "claimName")?;
    normalise_mount_path(&mut claim.path, "path")
}

fn require(text: &str, field: &str) -> Result<(), Fault> {
    if text.is_empty() {
        return incomplete(field, "it is missing; give one");
    }
    Ok(())
}

fn normalise_path(path: &mut String, field: &str) -> Result<(), Fault> {
    require(path, field)?;
    *path = privileges::read_path(path).within(field)?;
    Ok(())
}

/// Container engines read the characters that are refused here as separators. `/.allot` is refused
/// because Allot mounts the program that starts the container's command there.
fn normalise_mount_path(path: &mut String, field: &str) -> Result<(), Fault> {
    normalise_path(path, field)?;
    if path == "/" || path.starts_with("/.allot") || path.contains([',', ':', '"', '=']) {
        return invalid(field, "give a path other than / and /.allot, without the marks , : \" =");
    }
    Ok(())
}

/// Accepts letters, digits and `marks`. The text cannot start with a hyphen, as an option does.
fn is_word(text: &str, marks: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.len() <= MAX_WORD_BYTES
        && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

/// Accepts a URL with one of the schemes. It may have no credentials, which would end up in the
/// log, except for the user name of an SSH address.
fn is_url(text: &str, schemes: &[&str]) -> bool {
    if !schemes.iter().any(|scheme| text.starts_with(scheme)) || !is_word(text, "-._~:/@[]%+") {
        return false;
    }
    let Ok(url) = Url::parse(text) else { return false };
    let user = url.username();
    url.password().is_none()
        && url.host_str().is_some_and(|host| !host.starts_with('-'))
        && (user.is_empty() || (url.scheme() == "ssh" && is_word(user, "-._")))
}
