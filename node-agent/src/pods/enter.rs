//! Giving up all that a host process may not have, and then becoming its program.
//!
//! The pod's own program starts from a fork of the shim, which saves loading the binary again. A visitor's starts from a
//! helper, so that the shim never waits for a process that the pod could stop.

use std::{
    convert::Infallible,
    ffi::OsString,
    fs::{DirBuilder, File},
    io::{self, Read, Write},
    os::{
        fd::AsFd,
        unix::{
            ffi::OsStringExt,
            fs::{DirBuilderExt, MetadataExt, chown, fchown, lchown},
            process::CommandExt,
        },
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use allot_bus_schemas::PosixUser;
use anyhow::Context;
use nix::{
    sched::{CloneFlags, setns},
    sys::{
        signal::{SigHandler, Signal, signal},
        stat::{Mode, umask},
        wait::waitpid,
    },
    unistd::{ForkResult, Pid, dup2_stderr, dup2_stdin, dup2_stdout, fork, setpgid, setsid},
};
use prost::Message;
use rustix::thread::{self, CapabilitySet, CapabilitySets, Gid, Uid};
use serde::{Deserialize, Serialize};

use super::{
    console::Ends, environment::Variables, folder::Folder, host_view, launch::Launch, network,
};
use crate::files::Part;

const DEFAULT_UMASK: u32 = 0o022;

/// Lets the project's other members change what a pod writes where they can reach it, such as in a volume.
pub const GROUP_UMASK: u32 = 0o002;

/// What to run. It has secrets, so it is in no file: the helper reads it first from its standard input, after its length.
#[derive(Message)]
pub struct Entry {
    #[prost(string, repeated, tag = 1)]
    pub command: Vec<String>,
    #[prost(btree_map = "string, bytes", tag = 2)]
    pub variables: Variables,
    /// It is the standard output.
    #[prost(bool, tag = 3)]
    pub has_terminal: bool,
    /// Without a terminal, the rest of the standard input is the program's.
    #[prost(bool, tag = 4)]
    pub has_input: bool,
}

impl Entry {
    pub fn framed(&self) -> Vec<u8> {
        [&self.encoded_len().to_ne_bytes()[..], &self.encode_to_vec()].concat()
    }

    /// Without reading a byte beyond it.
    fn read() -> anyhow::Result<Self> {
        let (mut input, mut length) =
            (File::from(io::stdin().as_fd().try_clone_to_owned()?), [0; size_of::<usize>()]);
        input.read_exact(&mut length)?;
        let mut bytes = vec![0; usize::from_ne_bytes(length)];
        input.read_exact(&mut bytes)?;
        Ok(Self::decode(bytes.as_slice())?)
    }
}

/// Why the program was not started.
#[derive(Serialize, Deserialize)]
struct Complaint {
    missing: bool,
    message: String,
}

impl Complaint {
    fn of(error: &anyhow::Error) -> Self {
        let missing = error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::NotFound);
        Self { missing, message: format!("{error:#}") }
    }
}

/// The helper for a visitor.
pub fn run(folder: &Path) -> anyhow::Result<()> {
    let (folder, entry) = (Folder::at(folder), Entry::read()?);
    let Err(error) = enter(&folder, &folder.launch()?, entry);
    let Complaint { missing, message } = Complaint::of(&error);
    writeln!(io::stderr(), "allot: {message}")?;
    std::process::exit(if missing { 127 } else { 126 });
}

/// Returns once the program has taken the child's place.
#[allow(unsafe_code, reason = "no safe call runs code between fork and exec")]
pub fn fork_into(
    folder: &Folder,
    launch: &Launch,
    entry: Entry,
    ends: Ends,
) -> anyhow::Result<Pid> {
    // The child's end closes by itself when the program starts.
    let (mut complaints, mut complain) = io::pipe()?;
    // SAFETY: the shim's other threads only move output, and the one lock that they share with the child is the
    // allocator's, which the C library frees across a fork.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        let streams =
            dup2_stdin(&ends.input).and(dup2_stdout(&ends.output)).and(dup2_stderr(&ends.errors));
        let Err(error) =
            streams.map_err(anyhow::Error::from).and_then(|()| enter(folder, launch, entry));
        complain.write_all(&serde_json::to_vec(&Complaint::of(&error)).unwrap_or_default()).ok();
        // SAFETY: it ends the process, and runs none of the shim's handlers.
        unsafe { nix::libc::_exit(126) }
    };
    drop((complain, ends));
    let mut said = Vec::new();
    if complaints.read_to_end(&mut said)? == 0 {
        return Ok(child);
    }
    waitpid(child, None)?;
    let Complaint { missing, message } = serde_json::from_slice(&said)?;
    Err(io::Error::new(
        if missing { io::ErrorKind::NotFound } else { io::ErrorKind::Other },
        message,
    )
    .into())
}

