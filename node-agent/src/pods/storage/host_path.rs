//! Opening a host path.
//!
//! The engine is never given a submitter's path, in which a link could be swapped between the check and the mount. The
//! path is opened, what was opened is checked, and that very thing is mounted.

use std::{
    fs::{self, File},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
};

use allot_bus_schemas::{HostPath, privileges};
use anyhow::{Context, ensure};
use nix::libc::O_PATH;

use crate::pods::{enter::as_user, launch::Launch, mounts::path_of};

pub fn open(launch: &Launch, host_path: &HostPath) -> anyhow::Result<File> {
    // As the pod's user, so that a folder which is closed to them keeps them from all that is beneath it.
    let user = launch.user();
    let open = || File::options().read(true).custom_flags(O_PATH).open(&host_path.path);
    let opened = as_user(user.uid.map(|_| &user), open)?.context(host_path.path.clone())?;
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
    let mut protected =
        launch.protected.iter().map(|own| fs::canonicalize(own).unwrap_or_else(|_| own.into()));
    let reaches = |own: PathBuf| real.starts_with(&own) || own.starts_with(&real);
    ensure!(!protected.any(reaches), "the agent's own files are there; name a folder beside them");
    Ok(opened)
}
