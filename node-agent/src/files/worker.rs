//! The process that reads and writes inside a pod's files, or inside a volume, on the agent's
//! behalf.
//!
//! Those folders belong to users, who can put links in them at any moment. An agent that runs as
//! root therefore changes the worker's root directory to the folder, and the worker then becomes
//! the files' user. Without root, the worker checks where each path leads before it uses it.

use std::{
    cmp::Reverse,
    env,
    ffi::OsStr,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::chroot,
    path::{Path, PathBuf},
    process::Stdio,
};

use allot_bus_schemas::{PosixUser, limits::MIB, units::format_bytes};
use allot_client::tunnel::archive;
use anyhow::{Context, ensure};
use nix::unistd::{fchdir, geteuid, syncfs};
use serde::{Deserialize, Serialize};
use tokio::process::{Child, Command};

use super::{
    Part,
    folder::MOUNTS,
    usage::{Usage, entries_in, is_recent},
};
use crate::{
    Helper,
    machine::disk,
    pods::enter::{as_user, become_user},
};

/// The exit status of a worker whose files are over the limit for sending. It prints their size as
/// its error.
pub const TOO_LARGE: i32 = 3;

/// The set-user-id and set-group-id bits, which no archive may set.
const SPECIAL_MODES: u32 = 0o6000;

#[derive(Serialize, Deserialize)]
pub struct Job {
    /// The folder to which the worker is confined.
    pub root: PathBuf,
    /// The user as whom to work. Without one, the worker stays the agent's user.
    pub user: Option<PosixUser>,
    /// Whether a user chose the path of `root`. If so, it is opened with that user's rights.
    pub is_users_path: bool,
    pub task: Task,
}

/// Archives are written to the standard output, and read from the standard input.
#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Packs a whole folder of a pod's files.
    Send { limit_bytes: u64 },
    /// Unpacks into an empty folder, keeping owners and modes.
    Receive,
    /// Packs one path for `allot cp`.
    CopyOut { path: PathBuf },
    /// Unpacks what `allot cp` sends.
    CopyIn { path: PathBuf, name: String },
    /// Deletes the files that a pod wrote last until the disk has room again, and prints what it
    /// deleted.
    Trim,
}

impl Job {
    pub fn new(root: impl Into<PathBuf>, task: Task) -> Self {
        Self { root: root.into(), user: None, is_users_path: false, task }
    }

    /// Starts a worker for this job, with pipes as its standard output and standard error.
    pub fn spawn(&self, input: Stdio) -> io::Result<Child> {
        let mut command =
            Command::from(Helper::Files { job: serde_json::to_string(self)? }.command());
        command.env_clear().stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
    }
}

/// Waits for a worker, and returns what it printed.
pub async fn finish(worker: Child) -> anyhow::Result<String> {
    let output = worker.wait_with_output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The worker's own entry point. Its error is a bare sentence, since the agent passes that on to
/// users.
pub fn run(job: &str) -> anyhow::Result<()> {
    let job: Job = serde_json::from_str(job)?;
    if let Err(error) = confine(&job).and_then(|()| work(job.task)) {
        writeln!(io::stderr(), "{error:#}")?;
        std::process::exit(1);
    }
    Ok(())
}

fn confine(job: &Job) -> anyhow::Result<()> {
    let is_root = geteuid().is_root();
    let user = if is_root { job.user.as_ref() } else { None };
    let opener = if job.is_users_path { user } else { None };
    let root = as_user(opener, || File::open(&job.root))?;
    fchdir(root.with_context(|| format!("cannot open {}", job.root.display()))?)?;
    if is_root {
        chroot(".").context("cannot confine the copy to its folder")?;
    }
    user.map_or(Ok(()), become_user)
}

fn work(task: Task) -> anyhow::Result<()> {
    match task {
        Task::Send { limit_bytes } => send(limit_bytes),
        Task::Receive => receive(),
        Task::CopyOut { path } => {
            fs::symlink_metadata(&path)
                .with_context(|| format!("cannot read {}", path.display()))?;
            check_is_inside(&path)?;
            Ok(archive::pack(&path, io::stdout().lock())?)
        }
        Task::CopyIn { path, name } => {
            check_is_inside(&path)?;
            let name = if name.is_empty() { None } else { Some(OsStr::new(&name)) };
            Ok(archive::unpack(io::stdin().lock(), name, &path)?)
        }
        Task::Trim => trim(),
    }
}

/// Fails if a link leads the path out of the worker's folder. Without root, nothing else confines
/// the worker.
fn check_is_inside(path: &Path) -> anyhow::Result<()> {
    let root = env::current_dir()?;
    let whole = root.join(path);
    let nearest_folder = whole.ancestors().find(|ancestor| ancestor.is_dir()).unwrap_or(&root);
    ensure!(
        fs::canonicalize(nearest_folder)?.starts_with(&root),
        "a link in {} leads outside",
        path.display()
    );
    Ok(())
}

fn send(limit_bytes: u64) -> anyhow::Result<()> {
    let names = Part::ALL.map(Part::name).into_iter().chain([MOUNTS]);
    let paths: Vec<_> = names.map(Path::new).filter(|path| path.exists()).collect();
    let bytes = paths.iter().map(|path| Usage::of_tree(path)).sum::<Usage>().bytes;
    if bytes > limit_bytes {
        writeln!(io::stderr(), "{}", format_bytes(bytes))?;
        std::process::exit(TOO_LARGE);
    }
    let mut builder = tar::Builder::new(io::BufWriter::new(io::stdout().lock()));
    for path in paths {
        archive::append_tree(&mut builder, path, path)?;
    }
    Ok(builder.into_inner()?.flush()?)
}

fn receive() -> anyhow::Result<()> {
    let mut archive = tar::Archive::new(io::stdin().lock());
    archive.set_preserve_permissions(true);
    archive.set_mask(SPECIAL_MODES);
    archive.set_preserve_ownerships(geteuid().is_root());
    archive.unpack(".")?;
    // The rest of the input is read, so that the sender does not get a broken pipe.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    // The sender may delete its copy once this has succeeded.
    Ok(syncfs(File::open(".")?)?)
}

fn trim() -> anyhow::Result<()> {
    let mut files: Vec<_> = Part::ALL
        .iter()
        .flat_map(|part| entries_in(Path::new(part.name())))
        .filter(|(_, metadata)| !metadata.is_dir() && is_recent(metadata))
        .collect();
    // The newest file is the one that the full disk cut short. Small files, such as logs, go last
    // since they free little.
    files.sort_by_key(|(_, metadata)| {
        (metadata.len() < MIB as u64, Reverse(metadata.modified().ok()))
    });
    let mut deleted = Vec::new();
    for (path, _) in files {
        if disk::shortage(Path::new(".")).is_none() {
            break;
        }
        fs::remove_file(&path)?;
        deleted.push(path);
    }
    let shown =
        |path: &Path| path.strip_prefix(Part::Work.name()).unwrap_or(path).display().to_string();
    match deleted.as_slice() {
        [] => {}
        [only] => write!(io::stdout(), "{}", shown(only))?,
        [first, others @ ..] => {
            write!(io::stdout(), "{} and {} more of its newest files", shown(first), others.len())?
        }
    }
    Ok(io::stdout().flush()?)
}
