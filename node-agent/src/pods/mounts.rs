//! The mount points that a run (one attempt of a pod) has under `/run`: its storage, and its
//! network namespace.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, PermissionsExt, chown},
    },
    path::PathBuf,
};

use nix::mount::{MntFlags, MsFlags, mount, umount2};

use super::launch::Launch;

/// The group as which git fetches repositories. Only this group may pass through to the mount
/// points. The number is just below the range of UIDs and GIDs that Allot assigns.
pub const FETCHER_GID: u32 = 1_879_999_999;

/// A typed `None`, for the optional arguments of `mount`.
pub const NONE: Option<&str> = None;

/// Creates the run's folder for mount points, and returns the path of `name` in it.
fn prepare_path(launch: &Launch, name: &str) -> io::Result<PathBuf> {
    let folder = launch.mount_folder();
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    // Git must pass through both the run's folder and its parent.
    for path in folder.ancestors().take(2) {
        chown(path, None, Some(FETCHER_GID))?;
        fs::set_permissions(path, PermissionsExt::from_mode(0o710))?;
    }
    Ok(folder.join(name))
}

/// Creates an empty folder on which to mount something.
pub fn new_point(launch: &Launch, name: &str) -> io::Result<PathBuf> {
    let point = prepare_path(launch, name)?;
    fs::create_dir(&point)?;
    Ok(point)
}

/// Returns a short path that leads to exactly this file for as long as it is open.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Bind-mounts an open file or folder, and returns the mount point.
///
/// File systems that are mounted beneath the source are left out, because unmounting those again
/// could unmount the node's own.
pub fn bind(launch: &Launch, name: &str, source: &File) -> io::Result<PathBuf> {
    let point = prepare_path(launch, name)?;
    if source.metadata()?.is_dir() {
        fs::create_dir(&point)?;
    } else {
        fs::write(&point, "")?;
    }
    mount(Some(&path_of(source)), &point, NONE, MsFlags::MS_BIND, NONE)?;
    mount(NONE, &point, NONE, MsFlags::MS_PRIVATE, NONE)?;
    Ok(point)
}

/// Unmounts and removes all the run's mount points. It never deletes what is in a folder, since
/// that would be users' data if an unmount had failed.
pub fn unbind_all(launch: &Launch) -> io::Result<()> {
    let Ok(points) = fs::read_dir(launch.mount_folder()) else { return Ok(()) };
    for point in points.flatten().map(|entry| entry.path()) {
        umount2(&point, MntFlags::MNT_DETACH).ok();
        fs::remove_dir(&point).or_else(|_| fs::remove_file(&point))?;
    }
    fs::remove_dir(launch.mount_folder())
}
