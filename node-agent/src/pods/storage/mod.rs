//! Preparing what a container mounts.
//!
//! The shim (the process that supervises the pod) turns each source into a mount point under
//! `/run`, and gives only that to the engine. So the engine never resolves a path that a submitter
//! chose.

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
use anyhow::Context;
use nix::mount::{MsFlags, mount};
use procfs::{Current, Meminfo};
pub use s3::{MountedBucket, finish_uploads};
use tokio::{process::Command, sync::oneshot};

use super::{
    launch::{Launch, TOKEN_VARIABLE},
    mounts,
    shim::Pod,
};
use crate::{
    files::Part,
    machine::{
        programs::{on_path, output_of},
        storage_classes,
    },
};

/// The subfolder of the run's folder for files that are deleted when the run (one attempt of a pod)
/// ends.
pub const SCRATCH: &str = "scratch";

const NFS_TIMEOUT: Duration = Duration::from_secs(60);

/// The size of a tmpfs that holds the files of one secret or config map.
const SECRET_TMPFS_BYTES: u64 = 1 << 20;

/// Returns a mount point for each of the spec's mounts. The one that the container sees at
/// `kept_path` lasts across attempts.
pub async fn prepare(
    pod: &Arc<Pod>,
    output_pipe: &PipeWriter,
    kept_path: Option<&str>,
) -> anyhow::Result<Vec<PathBuf>> {
    let spec = pod.launch.spec();
    let mut points = Vec::new();
    for (index, mount) in spec.mounts().into_iter().enumerate() {
        let path = mount.path;
        let is_remote = matches!(mount.source, Source::Git(_) | Source::S3(_) | Source::Nfs(_));
        if is_remote {
            let notice = Finding::new(codes::MOUNTING, format!("mounting {path}"), "");
            pod.update_best_effort(|state| state.status.notice = Some(notice));
        }
        let name = format!("mount-{index}");
        let point = if Some(path) == kept_path {
            mount_kept(pod, &name, mount.source).await
        } else {
            mount_source(pod, &name, mount, output_pipe).await
        };
        points.push(point.with_context(|| format!("cannot mount {path}"))?);
        if is_remote {
            pod.update_best_effort(|state| state.status.notice = None);
        }
    }
    Ok(points)
}

/// `name` is the name of the mount point, here and in the functions below.
async fn mount_source(
    pod: &Arc<Pod>,
    name: &str,
    mount: Mount<'_>,
    output_pipe: &PipeWriter,
) -> anyhow::Result<PathBuf> {
    let launch = &pod.launch;
    match mount.source {
        Source::HostPath(path) => {
            let path = path.clone();
            bind_on_thread(pod, name, move |launch| host_path::open(launch, &path)).await
        }
        Source::Volume(volume) => {
            let volume = volume.to_owned();
            bind_on_thread(pod, name, move |launch| open_volume(launch, &volume)).await
        }
        Source::EmptyDir(empty_dir) => mount_empty_dir(pod, name, empty_dir),
        Source::Nfs(nfs) => mount_nfs(launch, name, nfs, mount.is_writable).await,
        Source::Git(git) => git::fetch(pod, name, git, &scratch_folder(pod, name)?).await,
        Source::S3(s3) => s3::mount(pod, name, s3, output_pipe).await,
        Source::Secret(secret) => {
            let values = pod.secrets.credentials.get(&secret.secret);
            mount_values(launch, name, values, &secret.sub_path)
        }
        Source::ConfigMap(config_map) => {
            let values = pod.secrets.config_maps.get(&config_map.config_map);
            mount_values(launch, name, values, &config_map.sub_path)
        }
    }
}

/// Mounts the repository or empty folder that holds the working directory. Its contents are kept
/// between attempts, so only the first attempt fills it.
async fn mount_kept(pod: &Pod, name: &str, source: Source<'_>) -> anyhow::Result<PathBuf> {
    let files = pod.launch.files_folder(&pod.folder);
    let folder = files.part(Part::Work);
    if folder.exists() {
        return Ok(mounts::bind(&pod.launch, name, &File::open(folder)?)?);
    }
    let staging = files.stage(Part::Work).await?;
    fs::set_permissions(&staging, PermissionsExt::from_mode(0o777))?;
    let point = match source {
        Source::Git(git) => git::fetch(pod, name, git, &staging).await?,
        _ => mounts::bind(&pod.launch, name, &File::open(&staging)?)?,
    };
    fs::rename(staging, folder)?;
    Ok(point)
}

