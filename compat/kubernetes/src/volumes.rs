//! Converts a pod's volumes and its container's mounts into a workload's storage.
//!
//! Kubernetes lists volumes and mounts separately. Allot has one item for each mount, which also
//! describes the source.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    ConfigMapVolume, EmptyDir, HostPath, Medium, Nfs, Pvc, Refusal, SecretVolume, Storage,
};

use crate::{
    objects::{Volume, VolumeMount},
    values::{refuse_if_present, take_text, take_word},
};

const SOURCES: &str = "hostPath, emptyDir, nfs, configMap, secret or persistentVolumeClaim";

/// The types of `hostPath` that Allot honours. It lacks the others, such as `DirectoryOrCreate`.
const HOST_PATH_TYPES: [&str; 4] = ["", "Directory", "File", "Socket"];

/// An item of storage that has its source, but not yet its name or the place where it is mounted.
#[derive(Clone)]
enum Source {
    HostPath(HostPath),
    EmptyDir(EmptyDir),
    Nfs(Nfs),
    ConfigMap(ConfigMapVolume),
    Secret(SecretVolume),
    Claim(Pvc),
}

/// Converts the mounted volumes. One that nothing mounts is left in `volumes`, and is later
/// reported in a warning as left out.
pub fn convert(
    volumes: &mut [Volume],
    mounts: &mut [VolumeMount],
    warnings: &mut Vec<String>,
) -> Result<Option<Box<Storage>>, Refusal> {
    if mounts.is_empty() {
        return Ok(None);
    }
    let mut storage = Storage::default();
    let mut mounted_sources = BTreeMap::<String, Source>::new();
    for mount in mounts {
        let name = take_text(&mut mount.name);
        let (source, item_name) = if let Some(source) = mounted_sources.get(&name) {
            if matches!(source, Source::EmptyDir(_)) {
                warnings
                    .push(format!("each mount of the emptyDir {name:?} is a folder of its own"));
            }
            // Names of items must be unique, so only the first mount gets the volume's name.
            (source.clone(), String::new())
        } else {
            let source =
                take_source(volumes, &name).map_err(|refusal| refusal.within("volumes"))?;
            mounted_sources.insert(name.clone(), source.clone());
            (source, name)
        };
        add_mount(&mut storage, item_name, source, mount)
            .map_err(|refusal| refusal.within("containers.volumeMounts"))?;
    }
    Ok(Some(Box::new(storage)))
}

fn take_source(volumes: &mut [Volume], name: &str) -> Result<Source, Refusal> {
    let Some(volume) = volumes.iter_mut().find(|volume| volume.name.as_deref() == Some(name))
    else {
        return Err(Refusal::invalid(format!("the pod has no volume {name:?}; add it")));
    };
    volume.name = None;
    let items_remedy = "mount all of it, or one key by subPath";

    if let Some(host_path) = &mut volume.host_path {
        host_path.r#type.take_if(|path_type| HOST_PATH_TYPES.contains(&path_type.as_str()));
        let path = take_text(&mut host_path.path);
        Ok(Source::HostPath(HostPath { path, ..HostPath::default() }))
    } else if let Some(empty_dir) = &mut volume.empty_dir {
        Ok(Source::EmptyDir(EmptyDir {
            medium: take_word::<Medium>(&mut empty_dir.medium, "medium")?,
            size_limit: take_text(&mut empty_dir.size_limit),
            ..EmptyDir::default()
        }))
    } else if let Some(nfs) = &mut volume.nfs {
        Ok(Source::Nfs(Nfs {
            server: take_text(&mut nfs.server),
            path: take_text(&mut nfs.path),
            read_only: nfs.read_only.take(),
            ..Nfs::default()
        }))
    } else if let Some(source) = &mut volume.config_map {
        refuse_if_present(&source.items, "items", items_remedy)?;
        let config_map = take_text(&mut source.name);
        Ok(Source::ConfigMap(ConfigMapVolume { config_map, ..ConfigMapVolume::default() }))
    } else if let Some(source) = &mut volume.secret {
        refuse_if_present(&source.items, "items", items_remedy)?;
        let secret = take_text(&mut source.secret_name);
        Ok(Source::Secret(SecretVolume { secret, ..SecretVolume::default() }))
    } else if let Some(claim) = &mut volume.persistent_volume_claim {
        Ok(Source::Claim(Pvc {
            claim_name: take_text(&mut claim.claim_name),
            existing_pvc: Some(true),
            read_only: claim.read_only.take(),
            ..Pvc::default()
        }))
    } else if let Some(other) = volume.other.keys().next() {
        Err(Refusal::invalid(format!("Allot cannot mount a {other:?}; use {SOURCES}")))
    } else {
        // In Kubernetes, a volume without a source is an emptyDir.
        Ok(Source::EmptyDir(EmptyDir::default()))
    }
}

fn add_mount(
    storage: &mut Storage,
    name: String,
    source: Source,
    mount: &mut VolumeMount,
) -> Result<(), Refusal> {
    if mount.sub_path_expr.is_some() {
        let refusal = Refusal::invalid("variables are not expanded; mount the whole volume");
        return Err(refusal.within("subPathExpr"));
    }
    let mount_path = take_text(&mut mount.mount_path);
    let sub_path = take_text(&mut mount.sub_path);
    match source {
        Source::HostPath(item) => storage.host_path.push(HostPath {
            name,
            mount_path,
            path: joined(&item.path, &sub_path),
            read_only: take_read_only(mount, item.read_only),
            ..item
        }),
        Source::Nfs(item) => storage.nfs.push(Nfs {
            name,
            mount_path,
            path: joined(&item.path, &sub_path),
            read_only: take_read_only(mount, item.read_only),
            ..item
        }),
        // Config maps and secrets are always mounted read-only.
        Source::ConfigMap(item) => {
            mount.read_only = None;
            storage.config_map_volume.push(ConfigMapVolume { name, mount_path, sub_path, ..item });
        }
        Source::Secret(item) => {
            mount.read_only = None;
            storage.secret_volume.push(SecretVolume { name, mount_path, sub_path, ..item });
        }
        Source::EmptyDir(_) | Source::Claim(_) if !sub_path.is_empty() => {
            return Err(Refusal::invalid("mount the whole volume, without subPath"));
        }
        Source::EmptyDir(item) => {
            storage.empty_dir_volume.push(EmptyDir { name, path: mount_path, ..item });
        }
        Source::Claim(item) => storage.pvc.push(Pvc {
            name,
            path: mount_path,
            read_only: take_read_only(mount, item.read_only),
            ..item
        }),
    }
    Ok(())
}

fn joined(path: &str, sub_path: &str) -> String {
    if sub_path.is_empty() { path.to_owned() } else { format!("{path}/{sub_path}") }
}

/// In Kubernetes, a mount is writable unless it or its volume says otherwise. The result is never
/// `None`, so that Allot's own defaults do not apply.
fn take_read_only(mount: &mut VolumeMount, volume_read_only: Option<bool>) -> Option<bool> {
    let mount_read_only = mount.read_only.take();
    Some(mount_read_only == Some(true) || volume_read_only == Some(true))
}