fn enter(folder: &Folder, launch: &Launch, entry: Entry) -> anyhow::Result<Infallible> {
    let spec = launch.spec();
    // In a group of its own, or a script's `kill 0` would reach the shim.
    if entry.has_terminal {
        setsid()?;
        rustix::process::ioctl_tiocsctty(io::stdout())?;
    } else {
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    }
    launch.cgroup.iter().try_for_each(|cgroup| cgroup.join()).context("cannot confine it")?;
    if let Some(namespace) = network::namespace(launch) {
        setns(File::open(namespace)?, CloneFlags::CLONE_NEWNET)
            .context("cannot give it its networks")?;
    }
    // Without privileges it cannot go below the agent's own, and then it keeps that.
    std::fs::write("/proc/self/oom_score_adj", launch.oom_score_adj.to_string()).ok();
    let has_home = spec.create_home_dir() || launch.keeps_home();
    let home =
        if has_home { Some(create_for_user(launch, launch.home_folder(folder))?) } else { None };
    if launch.switch_user {
        umask(Mode::from_bits_truncate(if launch.user().has_project_group() {
            GROUP_UMASK
        } else {
            DEFAULT_UMASK
        }));
    }
    host_view::enter(folder, launch)?;
    if spec.working_dir.is_empty() {
        std::env::set_current_dir(create_for_user(
            launch,
            launch.files_folder(folder).part(Part::Work),
        )?)?;
    }
    if launch.switch_user {
        // Or it could not open /dev/stdout.
        for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
            fchown(stream, launch.user().uid, None)?;
        }
        thread::set_keep_capabilities(true)?;
        become_user(&launch.user()).context("cannot change to its user")?;
        keep_only(if launch.locks_memory() {
            CapabilitySet::IPC_LOCK
        } else {
            CapabilitySet::empty()
        })?;
    }
    let is_root = nix::unistd::geteuid().is_root();
    anyhow::ensure!(
        !(is_root && launch.security().run_as_non_root()),
        "it must not run as root, and this agent runs host processes as itself"
    );
    if !spec.working_dir.is_empty() {
        let attempt =
            || format!("cannot work in {} as the UID {}", spec.working_dir, nix::unistd::geteuid());
        std::env::set_current_dir(&spec.working_dir).with_context(attempt)?;
    }

    heed_all_signals();
    let (program, arguments) = entry.command.split_first().context("there is nothing to run")?;
    let mut command = Command::new(program);
    command
        .args(arguments)
        .env_clear()
        .env("PATH", crate::PATH)
        .envs(home.map(|home| ("HOME", home)));
    command
        .envs(entry.variables.into_iter().map(|(name, value)| (name, OsString::from_vec(value))));
    if entry.has_terminal {
        command.stdin(io::stdout().as_fd().try_clone_to_owned()?);
    } else if !entry.has_input {
        command.stdin(Stdio::null());
    }
    Err(command.exec()).with_context(|| format!("cannot start {program:?}"))
}

/// An agent under `nohup`, or in a script's background, ignores some, and its pods would inherit that.
#[allow(unsafe_code, reason = "no safe call sets a signal's default action")]
fn heed_all_signals() {
    for own in Signal::iterator() {
        // SAFETY: no handler is installed, and the one that is replaced is not looked at.
        unsafe { signal(own, SigHandler::SigDfl) }.ok();
    }
}

/// Creates a folder that only the pod's user may enter, unless an earlier attempt has.
fn create_for_user(launch: &Launch, path: PathBuf) -> anyhow::Result<PathBuf> {
    if !path.is_dir() {
        let owner = if launch.switch_user { launch.user() } else { PosixUser::default() };
        let created = DirBuilder::new()
            .mode(0o700)
            .create(&path)
            .and_then(|()| chown(&path, owner.uid, owner.gid));
        created.with_context(|| format!("cannot create {}", path.display()))?;
    } else if launch.switch_user && path.metadata()?.uid() == 0 {
        // An earlier attempt ran as root under `allot up`. The folder itself comes last, so the user stays out until then.
        let user = launch.user();
        for entry in walkdir::WalkDir::new(&path).contents_first(true).same_file_system(true) {
            lchown(entry?.path(), user.uid, user.gid)?;
        }
    }
    Ok(path)
}

/// Runs `work` with this user's rights, on a thread of its own. Without a user, it runs with the caller's.
pub fn as_user<T: Send>(
    user: Option<&PosixUser>,
    work: impl FnOnce() -> T + Send,
) -> anyhow::Result<T> {
    let Some(user) = user else { return Ok(work()) };
    let outcome =
        std::thread::scope(|scope| scope.spawn(|| become_user(user).map(|()| work())).join());
    outcome.map_err(|_| anyhow::anyhow!("the thread that acts as its user has failed"))?
}

/// For this thread alone, and for good.
pub fn become_user(user: &PosixUser) -> anyhow::Result<()> {
    let uid = user.uid.context("it has none")?;
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(user.gid.unwrap_or(uid)));
    thread::set_thread_groups(&user.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(thread::set_thread_res_uid(uid, uid, uid)?)
}

/// Nor can the program gain any by running another.
fn keep_only(wanted: CapabilitySet) -> io::Result<()> {
    let kept = wanted & thread::capabilities(None)?.permitted;
    thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: kept },
    )?;
    kept.iter()
        .try_for_each(|capability| thread::configure_capability_in_ambient_set(capability, true))?;
    Ok(thread::set_no_new_privs(true)?)
}
