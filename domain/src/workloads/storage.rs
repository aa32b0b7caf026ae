//! Checks what a container mounts. Much of it ends up in the arguments of git, rclone, mount and the engine, so each text
//! has a grammar that leaves it nothing but data.

use std::collections::BTreeSet;

use allot_bus_schemas::{
    Git, Medium, Mount, Refusal, S3, Source, Storage, WorkloadSpec, privileges, units,
};
use url::Url;

use super::needs::incomplete;
use crate::names::{check_count, check_word};

const MAX_MOUNTS: usize = 64;
const ADDRESS_BYTES: usize = 1_024;

pub(super) fn normalise(
    spec: &mut WorkloadSpec,
    warnings: &mut Vec<String>,
) -> Result<(), Refusal> {
    spec.storage.iter_mut().try_for_each(|storage| normalise_each(storage, warnings))?;
    let mounts = spec.mounts();
    check_count(mounts.len(), MAX_MOUNTS, "mounts")?;
    let mut taken = BTreeSet::new();
    if let Some(twice) = mounts.iter().find(|mount| !taken.insert(mount.path)) {
        return Err(Refusal::invalid(format!(
            "two are mounted at {}; give each a path of its own",
            twice.path
        )));
    }
    // The engine makes a mount point as root.
    let is_inside = |outer: &Mount<'_>, inner: &Mount<'_>| {
        let is_guarded =
            matches!(outer.source, Source::HostPath(_) | Source::Nfs(_)) && outer.is_writable;
        is_guarded && inner.path.strip_prefix(outer.path).is_some_and(|rest| rest.starts_with('/'))
    };
    if mounts.iter().any(|outer| mounts.iter().any(|inner| is_inside(outer, inner))) {
        return Err(Refusal::invalid(
            "one is inside a writable host path or NFS export; put them side by side",
        ));
    }
    Ok(())
}

fn each<T>(
    all: &mut [T],
    field: &str,
    check: impl FnMut(&mut T) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    all.iter_mut().try_for_each(check).map_err(|refusal| refusal.within(field))
}

fn given(text: &str, field: &str) -> Result<(), Refusal> {
    if text.is_empty() { Err(incomplete("it is missing; give one").within(field)) } else { Ok(()) }
}

fn path(text: &mut String, field: &str) -> Result<(), Refusal> {
    given(text, field)?;
    *text = privileges::read_path(text).map_err(|refusal| refusal.within(field))?;
    Ok(())
}

/// The engines read the marks as separators, and the starter is in `/.allot`.
fn mount_path(text: &mut String, field: &str) -> Result<(), Refusal> {
    path(text, field)?;
    if text == "/" || text.starts_with("/.allot") || text.contains([',', ':', '"', '=']) {
        return Err(Refusal::invalid(
            "give a path other than / and /.allot, without the marks , : \" =",
        )
        .within(field));
    }
    Ok(())
}

