//! Mounting named volumes for a host process (a pod without a container), in its own mount
//! namespace.
//!
//! A mount point that is missing is created as the pod's user, if that user has permission.
//! Otherwise the nearest folder that exists is replaced, in that namespace only, by a read-only
//! copy of its entries that also has the mount point. So a volume can be mounted at `/data` without
//! changing the node's root directory.

use std::{
    env,
    fs::{self, File},
    os::unix::fs::{MetadataExt, chown, chroot, symlink},
    path::{Path, PathBuf},
    process::Stdio,
    sync::OnceLock,
};

use allot_bus_schemas::{Mount, Source};
use anyhow::Context;
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::statvfs::{FsFlags, statvfs},
    unistd::{getegid, geteuid},
};

use super::{
    enter::as_user,
    folder::Folder,
    launch::Launch,
    mounts::{NONE, path_of},
    storage::open_volume,
};
use crate::Helper;

/// Returns whether this agent can mount volumes for host processes. Without root that takes user
/// namespaces, which some distributions turn off.
pub fn are_supported() -> bool {
    static SUPPORTED: OnceLock<bool> = OnceLock::new();
    *SUPPORTED.get_or_init(|| {
        let trial = Helper::TryMounts.command().stdin(Stdio::null()).stderr(Stdio::null()).status();
        trial.is_ok_and(|status| status.success())
    })
}

/// Moves the calling process, which must have only one thread, into a new mount namespace.
pub fn enter_namespace() -> anyhow::Result<()> {
    let uid = geteuid();
    let gid = getegid();
    if uid.is_root() {
        unshare(CloneFlags::CLONE_NEWNS)?;
    } else {
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    }
    // The node's later mounts still reach the pod, and the pod's never reach the node.
    Ok(mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?)
}

/// Mounts the pod's volumes. Call it in the pod's own mount namespace.
pub fn mount_all(folder: &Folder, launch: &Launch) -> anyhow::Result<()> {
    let spec = launch.spec();
    let mut mounts = spec.mounts();
    if mounts.is_empty() {
        return Ok(());
    }
    // A volume that is mounted inside another comes after it.
    mounts.sort_by_key(|mount| mount.path.len());
    let staging = folder.path().join("mirror");
    fs::create_dir_all(&staging)?;
    // All are opened first, since a mount could hide the folder of a later one.
    let mut volumes = Vec::new();
    for Mount { path, source, is_writable } in mounts {
        let Source::Volume(name) = source else {
            anyhow::bail!("a host process can mount only named volumes")
        };
        let volume = open_volume(launch, name).with_context(|| format!("cannot mount {path}"))?;
        volumes.push((volume, path, is_writable));
    }
    for (volume, path, is_writable) in volumes {
        let mounted = create_mount_point(launch, Path::new(path), &staging)
            .and_then(|()| bind(&volume, path, is_writable));
        mounted.with_context(|| format!("cannot mount {path}"))?;
    }
    Ok(())
}

fn bind(volume: &File, path: &str, is_writable: bool) -> anyhow::Result<()> {
    mount(Some(&path_of(volume)), path, NONE, MsFlags::MS_BIND, NONE)?;
    let mut flags = MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    flags.set(MsFlags::MS_RDONLY, !is_writable);
    // A user namespace may not drop a restriction that the node's own mount has.
    flags.set(MsFlags::MS_NOEXEC, statvfs(path)?.flags().contains(FsFlags::ST_NOEXEC));
    Ok(mount(NONE, path, NONE, flags, NONE)?)
}

fn create_mount_point(launch: &Launch, path: &Path, staging: &Path) -> anyhow::Result<()> {
    let existing = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(Path::new("/"));
    let missing = path.strip_prefix(existing)?;
    if missing.as_os_str().is_empty() {
        return Ok(());
    }
    let existing = fs::canonicalize(existing)?;
    let user = launch.user();
    let creator = if launch.switch_user { Some(&user) } else { None };
    let create_as_user = || as_user(creator, || fs::create_dir_all(path));
    if existing != Path::new("/") && create_as_user()?.is_ok() {
        return Ok(());
    }
    mirror(&existing, missing, staging)
}

/// Covers a folder with a read-only one that has all the same entries, and `missing` as well.
fn mirror(folder: &Path, missing: &Path, staging: &Path) -> anyhow::Result<()> {
    let metadata = fs::metadata(folder)?;
    let options = format!("mode={:o}", metadata.mode() & 0o7777);
    mount(Some("tmpfs"), staging, Some("tmpfs"), MsFlags::empty(), Some(options.as_str()))?;
    // The staging folder may lie beneath one of the entries, and must not be copied into itself.
    mount(NONE, staging, NONE, MsFlags::MS_UNBINDABLE, NONE)?;
    // This fails in a user namespace, which knows no user but the agent's.
    chown(staging, Some(metadata.uid()), Some(metadata.gid())).ok();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let copy: PathBuf = staging.join(entry.file_name());
        let file_type = entry.file_type()?;
        if file_type.is_symlink() {
            symlink(fs::read_link(entry.path())?, copy)?;
            continue;
        }
        if file_type.is_dir() {
            fs::create_dir(&copy)?;
        } else {
            fs::write(&copy, "")?;
        }
        mount(Some(&entry.path()), &copy, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?;
    }
    fs::create_dir_all(staging.join(missing))?;
    mount(NONE, staging, NONE, MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, NONE)?;
    mount(NONE, staging, NONE, MsFlags::MS_PRIVATE, NONE)?;
    env::set_current_dir(staging)?;
    mount(Some("."), folder, NONE, MsFlags::MS_MOVE, NONE)?;
    // A mount over the root takes effect only once the process changes its root to it.
    if folder == Path::new("/") {
        chroot(".")?;
    }
    Ok(env::set_current_dir("/")?)
}
