//! Making ready what a container mounts. Each source becomes a mount point under `/run`, and only that goes to the engine.

mod git;
mod host_path;
mod s3;

use std::{
    fs::{self, File},
    io::{self, PipeWriter},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use allot_bus_schemas::{
    EmptyDir, Finding, Medium, Mount, Nfs, Source, Values, codes, units::parse_bytes,
};
use anyhow::{Context, bail};
use nix::mount::{MsFlags, mount};
use procfs::{Current, Meminfo};
pub use s3::finish_uploads;
use tokio::process::Command;

use super::{launch::Launch, mounts, shim::Pod};
use crate::{
    files::Part,
    machine::{
        programs::{on_path, output_of},
        storage_classes,
    },
};

/// In the run's folder: what is kept on the node's disk for as long as the run lasts.
pub const SCRATCH: &str = "scratch";

const NFS_TIMEOUT: Duration = Duration::from_secs(60);
const FILES_BYTES: u64 = 1 << 20;

/// Returns a mount point for each of the spec's mounts. The one at `kept_path` lasts across attempts.
pub async fn prepare(
    pod: &Arc<Pod>,
    sink: &PipeWriter,
    kept_path: Option<&str>,
) -> anyhow::Result<Vec<PathBuf>> {
    let (spec, mut points) = (pod.launch.spec(), Vec::new());
    for (number, Mount { path, source, is_writable }) in spec.mounts().into_iter().enumerate() {
        let is_remote = matches!(source, Source::Git(_) | Source::S3(_) | Source::Nfs(_));
        if is_remote {
            pod.note(|state| {
                state.status.notice =
                    Some(Finding::new(codes::MOUNTING, format!("mounting {path}"), ""))
            });
        }
        let (launch, name) = (&pod.launch, &format!("mount-{number}"));
        let point = match source {
            source if Some(path) == kept_path => kept(pod, name, source).await,
            Source::HostPath(own) => {
                let own = own.clone();
                bind_slowly(pod, name, move |launch| host_path::open(launch, &own)).await
            }
            Source::Volume(volume) => {
                let volume = volume.to_owned();
                bind_slowly(pod, name, move |launch| open_volume(launch, &volume)).await
            }
            Source::EmptyDir(own) => empty_dir(pod, name, own),
            Source::Nfs(own) => nfs(launch, name, own, is_writable).await,
            Source::Git(repository) => {
                git::fetch(pod, name, repository, &scratch(pod, name)?).await
            }
            Source::S3(own) => s3::mount(pod, name, own, sink).await,
            Source::Secret(own) => {
                files(launch, name, pod.secrets.credentials.get(&own.secret), &own.sub_path)
            }
            Source::ConfigMap(own) => {
                files(launch, name, pod.secrets.config_maps.get(&own.config_map), &own.sub_path)
            }
        };
        points.push(point.with_context(|| format!("cannot mount {path}"))?);
        if is_remote {
            pod.note(|state| state.status.notice = None);
        }
    }
    Ok(points)
}

/// A repository or an empty folder that holds the working directory. Only the first attempt fills it.
async fn kept(pod: &Pod, name: &str, source: Source<'_>) -> anyhow::Result<PathBuf> {
    let files = pod.launch.files_folder(&pod.folder);
    let folder = files.part(Part::Work);
    if folder.exists() {
        return Ok(mounts::bind(&pod.launch, name, &File::open(folder)?)?);
    }
    let staging = files.stage(Part::Work).await?;
    fs::set_permissions(&staging, PermissionsExt::from_mode(0o777))?;
    let point = match source {
        Source::Git(repository) => git::fetch(pod, name, repository, &staging).await?,
        _ => mounts::bind(&pod.launch, name, &File::open(&staging)?)?,
    };
    fs::rename(staging, folder)?;
    Ok(point)
}

/// On a thread of its own, which hung storage may keep for good.
async fn bind_slowly(
    pod: &Arc<Pod>,
    name: &str,
    open: impl FnOnce(&Launch) -> anyhow::Result<File> + Send + 'static,
) -> anyhow::Result<PathBuf> {
    let ((done, outcome), pod, name) =
        (tokio::sync::oneshot::channel(), pod.clone(), name.to_owned());
    thread::spawn(move || {
        done.send(
            open(&pod.launch).and_then(|opened| Ok(mounts::bind(&pod.launch, &name, &opened)?)),
        )
    });
    outcome.await?
}

pub fn open_volume(launch: &Launch, name: &str) -> anyhow::Result<File> {
    let volume =
        launch.assignment.volumes.get(name).context("the cluster did not say where it is")?;
    let class = launch
        .storage_classes
        .get(&volume.storage_class)
        .context("the node no longer has its storage class")?;
    Ok(File::open(storage_classes::folder_of(Path::new(class), volume)?)?)
}

/// The run's folder keeps the node's users out of it.
fn scratch(pod: &Pod, name: &str) -> io::Result<PathBuf> {
    let folder = pod.folder.path().join(SCRATCH).join(name);
    fs::create_dir_all(&folder)
        .and_then(|()| fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)))
        .map(|()| folder)
}

