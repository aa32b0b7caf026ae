//! How the shim (the process that supervises a pod) sets up the starter. The starter is a small
//! program that runs first in a container, waits for the environment variables, and then executes
//! the pod's command. Its source is in `starter/`.
//!
//! A container sees the run's `start/` folder as `/.allot`. That folder holds the starter, the
//! pipes that carry variables to it, MPI's files and the hook library, by which pods share a GPU.

use std::{
    fs, io,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use nix::{sys::stat::Mode, unistd::mkfifo};
use tokio::{io::AsyncWriteExt, net::unix::pipe};

use super::{enter::GROUP_UMASK, environment::Variables, folder::Folder, gang::Peers, shim::Pod};

const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/starter"));

/// The folder's name in the run's folder.
pub const FOLDER: &str = "start";
pub const IN_CONTAINER: &str = "/.allot";

/// Returns the path at which the pod sees a file of the folder.
pub fn path(pod: &Pod, name: &str) -> String {
    let folder = match pod.launch.engine {
        Some(_) => IN_CONTAINER.into(),
        None => pod.folder.path().join(FOLDER),
    };
    folder.join(name).to_string_lossy().into_owned()
}

fn make_world_readable(path: &Path) -> io::Result<()> {
    fs::set_permissions(path, PermissionsExt::from_mode(0o755))
}

/// Adds a file that any user in the pod can read and execute.
pub fn add_file(run: &Folder, name: &str, contents: &[u8]) -> io::Result<()> {
    let folder = run.path().join(FOLDER);
    fs::create_dir_all(&folder)?;
    make_world_readable(&folder)?;
    let file = folder.join(name);
    fs::write(&file, contents)?;
    make_world_readable(&file)
}

/// Adds the starter, and MPI's files if the pod needs them. Returns the folder's path on the node.
pub fn install(pod: &Pod) -> anyhow::Result<PathBuf> {
    let folder = pod.folder.path().join(FOLDER);
    add_file(&pod.folder, "starter", PROGRAM)?;
    if let Some(peers) = Peers::of(&pod.launch).filter(Peers::is_mpi) {
        symlink("starter", folder.join("gang-shell"))?;
        add_file(&pod.folder, "hostfile", peers.host_file().as_bytes())?;
        add_file(&pod.folder, "peers", peers.address_file().as_bytes())?;
    }
    Ok(folder)
}

/// Wraps an MPI worker's command in a starter that runs the commands which MPI's launcher sends.
/// The command of any other pod is returned unchanged.
pub fn wrap_mpi_worker(pod: &Pod, command: Vec<String>) -> Vec<String> {
    let is_worker = Peers::of(&pod.launch).is_some_and(|peers| peers.is_mpi() && peers.rank() > 0);
    if !is_worker {
        return command;
    }
    let mut wrapped = vec![path(pod, "starter"), "await-launcher".into()];
    let only_waits = pod.launch.assignment.gang.as_ref().is_some_and(|gang| gang.only_waits);
    if !only_waits {
        wrapped.extend(command);
    }
    wrapped
}

/// A named pipe that carries variables to one starter, so that the engine never sees or stores
/// them. The starter holds its program back until they have arrived.
pub struct VariablePipe {
    path: PathBuf,
    sender: pipe::Sender,
    umask: Option<u32>,
}

impl VariablePipe {
    pub fn new(pod: &Pod) -> anyhow::Result<Self> {
        let path = pod.folder.path().join(FOLDER).join(uuid::Uuid::new_v4().to_string());
        mkfifo(&path, Mode::empty())?;
        make_world_readable(&path)?;
        // Opening it for writing alone would fail, since the starter has not opened it yet.
        let sender = pipe::OpenOptions::new().read_write(true).open_sender(&path)?;
        let umask = if pod.launch.user().has_project_group() { Some(GROUP_UMASK) } else { None };
        Ok(Self { path, sender, umask })
    }

    pub fn path_in_container(&self) -> String {
        format!("{IN_CONTAINER}/{}", self.path.file_name().unwrap_or_default().display())
    }

    /// Sends the variables in the format that `starter/main.rs` describes.
    pub async fn send(&mut self, variables: &Variables) {
        let mut message = Vec::new();
        for (name, value) in variables {
            message.extend([name.as_bytes(), b"=", value, b"\0"].concat());
        }
        if let Some(umask) = self.umask {
            message.extend(format!("={umask}\0").bytes());
        }
        message.push(0);
        self.sender.write_all(&message).await.ok();
    }

    /// Has the starter of an exec session send SIGHUP to its program.
    pub fn hang_up(&self) {
        self.sender.try_write(&[1]).ok();
    }
}

impl Drop for VariablePipe {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}
