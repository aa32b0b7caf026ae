//! One run's folder, `PLACEDAT-WORKLOAD-POD-ATTEMPT`. It is all that the agent and the shepherd share.
//!
//! | File | Holds |
//! |---|---|
//! | `launch.pb` | What to run. It is written before anything starts, so no attempt starts twice |
//! | `lock` | Nothing. It is locked for as long as the shepherd lives |
//! | `pid` | The shepherd's, once the program has started |
//! | `output.N` | The output, in segments |
//! | `exit.pb` | How the run ended, once its last process is gone |
//! | `work/` | The working directory, unless the workload names one |
//!
//! An agent and a shepherd may be of different versions, so the records are protobuf, which passes over new fields.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use allot_bus_schemas::{Assignment, EndCause, PodEnd, PodRun};
use nix::unistd::Pid;
use prost::Message;

use crate::reconcile::RunKey;

/// Every process of a run inherits this variable, by which they are found if their shepherd is killed.
pub const TOKEN_VARIABLE: &str = "ALLOT_RUN_TOKEN";

#[derive(Clone, Message)]
pub struct Launch {
    #[prost(message, required, tag = 1)]
    pub assignment: Assignment,
    #[prost(string, tag = 2)]
    pub token: String,
}

impl Launch {
    pub fn mark(&self) -> String {
        format!("{TOKEN_VARIABLE}={}", self.token)
    }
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
    pub fn not_started(message: &str, error: &io::Error) -> Self {
        let exit_code = Some(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 });
        Self { started: false, end: PodEnd { cause: EndCause::Exited.into(), exit_code, message: message.to_owned() } }
    }
}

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
        DirBuilder::new().mode(0o700).create(&self.0)?;
        let lock = File::create(self.0.join("lock"))?;
        lock.lock()?;
        self.write("launch.pb", &launch.encode_to_vec())?;
        Ok(lock)
    }

    pub fn launch(&self) -> io::Result<Launch> {
        Ok(Launch::decode(fs::read(self.0.join("launch.pb"))?.as_slice())?)
    }

    pub fn is_tended(&self) -> bool {
        File::open(self.0.join("lock")).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    /// It is the shepherd's only while the folder is tended.
    pub fn shepherd(&self) -> Option<Pid> {
        fs::read_to_string(self.0.join("pid")).ok()?.parse().ok().filter(|pid| *pid > 1).map(Pid::from_raw)
    }

    pub fn record_start(&self) -> io::Result<()> {
        self.write("pid", std::process::id().to_string().as_bytes())
    }

    /// A power cut can leave the file empty, which counts as no record.
    pub fn exit(&self) -> Option<Exit> {
        Exit::decode(fs::read(self.0.join("exit.pb")).ok()?.as_slice()).ok().filter(|exit| exit.end.cause != 0)
    }

    pub fn ended_at(&self) -> Option<SystemTime> {
        fs::metadata(self.0.join("exit.pb")).and_then(|file| file.modified()).ok()
    }

    pub fn record_exit(&self, exit: &Exit) -> io::Result<()> {
        self.write("exit.pb", &exit.encode_to_vec())
    }

    /// Whole or not at all. There is no fsync: a power cut ends the run anyway, and the log knows whether it had started.
    fn write(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let draft = self.0.join(format!("{name}.new"));
        fs::write(&draft, contents)?;
        fs::rename(draft, self.0.join(name))
    }
}