fn in_memory(launch: &Launch, name: &str, bytes: u64, mode: &str) -> io::Result<PathBuf> {
    let (point, options) = (mounts::new_point(launch, name)?, format!("size={bytes},mode={mode}"));
    mount(
        Some("tmpfs"),
        &point,
        Some("tmpfs"),
        MsFlags::MS_NOSUID | MsFlags::MS_NODEV,
        Some(options.as_str()),
    )?;
    Ok(point)
}

fn empty_dir(pod: &Pod, name: &str, own: &EmptyDir) -> anyhow::Result<PathBuf> {
    if own.medium() != Medium::Memory {
        return Ok(mounts::bind(&pod.launch, name, &File::open(scratch(pod, name)?)?)?);
    }
    let most = parse_bytes(&own.size_limit).ok().or(pod.launch.limits().memory_bytes);
    Ok(in_memory(&pod.launch, name, most.unwrap_or(Meminfo::current()?.mem_total), "1777")?)
}

/// With `only`, the one file rather than their folder.
fn files(
    launch: &Launch,
    name: &str,
    values: Option<&Values>,
    only: &str,
) -> anyhow::Result<PathBuf> {
    let folder = in_memory(launch, name, FILES_BYTES, "755")?;
    for (key, value) in &values.context("the cluster did not send its files")?.values {
        fs::write(folder.join(key), value)?;
        fs::set_permissions(folder.join(key), PermissionsExt::from_mode(0o444))?;
    }
    Ok(if only.is_empty() { folder } else { folder.join(only) })
}

/// With nothing of the agent's environment but its proxies, and marked as the run's.
fn command(launch: &Launch, program: &str) -> anyhow::Result<Command> {
    let Some(program) = on_path(program) else { bail!("{program} is not installed") };
    let mut command = Command::new(program);
    let proxies = std::env::vars_os()
        .filter(|(name, _)| name.to_string_lossy().to_lowercase().ends_with("_proxy"));
    command
        .env_clear()
        .envs(proxies)
        .env("PATH", crate::PATH)
        .env(super::launch::TOKEN_VARIABLE, &launch.token);
    Ok(command)
}

async fn nfs(launch: &Launch, name: &str, own: &Nfs, is_writable: bool) -> anyhow::Result<PathBuf> {
    let (point, mut mounting) = (mounts::new_point(launch, name)?, command(launch, "mount.nfs")?);
    let options = format!("nosuid,nodev,retry=0,{}", if is_writable { "rw" } else { "ro" });
    mounting.arg(format!("{}:{}", own.server, own.path)).arg(&point).args(["-o", &options]);
    output_of(&mut mounting, NFS_TIMEOUT, |_| true).await.map(|_| point)
}
