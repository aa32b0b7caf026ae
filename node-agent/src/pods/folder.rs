//! One run's folder, `PLACEDAT-WORKLOAD-POD-ATTEMPT`. It is all that the agent and the shim share.
//!
//! | File | Holds |
//! |---|---|
//! | `launch.pb` | What to run. It is written before anything starts, so no attempt starts twice |
//! | `lock` | The shim's process id, once it can be told to stop. It is locked for as long as the shim lives |
//! | `state.pb` | How far the shim has got |
//! | `killed.pb` | Why the agent last killed one of its processes |
//! | `idle` | That its GPUs have done nothing for as long as they may |
//! | `swapped` | The processes whose GPU memory is in host memory, or may be |
//! | `network.N` | That a network is attached, or may be |
//! | `output.N` | The output, in segments |
//! | `exit.pb` | How the run ended, once its last process is gone |
//! | `exit.pb.new` | Room for that record, so that it can be written on a full disk |
//! | `door` | The shim's socket, for tunnels |
//! | `start/` | What its container sees as `/.allot` |
//! | `scratch/` | Its empty folders, repositories and files on their way to a bucket |
//! | `home/` | The home of a pod that does not keep its home. Kept files are in a [`crate::files::FilesFolder`] |
//!
//! An agent and a shim may be of different versions, so the records are protobuf, which passes over new fields.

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

/// Others may pass through to what is theirs, but may not look.
pub const PASSABLE: u32 = 0o711;

/// One block, which holds any record of an exit.
const EXIT_ROOM: [u8; 4_096] = [0; 4_096];

#[derive(Clone, PartialEq, Message)]
pub struct State {
    #[prost(bool, tag = 2)]
    pub started: bool,
    #[prost(message, required, tag = 3)]
    pub status: PodStatus,
    #[prost(string, tag = 4)]
    pub container: String,
    /// Set before the engine is asked to create one.
    #[prost(bool, tag = 5)]
    pub may_have_container: bool,
    /// Its first process.
    #[prost(int32, tag = 6)]
    pub container_pid: i32,
    /// Its pool asks for the hook library, which cannot be loaded in it.
    #[prost(bool, tag = 7)]
    pub lacks_hook: bool,
    /// The folder in which the engine keeps what the container has changed, if its storage driver has one.
    #[prost(string, tag = 8)]
    pub container_layer: String,
    /// Its own network namespace has a firewall, which the agent keeps current.
    #[prost(bool, tag = 9)]
    pub has_firewall: bool,
}

#[derive(Clone, Message)]
pub struct Exit {
    #[prost(bool, tag = 1)]
    pub started: bool,
    #[prost(message, required, tag = 2)]
    pub end: PodEnd,
}

impl Exit {
    /// With the statuses that a shell gives.
    pub fn not_started(error: &anyhow::Error) -> Self {
        let missing = error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::NotFound);
        let (exit_code, code) =
            (Some(if missing { 127 } else { 126 }), codes::NOT_STARTED.to_owned());
        Self {
            started: false,
            end: PodEnd {
                cause: EndCause::Exited.into(),
                exit_code,
                message: format!("{error:#}"),
                code,
            },
        }
    }

    /// It is no fault of the pod's, which is queued again.
    pub fn turned_away(error: &anyhow::Error) -> Self {
        let end = PodEnd { message: format!("{error:#}"), ..Self::interrupted(false).end };
        Self { started: false, end }
    }

    pub fn interrupted(started: bool) -> Self {
        Self { started, end: PodEnd { cause: EndCause::Interrupted.into(), ..PodEnd::default() } }
    }
}

pub fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

