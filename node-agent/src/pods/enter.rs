//! Entering a pod that runs as host processes: joining its cgroup and namespaces, dropping
//! privileges, and then executing a program.
//!
//! The pod's main program starts from a fork of the shim (the process that supervises the pod),
//! which saves loading the executable again. The program of an exec session starts from a helper
//! process instead. The pod is running by then and could stop the new process, so the shim must not
//! wait for it.

use std::{
    convert::Infallible,
    env,
    ffi::OsString,
    fs::{self, DirBuilder, File},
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
use anyhow::{Context, anyhow, ensure};
use nix::{
    sched::{CloneFlags, setns},
    sys::{
        signal::{SigHandler, Signal, signal},
        stat::{Mode, umask},
        wait::waitpid,
    },
    unistd::{
        ForkResult, Pid, dup2_stderr, dup2_stdin, dup2_stdout, fork, geteuid, setpgid, setsid,
    },
};
use prost::Message;
use rustix::thread::{self, CapabilitySet, CapabilitySets, Gid, Uid};
use serde::{Deserialize, Serialize};

use super::{
    console::Streams,
    environment::Variables,
    folder::{Folder, is_not_found, start_failure_code},
    host_view,
    launch::Launch,
    network,
};
use crate::files::Part;

const DEFAULT_UMASK: u32 = 0o022;

/// Lets the project's other members change what a pod writes where they can reach it, such as in a
/// volume.
pub const GROUP_UMASK: u32 = 0o002;

/// What to run. An entry contains secrets, so it is never stored. The helper reads it from the
/// start of its standard input.
#[derive(Message)]
pub struct Entry {
    #[prost(string, repeated, tag = 1)]
    pub command: Vec<String>,
    #[prost(btree_map = "string, bytes", tag = 2)]
    pub variables: Variables,
    /// Whether the standard output is a terminal, from which the program also takes its input.
    #[prost(bool, tag = 3)]
    pub has_terminal: bool,
    /// Whether the program gets the rest of the standard input. This matters only without a
    /// terminal.
    #[prost(bool, tag = 4)]
    pub has_input: bool,
}

impl Entry {
    /// Encodes the entry with its length first.
    pub fn framed(&self) -> Vec<u8> {
        [&self.encoded_len().to_ne_bytes()[..], &self.encode_to_vec()].concat()
    }

    /// Reads what [`Self::framed`] has encoded. It does not buffer, because the bytes that follow
    /// are the program's.
    fn read_from_stdin() -> anyhow::Result<Self> {
        let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let mut length = [0; size_of::<usize>()];
        input.read_exact(&mut length)?;
        let mut bytes = vec![0; usize::from_ne_bytes(length)];
        input.read_exact(&mut bytes)?;
        Ok(Self::decode(bytes.as_slice())?)
    }
}

/// Why the program was not started, as the forked child reports it to the shim.
#[derive(Serialize, Deserialize)]
struct StartFailure {
    is_not_found: bool,
    message: String,
}

/// The entry point of the helper that becomes an exec session's program.
pub fn run(folder: &Path) -> anyhow::Result<()> {
    let folder = Folder::at(folder);
    let entry = Entry::read_from_stdin()?;
    let Err(error) = enter(&folder, &folder.launch()?, entry);
    writeln!(io::stderr(), "allot: {error:#}")?;
    std::process::exit(start_failure_code(&error));
}

/// Starts the pod's main program in a fork. Returns once the program has replaced the child.
#[allow(unsafe_code, reason = "no safe call runs code between fork and exec")]
pub fn fork_into(
    folder: &Folder,
    launch: &Launch,
    entry: Entry,
    streams: Streams,
) -> anyhow::Result<Pid> {
    // The child's end closes on exec, so an empty pipe means that the program has started.
    let (mut failure_reader, mut failure_writer) = io::pipe()?;
    // SAFETY: the shim's other threads only move output. The one lock that they share with the
    // child is the allocator's, which the C library releases across a fork.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        let Err(error) = redirect_to(&streams).and_then(|()| enter(folder, launch, entry));
        let failure =
            StartFailure { is_not_found: is_not_found(&error), message: format!("{error:#}") };
        serde_json::to_writer(&mut failure_writer, &failure).ok();
        // SAFETY: it ends the process, and runs none of the shim's exit handlers.
        unsafe { nix::libc::_exit(126) }
    };
    // The read below ends only once the shim's copy of the writer is closed too.
    drop(failure_writer);
    let mut report = Vec::new();
    if failure_reader.read_to_end(&mut report)? == 0 {
        return Ok(child);
    }
    waitpid(child, None)?;
    let failure: StartFailure = serde_json::from_slice(&report)?;
    let kind = if failure.is_not_found { io::ErrorKind::NotFound } else { io::ErrorKind::Other };
    Err(io::Error::new(kind, failure.message).into())
}

fn redirect_to(streams: &Streams) -> anyhow::Result<()> {
    dup2_stdin(&streams.stdin)?;
    dup2_stdout(&streams.stdout)?;
    Ok(dup2_stderr(&streams.stderr)?)
}

