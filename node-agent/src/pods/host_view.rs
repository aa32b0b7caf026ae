//! What a host process (a pod without a container) sees of its node, in its own mount namespace.
//!
//! The process sees its volumes, and only its own user's processes. It can reach its own folders by
//! name, even where they lie in a folder that is closed to it, as they do under `allot up`.

use std::{
    fs::{self, File},
    path::Path,
};

use anyhow::Context;
use nix::mount::{MsFlags, mount};

use super::{
    enter::as_user,
    folder::Folder,
    host_volumes,
    launch::Launch,
    mounts::{NONE, path_of},
};

/// Gives the calling process, which must have only one thread, its view of the node.
pub fn enter(folder: &Folder, launch: &Launch) -> anyhow::Result<()> {
    if !launch.has_own_view && launch.spec().mounts().is_empty() {
        return Ok(());
    }
    host_volumes::enter_namespace().context("cannot give it mounts of its own")?;
    host_volumes::mount_all(folder, launch)?;
    if launch.has_own_view {
        let files = launch.files_folder(folder);
        make_reachable(launch, [folder.path(), files.path()])
            .context("cannot let it reach its own folders")?;
        // Linux before 5.8 refuses this. Others' command lines are then visible, though still not
        // their variables.
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        mount(Some("proc"), "/proc", Some("proc"), flags, Some("hidepid=invisible")).ok();
    }
    Ok(())
}

/// Lets the pod's user reach these paths. An ancestor that the user cannot pass through is covered
/// with an empty folder, in which only these paths are then mounted.
fn make_reachable(launch: &Launch, paths: [&Path; 2]) -> anyhow::Result<()> {
    let user = launch.user();
    // Both are opened first, since mounting over an ancestor of one path may hide the other.
    let opened = [File::open(paths[0])?, File::open(paths[1])?];
    for (path, folder) in paths.into_iter().zip(opened) {
        let above: Vec<_> = path.ancestors().skip(1).filter(|ancestor| ancestor.exists()).collect();
        let closed = as_user(Some(&user), || {
            above.iter().rev().find(|ancestor| !ancestor.join(".").exists())
        })?;
        if let Some(closed) = closed {
            let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
            mount(Some("tmpfs"), *closed, Some("tmpfs"), flags, Some("mode=755"))?;
        }
        if !path.exists() {
            fs::create_dir_all(path)?;
            mount(Some(&path_of(&folder)), path, NONE, MsFlags::MS_BIND, NONE)?;
        }
    }
    Ok(())
}