/// Writes a record whole or not at all.
///
/// There is no fsync: a power cut ends the run anyway, and the log knows whether it had started.
pub fn write_whole(path: &Path, contents: &[u8]) -> io::Result<()> {
    let pending = path.with_added_extension("new");
    // It is not truncated first, which would give back the room that it may have been created to hold.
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

    pub fn all(root: &Path) -> io::Result<impl Iterator<Item = (RunKey, Self)> + use<>> {
        let keyed = |entry: fs::DirEntry| {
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
        Ok(fs::read_dir(root)?.flatten().filter_map(keyed))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    /// Returns the lock, locked.
    pub fn create(&self, launch: &Launch) -> io::Result<File> {
        // The folder of all runs may have been removed under the agent.
        if let Some(root) = self.0.parent().filter(|root| !root.exists()) {
            DirBuilder::new().recursive(true).mode(PASSABLE).create(root)?;
        }
        DirBuilder::new().mode(0o700).create(&self.0)?;
        if launch.switch_user {
            fs::set_permissions(&self.0, PermissionsExt::from_mode(PASSABLE))?;
        }
        let lock = create_private(&self.0.join("lock"))?;
        lock.lock()?;
        create_private(&self.0.join("exit.pb.new"))?.write_all(&EXIT_ROOM)?;
        self.record_launch(launch).map(|()| lock)
    }

    pub fn record_launch(&self, launch: &Launch) -> io::Result<()> {
        self.write("launch.pb", &launch.encode_to_vec())
    }

    pub fn launch(&self) -> io::Result<Launch> {
        Ok(Launch::decode(fs::read(self.0.join("launch.pb"))?.as_slice())?)
    }

    pub fn is_tended(&self) -> bool {
        File::open(self.0.join("lock")).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    fn read<T: Message + Default>(&self, name: &str) -> Option<T> {
        T::decode(fs::read(self.0.join(name)).ok()?.as_slice()).ok()
    }

    pub fn state(&self) -> State {
        self.read("state.pb").unwrap_or_default()
    }

    pub fn record_state(&self, state: &State) -> io::Result<()> {
        self.write("state.pb", &state.encode_to_vec())
    }

    /// It is the shim's only while the folder is tended.
    pub fn shim(&self) -> Option<Pid> {
        let line = fs::read_to_string(self.0.join("lock")).ok()?;
        line.strip_suffix('\n')?.parse().ok().filter(|pid| *pid > 1).map(Pid::from_raw)
    }

    /// It is not in the state, which a plain pod then records only once. Replacing a file makes ext4 write it out.
    pub fn record_shim(&self, pid: Pid) -> io::Result<()> {
        File::options()
            .append(true)
            .open(self.0.join("lock"))?
            .write_all(format!("{pid}\n").as_bytes())
    }

    /// With how long ago that was.
    pub fn kill(&self) -> Option<(Finding, Duration)> {
        let when = fs::metadata(self.0.join("killed.pb")).and_then(|file| file.modified()).ok()?;
        Some((self.read("killed.pb")?, when.elapsed().unwrap_or_default()))
    }

    pub fn record_kill(&self, why: &Finding) -> io::Result<()> {
        self.write("killed.pb", &why.encode_to_vec())
    }

    pub fn is_idle(&self) -> bool {
        self.0.join("idle").exists()
    }

    pub fn record_idle(&self, is_idle: bool) -> io::Result<()> {
        if is_idle { self.write("idle", b"") } else { fs::remove_file(self.0.join("idle")) }
    }

    /// A power cut can leave the file empty, which counts as no record.
    pub fn exit(&self) -> Option<Exit> {
        self.read::<Exit>("exit.pb").filter(|exit| exit.end.cause != 0)
    }

    pub fn ended_at(&self) -> Option<SystemTime> {
        fs::metadata(self.0.join("exit.pb")).and_then(|file| file.modified()).ok()
    }

    pub fn record_exit(&self, exit: &Exit) -> io::Result<()> {
        self.write("exit.pb", &exit.encode_to_vec())
    }

    /// Replaces the recorded end with what the agent has since learned. If that fails, the earlier record stands.
    pub fn revise_end(&self, end: &PodEnd) {
        if let Some(exit) = self.exit() {
            self.record_exit(&Exit { end: end.clone(), ..exit }).ok();
        }
    }

    /// False if someone has removed the records by which the run is followed and stopped.
    pub fn has_records(&self) -> bool {
        ["lock", "launch.pb"].iter().all(|name| self.0.join(name).try_exists().unwrap_or(true))
    }

    pub fn write(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        write_whole(&self.0.join(name), contents)
    }
}