/// Opens a source and binds it on a separate thread, which hung storage may block for ever.
async fn bind_on_thread(
    pod: &Arc<Pod>,
    name: &str,
    open: impl FnOnce(&Launch) -> anyhow::Result<File> + Send + 'static,
) -> anyhow::Result<PathBuf> {
    let pod = pod.clone();
    let name = name.to_owned();
    let open_and_bind = move || anyhow::Ok(mounts::bind(&pod.launch, &name, &open(&pod.launch)?)?);
    let (sender, receiver) = oneshot::channel();
    thread::spawn(move || sender.send(open_and_bind()));
    receiver.await?
}

/// Opens the folder of a named volume.
pub fn open_volume(launch: &Launch, name: &str) -> anyhow::Result<File> {
    let volume =
        launch.assignment.volumes.get(name).context("the cluster did not say where it is")?;
    let class = launch
        .storage_classes
        .get(&volume.storage_class)
        .context("the node no longer has its storage class")?;
    Ok(File::open(storage_classes::folder_of(Path::new(class), volume)?)?)
}

/// Creates a folder that any user of the pod may write in. The run's folder keeps the node's users
/// out of it.
fn scratch_folder(pod: &Pod, name: &str) -> io::Result<PathBuf> {
    let folder = pod.folder.path().join(SCRATCH).join(name);
    fs::create_dir_all(&folder)?;
    fs::set_permissions(&folder, PermissionsExt::from_mode(0o777))?;
    Ok(folder)
}

fn mount_tmpfs(launch: &Launch, name: &str, size_bytes: u64, mode: u32) -> io::Result<PathBuf> {
    let point = mounts::new_point(launch, name)?;
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    let options = format!("size={size_bytes},mode={mode:o}");
    mount(Some("tmpfs"), &point, Some("tmpfs"), flags, Some(options.as_str()))?;
    Ok(point)
}

fn mount_empty_dir(pod: &Pod, name: &str, empty_dir: &EmptyDir) -> anyhow::Result<PathBuf> {
    if empty_dir.medium() != Medium::Memory {
        return Ok(mounts::bind(&pod.launch, name, &File::open(scratch_folder(pod, name)?)?)?);
    }
    let limit_bytes = parse_bytes(&empty_dir.size_limit).ok().or(pod.launch.limits().memory_bytes);
    let size_bytes = limit_bytes.unwrap_or(Meminfo::current()?.mem_total);
    Ok(mount_tmpfs(&pod.launch, name, size_bytes, 0o1777)?)
}

/// Writes each value of a secret or config map to a file in memory. Returns their folder, or the
/// one file that `sub_path` names.
fn mount_values(
    launch: &Launch,
    name: &str,
    values: Option<&Values>,
    sub_path: &str,
) -> anyhow::Result<PathBuf> {
    let folder = mount_tmpfs(launch, name, SECRET_TMPFS_BYTES, 0o755)?;
    for (key, value) in &values.context("the cluster did not send its files")?.values {
        fs::write(folder.join(key), value)?;
        fs::set_permissions(folder.join(key), PermissionsExt::from_mode(0o444))?;
    }
    Ok(if sub_path.is_empty() { folder } else { folder.join(sub_path) })
}

async fn mount_nfs(
    launch: &Launch,
    name: &str,
    nfs: &Nfs,
    is_writable: bool,
) -> anyhow::Result<PathBuf> {
    let point = mounts::new_point(launch, name)?;
    let options = format!("nosuid,nodev,retry=0,{}", if is_writable { "rw" } else { "ro" });
    let mut command = tool_command(launch, "mount.nfs")?;
    command.arg(format!("{}:{}", nfs.server, nfs.path)).arg(&point).args(["-o", &options]);
    output_of(&mut command, NFS_TIMEOUT, |_| true).await?;
    Ok(point)
}

/// Returns the command for a tool that works for the run. The tool gets nothing of the agent's
/// environment but its proxies, and is marked by the run's token as one of its processes.
fn tool_command(launch: &Launch, program: &str) -> anyhow::Result<Command> {
    let path = on_path(program).with_context(|| format!("{program} is not installed"))?;
    let proxies = std::env::vars_os()
        .filter(|(name, _)| name.to_string_lossy().to_lowercase().ends_with("_proxy"));
    let mut command = Command::new(path);
    command.env_clear().envs(proxies).env("PATH", crate::PATH).env(TOKEN_VARIABLE, &launch.token);
    Ok(command)
}
