//! The mount points that a run has under `/run`: its storage, and its network namespace.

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

/// Just below the projects' ids. Only git has this group, which may pass through to the mount points.
pub const FETCHER_GID: u32 = 1_879_999_999;

fn path_in(launch: &Launch, name: &str) -> io::Result<PathBuf> {
    let folder = launch.mount_folder();
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    for path in folder.ancestors().take(2) {
        chown(path, None, Some(FETCHER_GID))
            .and_then(|()| fs::set_permissions(path, PermissionsExt::from_mode(0o710)))?;
    }
    Ok(folder.join(name))
}

pub fn new_point(launch: &Launch, name: &str) -> io::Result<PathBuf> {
    path_in(launch, name).and_then(|point| fs::create_dir(&point).map(|()| point))
}

pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// File systems that are mounted beneath it are left out: unmounting those again could unmount the node's own.
pub fn bind(launch: &Launch, name: &str, source: &File) -> io::Result<PathBuf> {
    let point = path_in(launch, name)?;
    if source.metadata()?.is_dir() { fs::create_dir(&point) } else { fs::write(&point, "") }?;
    mount(Some(&path_of(source)), &point, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
    mount(None::<&str>, &point, None::<&str>, MsFlags::MS_PRIVATE, None::<&str>)?;
    Ok(point)
}

/// It never deletes what is in a folder, since that would be the users' data if an unmount had failed.
pub fn unbind_all(launch: &Launch) -> io::Result<()> {
    let Ok(points) = fs::read_dir(launch.mount_folder()) else { return Ok(()) };
    for point in points.flatten().map(|entry| entry.path()) {
        umount2(&point, MntFlags::MNT_DETACH).ok();
        fs::remove_dir(&point).or_else(|_| fs::remove_file(&point))?;
    }
    fs::remove_dir(launch.mount_folder())
}