/// Confines this process as the pod's, and replaces it with the program.
fn enter(folder: &Folder, launch: &Launch, entry: Entry) -> anyhow::Result<Infallible> {
    let spec = launch.spec();
    // The program gets its own process group, or a script's `kill 0` would reach the shim.
    if entry.has_terminal {
        setsid()?;
        rustix::process::ioctl_tiocsctty(io::stdout())?;
    } else {
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    }
    if let Some(cgroup) = &launch.cgroup {
        cgroup.join().context("cannot confine it")?;
    }
    if let Some(namespace) = network::namespace(launch) {
        setns(File::open(namespace)?, CloneFlags::CLONE_NEWNET)
            .context("cannot give it its networks")?;
    }
    // Without privileges the score cannot go below the agent's, and the program then keeps the
    // agent's score.
    fs::write("/proc/self/oom_score_adj", launch.oom_score_adj.to_string()).ok();

    let home = if spec.create_home_dir() || launch.keeps_home() {
        Some(create_for_user(launch, launch.home_folder(folder))?)
    } else {
        None
    };
    if launch.switch_user {
        let mask = if launch.user().has_project_group() { GROUP_UMASK } else { DEFAULT_UMASK };
        umask(Mode::from_bits_truncate(mask));
    }
    host_view::enter(folder, launch)?;
    if spec.working_dir.is_empty() {
        let work = create_for_user(launch, launch.files_folder(folder).part(Part::Work))?;
        env::set_current_dir(work)?;
    }

    if launch.switch_user {
        drop_privileges(launch)?;
    }
    ensure!(
        !(geteuid().is_root() && launch.security().run_as_non_root()),
        "it must not run as root, and this agent runs host processes as itself"
    );
    // A folder that the submitter chose is entered only now, with the rights of the pod's user.
    if !spec.working_dir.is_empty() {
        env::set_current_dir(&spec.working_dir).with_context(|| {
            format!("cannot work in {} as the UID {}", spec.working_dir, geteuid())
        })?;
    }
    exec(entry, home)
}

fn drop_privileges(launch: &Launch) -> anyhow::Result<()> {
    let user = launch.user();
    // The program could not open `/dev/stdout` and similar paths if root still owned the streams.
    for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
        fchown(stream, user.uid, None)?;
    }
    thread::set_keep_capabilities(true)?;
    become_user(&user).context("cannot change to its user")?;
    let capabilities =
        if launch.locks_memory() { CapabilitySet::IPC_LOCK } else { CapabilitySet::empty() };
    Ok(restrict_capabilities(capabilities)?)
}

fn exec(entry: Entry, home: Option<PathBuf>) -> anyhow::Result<Infallible> {
    reset_signal_actions();
    let (program, arguments) = entry.command.split_first().context("there is nothing to run")?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().env("PATH", crate::PATH);
    if let Some(home) = home {
        command.env("HOME", home);
    }
    for (name, value) in entry.variables {
        command.env(name, OsString::from_vec(value));
    }
    if entry.has_terminal {
        command.stdin(io::stdout().as_fd().try_clone_to_owned()?);
    } else if !entry.has_input {
        command.stdin(Stdio::null());
    }
    Err(command.exec()).with_context(|| format!("cannot start {program:?}"))
}

/// An agent that runs under `nohup` or in a script's background ignores some signals, and its pods
/// would inherit that.
#[allow(unsafe_code, reason = "no safe call sets a signal's default action")]
fn reset_signal_actions() {
    for kind in Signal::iterator() {
        // SAFETY: no handler is installed, and the one that is replaced is not looked at.
        unsafe { signal(kind, SigHandler::SigDfl) }.ok();
    }
}

/// Creates a folder that only the pod's user may enter, unless an earlier attempt has created it.
fn create_for_user(launch: &Launch, path: PathBuf) -> anyhow::Result<PathBuf> {
    if !path.is_dir() {
        let owner = if launch.switch_user { launch.user() } else { PosixUser::default() };
        DirBuilder::new()
            .mode(0o700)
            .create(&path)
            .and_then(|()| chown(&path, owner.uid, owner.gid))
            .with_context(|| format!("cannot create {}", path.display()))?;
    } else if launch.switch_user && path.metadata()?.uid() == 0 {
        // An earlier attempt ran as root under `allot up`. The folder itself changes owner last, so
        // that the user cannot swap anything in it during the walk.
        let user = launch.user();
        for entry in walkdir::WalkDir::new(&path).contents_first(true).same_file_system(true) {
            lchown(entry?.path(), user.uid, user.gid)?;
        }
    }
    Ok(path)
}

/// Runs `work` with this user's rights, on a separate thread. Without a user, it runs with the
/// caller's rights.
pub fn as_user<T: Send>(
    user: Option<&PosixUser>,
    work: impl FnOnce() -> T + Send,
) -> anyhow::Result<T> {
    let Some(user) = user else { return Ok(work()) };
    let work_as_user = || become_user(user).map(|()| work());
    std::thread::scope(|scope| scope.spawn(work_as_user).join())
        .map_err(|_| anyhow!("the thread that acts as its user has failed"))?
}

/// Changes the user and the groups of the calling thread alone, irreversibly.
pub fn become_user(user: &PosixUser) -> anyhow::Result<()> {
    let raw_uid = user.uid.context("it has none")?;
    let uid = Uid::from_raw(raw_uid);
    let gid = Gid::from_raw(user.gid.unwrap_or(raw_uid));
    let groups: Vec<_> = user.groups.iter().copied().map(Gid::from_raw).collect();
    thread::set_thread_groups(&groups)?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(thread::set_thread_res_uid(uid, uid, uid)?)
}

/// Drops all capabilities but the `wanted` ones, and keeps the program from gaining any by
/// executing another.
fn restrict_capabilities(wanted: CapabilitySet) -> io::Result<()> {
    let kept = wanted & thread::capabilities(None)?.permitted;
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: kept };
    thread::set_capabilities(None, sets)?;
    // Only ambient capabilities survive the exec of an ordinary program.
    for capability in kept.iter() {
        thread::configure_capability_in_ambient_set(capability, true)?;
    }
    Ok(thread::set_no_new_privs(true)?)
}