fn normalise_each(storage: &mut Storage, warnings: &mut Vec<String>) -> Result<(), Refusal> {
    each(&mut storage.host_path, "hostPath", |own| {
        own.read_only.get_or_insert(true);
        path(&mut own.path, "path").and_then(|()| mount_path(&mut own.mount_path, "mountPath"))
    })?;
    each(&mut storage.nfs, "nfs", |own| {
        own.read_only.get_or_insert(true);
        given(&own.server, "server")?;
        own.server =
            privileges::read_server(&own.server).map_err(|refusal| refusal.within("server"))?;
        path(&mut own.path, "path").and_then(|()| mount_path(&mut own.mount_path, "mountPath"))
    })?;
    each(&mut storage.empty_dir_volume, "emptyDirVolume", |own| {
        mount_path(&mut own.path, "path")?;
        let is_in_memory = check_word::<Medium>(own.medium, "medium")? == Medium::Memory;
        if !own.size_limit.is_empty() {
            let some = units::parse_bytes(&own.size_limit).map(|bytes| bytes > 0);
            let sized = some.and_then(|some| {
                some.then_some(()).ok_or_else(|| Refusal::invalid("give more than 0"))
            });
            sized.map_err(|refusal| refusal.within("sizeLimit"))?;
            warnings.extend(
                (!is_in_memory)
                    .then(|| format!("the sizeLimit of {} is not enforced on disk", own.path)),
            );
        }
        Ok(())
    })?;
    each(&mut storage.git, "git", |own| {
        mount_path(&mut own.path, "path").and_then(|()| check_git(own))
    })?;
    each(&mut storage.s3, "s3", |own| {
        mount_path(&mut own.path, "path").and_then(|()| check_s3(own))
    })?;
    each(&mut storage.config_map_volume, "configMapVolume", |own| {
        given(&own.config_map, "configMap")
            .and_then(|()| mount_path(&mut own.mount_path, "mountPath"))
    })?;
    each(&mut storage.secret_volume, "secretVolume", |own| {
        given(&own.secret, "secret").and_then(|()| mount_path(&mut own.mount_path, "mountPath"))
    })?;
    each(&mut storage.data_volume, "dataVolume", |own| {
        given(&own.id, "id").and_then(|()| mount_path(&mut own.mount_path, "mountPath"))
    })?;
    each(&mut storage.pvc, "pvc", |own| {
        if own
            .claim_info
            .as_ref()
            .is_some_and(|info| !info.size.is_empty() || info.access_modes.is_some())
        {
            warnings.push(format!(
                "the size and the access modes of the volume {} are not enforced",
                own.claim_name
            ));
        }
        given(&own.claim_name, "claimName").and_then(|()| mount_path(&mut own.path, "path"))
    })
}

fn is_word(text: &str, marks: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.len() <= ADDRESS_BYTES
        && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

/// It has no place for a password, which would be in the log.
fn is_url(text: &str, schemes: &[&str]) -> bool {
    let is_fit = |url: Url| {
        let has_user = !url.username().is_empty();
        url.password().is_none()
            && url.host_str().is_some_and(|host| !host.starts_with('-'))
            && (!has_user || (url.scheme() == "ssh" && is_word(url.username(), "-._")))
    };
    schemes.iter().any(|scheme| text.starts_with(scheme))
        && is_word(text, "-._~:/@[]%+")
        && Url::parse(text).is_ok_and(is_fit)
}

fn check_git(git: &Git) -> Result<(), Refusal> {
    given(&git.repository, "repository")?;
    let is_short_ssh =
        git.repository.split_once('@').zip(git.repository.split_once(':')).is_some_and(
            |((user, rest), (_, path))| {
                is_word(user, "-._")
                    && is_word(rest, "-._~:/+")
                    && !path.starts_with(['-', ':'])
                    && !path.starts_with("//")
            },
        );
    if !is_short_ssh && !is_url(&git.repository, &["https://", "http://", "ssh://", "git://"]) {
        let problem = "write it like https://host/path or git@host:path, with any password or token in a credential";
        return Err(Refusal::invalid(problem).within("repository"));
    }
    if git.uses_ssh() {
        given(&git.password_secret, "passwordSecret")?;
    }
    match [("branch", &git.branch), ("revision", &git.revision)]
        .iter()
        .find(|(_, own)| !own.is_empty() && !is_word(own, "-._/+"))
    {
        Some((field, _)) => {
            Err(Refusal::invalid("give a branch, a tag or a commit's whole hash").within(field))
        }
        None => Ok(()),
    }
}

fn check_s3(s3: &S3) -> Result<(), Refusal> {
    given(&s3.bucket, "bucket")?;
    if !is_word(&s3.bucket, "-._/=") || s3.bucket.split('/').any(|part| part == "..") {
        return Err(Refusal::invalid("give a bucket's name, and perhaps a prefix after a slash")
            .within("bucket"));
    }
    if !s3.url.is_empty() && !is_url(&s3.url, &["https://", "http://"]) {
        return Err(Refusal::invalid("write it like https://host, with any key in a credential")
            .within("url"));
    }
    Ok(())
}
