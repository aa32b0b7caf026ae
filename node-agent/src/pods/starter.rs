//! The folder that a container sees as `/.allot`: the starter, the pipes that carry its variables, MPI's files and the hook library.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use nix::{sys::stat::Mode, unistd::mkfifo};
use tokio::{io::AsyncWriteExt, net::unix::pipe};

use super::{
    enter::GROUP_UMASK, environment::Variables, folder::Folder, gang::Peers, launch::Launch,
    shim::Pod,
};

const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/starter"));

/// In the run's folder.
pub const FOLDER: &str = "start";
pub const IN_CONTAINER: &str = "/.allot";

/// As the pod sees it.
pub fn path(pod: &Pod, name: &str) -> String {
    let folder = if pod.launch.engine.is_some() {
        IN_CONTAINER.into()
    } else {
        pod.folder.path().join(FOLDER)
    };
    folder.join(name).to_string_lossy().into_owned()
}

fn open_to_all(path: &Path) -> std::io::Result<()> {
    fs::set_permissions(path, PermissionsExt::from_mode(0o755))
}

/// Anyone in the pod can read and run it.
pub fn add_file(run: &Folder, name: &str, bytes: &[u8]) -> std::io::Result<()> {
    let folder = run.path().join(FOLDER);
    fs::create_dir_all(&folder).and_then(|()| open_to_all(&folder))?;
    fs::write(folder.join(name), bytes).and_then(|()| open_to_all(&folder.join(name)))
}

pub fn install(pod: &Pod) -> anyhow::Result<PathBuf> {
    let (folder, write) =
        (pod.folder.path().join(FOLDER), |name, bytes: &[u8]| add_file(&pod.folder, name, bytes));
    write("starter", PROGRAM)?;
    if let Some(peers) = Peers::of(&pod.launch).filter(Peers::is_mpi) {
        symlink("starter", folder.join("gang-shell"))?;
        write("hostfile", peers.host_file().as_bytes())?;
        write("peers", peers.address_file().as_bytes())?;
    }
    Ok(folder)
}

/// What an MPI worker runs, given what it would otherwise.
pub fn around(pod: &Pod, program: Vec<String>) -> Vec<String> {
    let is_worker =
        |launch: &Launch| Peers::of(launch).is_some_and(|peers| peers.is_mpi() && peers.rank() > 0);
    match &pod.launch.assignment.gang {
        Some(gang) if is_worker(&pod.launch) => [
            vec![path(pod, "starter"), "await-launcher".into()],
            if gang.only_waits { Vec::new() } else { program },
        ]
        .concat(),
        _ => program,
    }
}

/// Variables reach the starter by a pipe, so the engine never sees or stores them. It waits until they have.
pub struct Feed {
    file: PathBuf,
    pipe: pipe::Sender,
    umask: Option<u32>,
}

impl Feed {
    pub fn new(pod: &Pod) -> anyhow::Result<Self> {
        let file = pod.folder.path().join(FOLDER).join(uuid::Uuid::new_v4().to_string());
        mkfifo(&file, Mode::empty())?;
        open_to_all(&file)?;
        let umask = if pod.launch.user().has_project_group() { Some(GROUP_UMASK) } else { None };
        Ok(Self {
            pipe: pipe::OpenOptions::new().read_write(true).open_sender(&file)?,
            file,
            umask,
        })
    }

    /// The starter's words before the folder and the program.
    pub fn words(&self, mode: &str) -> [String; 2] {
        [
            mode.into(),
            format!("{IN_CONTAINER}/{}", self.file.file_name().unwrap_or_default().display()),
        ]
    }

    pub async fn send(&mut self, variables: &Variables) {
        let entries = variables
            .iter()
            .flat_map(|(name, value)| [name.as_bytes(), b"=", value, b"\0"].concat());
        let umask = self.umask.map(|umask| format!("={umask}\0")).unwrap_or_default();
        self.pipe
            .write_all(&entries.chain(umask.bytes()).chain([0]).collect::<Vec<_>>())
            .await
            .ok();
    }

    pub fn hang_up(&self) {
        self.pipe.try_write(&[1]).ok();
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        fs::remove_file(&self.file).ok();
    }
}
