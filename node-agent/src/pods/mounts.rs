//! The mount points that a run has under `/run`: its host paths, and its network namespace.
//!
//! The engine is never given a submitter's path, in which a link could be swapped between the check and the mount. The
//! path is opened, what was opened is checked, and that very thing is mounted.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    thread,
};

use allot_bus_schemas::{HostPath, privileges};
use anyhow::{Context, anyhow, ensure};
use nix::{
    libc::O_PATH,
    mount::{MntFlags, MsFlags, mount, umount2},
};

use super::{enter::become_user, launch::Launch};

/// Returns a mount point for each. It has a thread of its own, which hung storage may keep for good.
pub async fn bind_host_paths(launch: Launch) -> anyhow::Result<Vec<PathBuf>> {
    let (done, outcome) = tokio::sync::oneshot::channel();
    thread::spawn(move || done.send(bind_each(&launch)));
    outcome.await?
}

fn bind_each(launch: &Launch) -> anyhow::Result<Vec<PathBuf>> {
    let bind = |(number, host_path): (usize, &HostPath)| {
        let bound = open(launch, host_path).and_then(|opened| Ok(bind(launch, &format!("path-{number}"), &opened)?));
        bound.with_context(|| format!("cannot mount {}", host_path.path))
    };
    launch.spec().host_paths().iter().enumerate().map(bind).collect()
}

fn open(launch: &Launch, host_path: &HostPath) -> anyhow::Result<File> {
    // As the pod's user, so that a folder which is closed to them keeps them from all that is beneath it.
    let as_its_user = || {
        if launch.user().uid.is_some() {
            become_user(&launch.user())?;
        }
        anyhow::Ok(File::options().read(true).custom_flags(O_PATH).open(&host_path.path)?)
    };
    let opened = thread::scope(|scope| scope.spawn(as_its_user).join()).map_err(|_| anyhow!("opening it failed"))??;
    let real = fs::read_link(path_of(&opened))?;

    let needed = privileges::host_path(host_path);
    let roots = launch
        .allowed
        .iter()
        .filter(|allowed| privileges::covers(allowed, &needed))
        .filter_map(|allowed| privileges::path_of(allowed));
    ensure!(
        roots.flat_map(fs::canonicalize).any(|root| real.starts_with(root)),
        "a link in it leads out of what is allowed"
    );
    let reaches = |own: &String| real.starts_with(own) || Path::new(own).starts_with(&real);
    ensure!(!launch.protected.iter().any(reaches), "the agent's own files are there; name a folder beside them");
    Ok(opened)
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// File systems that are mounted beneath it are left out: unmounting those again could unmount the node's own.
pub fn bind(launch: &Launch, name: &str, source: &File) -> io::Result<PathBuf> {
    let point = launch.mount_folder().join(name);
    DirBuilder::new().recursive(true).mode(0o700).create(launch.mount_folder())?;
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
