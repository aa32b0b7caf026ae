//! One run's folder, named `PLACEDAT-WORKLOAD-POD-ATTEMPT`. It holds all the state that the agent
//! and the shim share. A run is one attempt of a pod, and its shim is the process that supervises
//! it.
//!
//! | Entry | Holds |
//! |---|---|
//! | `launch.pb` | What to run. It is written before anything starts, so no attempt starts twice |
//! | `lock` | The shim's process id, once it handles SIGTERM. It is locked while the shim lives |
//! | `state.pb` | How far the shim has got |
//! | `killed.pb` | Why the agent last killed one of the pod's processes |
//! | `idle` | Exists if the pod's GPUs have been idle for as long as its idle limit allows |
//! | `swapped` | The processes whose GPU memory is in host memory, or may be |
//! | `network.N` | Exists if that network is attached, or may be |
//! | `output.N` | The output, in segments |
//! | `exit.pb` | How the run ended, once its last process is gone |
//! | `exit.pb.new` | Space reserved for that record, so that it can be written on a full disk |
//! | `door` | The shim's exec socket |
//! | `start/` | What the container sees as `/.allot` |
//! | `scratch/` | The pod's empty folders, repositories, and files on their way to a bucket |
//! | `home/` | A home that is not kept. Kept files are in a [`crate::files::FilesFolder`] |
//!
//! An agent and a shim may be of different versions, so the records are protobuf, whose readers
//! skip fields that they do not know.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use allot_bus_schemas::{EndCause, Finding, PodEnd, PodRun, PodStatus, codes};
use nix::unistd::Pid;
use prost::Message;

use super::launch::Launch;
use crate::reconcile::RunKey;

/// The mode of a folder that other users may pass through, but may not list.
pub const PASSABLE: u32 = 0o711;

const LAUNCH_FILE: &str = "launch.pb";
const LOCK_FILE: &str = "lock";
const STATE_FILE: &str = "state.pb";
const KILL_FILE: &str = "killed.pb";
const IDLE_FILE: &str = "idle";
const EXIT_FILE: &str = "exit.pb";

/// One disk block, which is enough for any exit record.
const EXIT_RESERVE_BYTES: usize = 4_096;

/// How far the shim has got. Only the shim writes it.
#[derive(Clone, PartialEq, Message)]
pub struct State {
    #[prost(bool, tag = 2)]
    pub started: bool,
    #[prost(message, required, tag = 3)]
    pub status: PodStatus,
    /// The container's id.
    #[prost(string, tag = 4)]
    pub container: String,
    /// This is set before the engine is asked to create a container.
    #[prost(bool, tag = 5)]
    pub may_have_container: bool,
    /// The container's first process.
    #[prost(int32, tag = 6)]
    pub container_pid: i32,
    /// Set if the node pool asks for the hook library, by which pods share a GPU, but the library
    /// cannot be loaded in the pod.
    #[prost(bool, tag = 7)]
    pub lacks_hook: bool,
    /// The folder in which the engine keeps what the container has changed, if its storage driver
    /// has one.
    #[prost(string, tag = 8)]
    pub container_layer: String,
    /// Whether the pod's own network namespace has a firewall, which the agent keeps current.
    #[prost(bool, tag = 9)]
    pub has_firewall: bool,
}

/// How a run ended.
#[derive(Clone, Message)]
pub struct Exit {
    #[prost(bool, tag = 1)]
    pub started: bool,
    #[prost(message, required, tag = 2)]
    pub end: PodEnd,
}

/// Returns whether a program failed to start because a file does not exist.
pub fn is_not_found(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::NotFound)
}

/// Returns the exit code that a shell gives when it cannot start a program.
pub fn start_failure_code(error: &anyhow::Error) -> i32 {
    if is_not_found(error) { 127 } else { 126 }
}

impl Exit {
    /// The pod could not be started, which counts as its failure.
    pub fn not_started(error: &anyhow::Error) -> Self {
        let end = PodEnd {
            cause: EndCause::Exited.into(),
            exit_code: Some(start_failure_code(error)),
            message: format!("{error:#}"),
            code: codes::NOT_STARTED.to_owned(),
        };
        Self { started: false, end }
    }

    /// The node could not start the pod. That is not the pod's fault, so the pod is queued again.
    pub fn failed_on_node(error: &anyhow::Error) -> Self {
        let mut exit = Self::interrupted(false);
        exit.end.message = format!("{error:#}");
        exit
    }

    pub fn interrupted(started: bool) -> Self {
        Self { started, end: PodEnd { cause: EndCause::Interrupted.into(), ..PodEnd::default() } }
    }
}

/// Creates or truncates a file. A new file can be read only by its owner.
pub fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

/// Returns where [`write_whole`] writes a record before it renames it.
fn pending_path(path: &Path) -> PathBuf {
    path.with_added_extension("new")
}

/// Writes a record atomically.
///
/// There is no fsync: a power cut ends the run anyway, and the cluster's log records whether it had
/// started.
pub fn write_whole(path: &Path, contents: &[u8]) -> io::Result<()> {
    let pending = pending_path(path);
    // The file may exist to reserve disk space, which truncating it first would give up.
    let mut file =
        File::options().write(true).create(true).truncate(false).mode(0o600).open(&pending)?;
    file.write_all(contents)?;
    file.set_len(contents.len() as u64)?;
    fs::rename(pending, path)
}

#[derive(Clone)]
pub struct Folder(PathBuf);

impl Folder {
    pub fn at(path: &Path) -> Self {
        Self(path.to_owned())
    }

    pub fn of(root: &Path, (placed_at, run): RunKey) -> Self {
        Self(root.join(format!("{placed_at}-{}-{}-{}", run.workload_id, run.index, run.attempt)))
    }

