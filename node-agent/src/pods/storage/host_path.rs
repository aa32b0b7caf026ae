//! Opening a host path.
//!
//! The engine is never given a submitter's path, in which a link could be swapped between the check
//! and the mount. The path is opened, what was opened is checked, and that very thing is mounted.

use std::{
    fs::{self, File},
    os::unix::fs::OpenOptionsExt,
};

use allot_bus_schemas::{HostPath, privileges};
use anyhow::{Context, ensure};
use nix::libc::O_PATH;

use crate::pods::{enter::as_user, launch::Launch, mounts::path_of};

pub fn open(launch: &Launch, host_path: &HostPath) -> anyhow::Result<File> {
    // The path is opened as the pod's user, so that the user cannot mount anything beneath a folder
    // which they may not enter.
    let user = launch.user();
    let opener = if user.uid.is_some() { Some(&user) } else { None };
    let open = || File::options().read(true).custom_flags(O_PATH).open(&host_path.path);
    let opened = as_user(opener, open)?.context(host_path.path.clone())?;
    let real_path = fs::read_link(path_of(&opened))?;

    let needed = privileges::host_path(host_path);
    let is_allowed = launch
        .allowed
        .iter()
        .filter(|privilege| privileges::covers(privilege, &needed))
        .filter_map(|privilege| fs::canonicalize(privileges::path_of(privilege)?).ok())
        .any(|root| real_path.starts_with(root));
    ensure!(is_allowed, "a link in it leads out of what is allowed");

    for protected in &launch.protected {
        let protected = fs::canonicalize(protected).unwrap_or_else(|_| protected.into());
        ensure!(
            !real_path.starts_with(&protected) && !protected.starts_with(&real_path),
            "the agent's own files are there; name a folder beside them"
        );
    }
    Ok(opened)
}