    /// Lists the runs beneath `root`, and skips entries that are not named like a run.
    pub fn all(root: &Path) -> io::Result<impl Iterator<Item = (RunKey, Self)> + use<>> {
        let parse_entry = |entry: fs::DirEntry| {
            let name = entry.file_name();
            let [placed_at, workload, index, attempt] =
                name.to_str()?.split('-').collect::<Vec<_>>().try_into().ok()?;
            let run = PodRun {
                workload_id: workload.parse().ok()?,
                index: index.parse().ok()?,
                attempt: attempt.parse().ok()?,
            };
            Some(((placed_at.parse().ok()?, run), Self(entry.path())))
        };
        Ok(fs::read_dir(root)?.flatten().filter_map(parse_entry))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    /// Creates the folder and records the launch. Returns the lock file, locked, for the shim to
    /// inherit.
    pub fn create(&self, launch: &Launch) -> io::Result<File> {
        // The folder of all runs may have been removed while the agent was running.
        if let Some(root) = self.0.parent().filter(|root| !root.exists()) {
            DirBuilder::new().recursive(true).mode(PASSABLE).create(root)?;
        }
        DirBuilder::new().mode(0o700).create(&self.0)?;
        if launch.switch_user {
            fs::set_permissions(&self.0, PermissionsExt::from_mode(PASSABLE))?;
        }
        let lock = create_private(&self.0.join(LOCK_FILE))?;
        lock.lock()?;
        let mut reserve = create_private(&pending_path(&self.0.join(EXIT_FILE)))?;
        reserve.write_all(&[0; EXIT_RESERVE_BYTES])?;
        self.record_launch(launch)?;
        Ok(lock)
    }

    pub fn record_launch(&self, launch: &Launch) -> io::Result<()> {
        self.write(LAUNCH_FILE, &launch.encode_to_vec())
    }

    pub fn launch(&self) -> io::Result<Launch> {
        Ok(Launch::decode(fs::read(self.0.join(LAUNCH_FILE))?.as_slice())?)
    }

    /// Returns whether the run's shim is alive, or is about to be started.
    pub fn has_shim(&self) -> bool {
        File::open(self.0.join(LOCK_FILE)).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    fn read<T: Message + Default>(&self, name: &str) -> Option<T> {
        T::decode(fs::read(self.0.join(name)).ok()?.as_slice()).ok()
    }

    /// Returns the default state if the shim has not recorded one yet.
    pub fn state(&self) -> State {
        self.read(STATE_FILE).unwrap_or_default()
    }

    pub fn record_state(&self, state: &State) -> io::Result<()> {
        self.write(STATE_FILE, &state.encode_to_vec())
    }

    /// Returns the shim's process id. Unless [`Self::has_shim`], another process may have that id
    /// by now.
    pub fn shim(&self) -> Option<Pid> {
        let line = fs::read_to_string(self.0.join(LOCK_FILE)).ok()?;
        // A line without a newline is still being written.
        let pid: i32 = line.strip_suffix('\n')?.parse().ok()?;
        // Signalling a lower number would reach init or a whole group of processes.
        if pid > 1 { Some(Pid::from_raw(pid)) } else { None }
    }

    /// Appends the shim's process id to the lock file.
    ///
    /// The id is not part of the state, so that a plain pod writes its state only once. Replacing a
    /// file is slow, because it makes ext4 write the file out.
    pub fn record_shim(&self, pid: Pid) -> io::Result<()> {
        File::options()
            .append(true)
            .open(self.0.join(LOCK_FILE))?
            .write_all(format!("{pid}\n").as_bytes())
    }

    /// Returns why the agent last killed one of the pod's processes, and how long ago that was.
    pub fn last_kill(&self) -> Option<(Finding, Duration)> {
        let killed_at =
            fs::metadata(self.0.join(KILL_FILE)).and_then(|file| file.modified()).ok()?;
        Some((self.read(KILL_FILE)?, killed_at.elapsed().unwrap_or_default()))
    }

    pub fn record_kill(&self, reason: &Finding) -> io::Result<()> {
        self.write(KILL_FILE, &reason.encode_to_vec())
    }

    pub fn is_idle(&self) -> bool {
        self.0.join(IDLE_FILE).exists()
    }

    pub fn record_idle(&self, is_idle: bool) -> io::Result<()> {
        if is_idle { self.write(IDLE_FILE, b"") } else { fs::remove_file(self.0.join(IDLE_FILE)) }
    }

    /// Returns how the run ended. A power cut can leave the file empty, which counts as no record.
    pub fn exit(&self) -> Option<Exit> {
        self.read::<Exit>(EXIT_FILE).filter(|exit| exit.end.cause != 0)
    }

    pub fn ended_at(&self) -> Option<SystemTime> {
        fs::metadata(self.0.join(EXIT_FILE)).and_then(|file| file.modified()).ok()
    }

    pub fn record_exit(&self, exit: &Exit) -> io::Result<()> {
        self.write(EXIT_FILE, &exit.encode_to_vec())
    }

    /// Replaces the recorded end with what the agent has since learned. If that fails, the earlier
    /// record stands.
    pub fn revise_end(&self, end: &PodEnd) {
        if let Some(exit) = self.exit() {
            self.record_exit(&Exit { end: end.clone(), ..exit }).ok();
        }
    }

    /// Returns false if someone has removed the records by which the run is followed and stopped.
    pub fn has_records(&self) -> bool {
        [LOCK_FILE, LAUNCH_FILE].iter().all(|name| self.0.join(name).try_exists().unwrap_or(true))
    }

    pub fn write(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        write_whole(&self.0.join(name), contents)
    }
}
