//! The helper process that gives up all that a host process may not have, and then becomes its program.

use std::{
    convert::Infallible,
    ffi::OsString,
    fs::{DirBuilder, File},
    io::{self, Read, Write},
    os::{
        fd::AsFd,
        unix::{
            ffi::OsStringExt,
            fs::{DirBuilderExt, chown, fchown},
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
    sys::signal::{SigHandler, Signal, signal},
    unistd::{Pid, setpgid, setsid},
};
use prost::Message;
use rustix::thread::{self, CapabilitySet, CapabilitySets, Gid, Uid};
use serde::{Deserialize, Serialize};

use super::{environment::Variables, folder::Folder, launch::Launch, network, upload};

/// What the helper reads first from its standard input, after its length. It has secrets, so it is in no file.
#[derive(Message)]
pub struct Entry {
    #[prost(string, repeated, tag = 1)]
    pub command: Vec<String>,
    #[prost(btree_map = "string, bytes", tag = 2)]
    pub variables: Variables,
    /// It is the helper's standard output.
    #[prost(bool, tag = 3)]
    pub has_terminal: bool,
    /// Without a terminal, the rest of the helper's input is the program's.
    #[prost(bool, tag = 4)]
    pub has_input: bool,
    /// Otherwise it is the pod's own program, and the helper's standard error is for a [`Complaint`].
    #[prost(bool, tag = 5)]
    pub is_visitor: bool,
}

impl Entry {
    pub fn framed(&self) -> Vec<u8> {
        [&self.encoded_len().to_ne_bytes()[..], &self.encode_to_vec()].concat()
    }

    /// Without reading a byte beyond it.
    fn read() -> anyhow::Result<Self> {
        let (mut input, mut length) = (File::from(io::stdin().as_fd().try_clone_to_owned()?), [0; size_of::<usize>()]);
        input.read_exact(&mut length)?;
        let mut bytes = vec![0; usize::from_ne_bytes(length)];
        input.read_exact(&mut bytes)?;
        Ok(Self::decode(bytes.as_slice())?)
    }
}

/// Why the program was not started.
#[derive(Serialize, Deserialize)]
pub struct Complaint {
    missing: bool,
    message: String,
}

impl From<Complaint> for anyhow::Error {
    fn from(Complaint { missing, message }: Complaint) -> Self {
        io::Error::new(if missing { io::ErrorKind::NotFound } else { io::ErrorKind::Other }, message).into()
    }
}

pub fn run(folder: &Path) -> anyhow::Result<()> {
    // The copy closes by itself when the program takes this one's place.
    let (entry, mut complaints) = (Entry::read()?, File::from(io::stderr().as_fd().try_clone_to_owned()?));
    let is_visitor = entry.is_visitor;
    let Err(error) = enter(&Folder::at(folder), entry);
    let missing = error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::NotFound);
    if is_visitor {
        writeln!(complaints, "allot: {error:#}")?;
        std::process::exit(if missing { 127 } else { 126 });
    }
    Ok(complaints.write_all(&serde_json::to_vec(&Complaint { missing, message: format!("{error:#}") })?)?)
}

fn enter(folder: &Folder, entry: Entry) -> anyhow::Result<Infallible> {
    let launch = folder.launch()?;
    let spec = launch.spec();
    // In a group of its own, or a script's `kill 0` would reach the shepherd.
    if entry.has_terminal {
        setsid()?;
        rustix::process::ioctl_tiocsctty(io::stdout())?;
    } else {
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    }
    launch.cgroup.iter().try_for_each(|cgroup| cgroup.join()).context("cannot confine it")?;
    if let Some(namespace) = network::namespace(&launch) {
        setns(File::open(namespace)?, CloneFlags::CLONE_NEWNET).context("cannot give it its networks")?;
    }
    let home = spec.create_home_dir().then(|| own_folder(folder, &launch, "home")).transpose()?;
    if spec.working_dir.is_empty() {
        std::env::set_current_dir(own_folder(folder, &launch, upload::FOLDER)?)?;
    }
    if launch.switch_user {
        // Or it could not open /dev/stdout.
        for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
            fchown(stream, launch.user().uid, None)?;
        }
        thread::set_keep_capabilities(true)?;
        become_user(&launch.user()).context("cannot change to its user")?;
        keep_only(if launch.locks_memory() { CapabilitySet::IPC_LOCK } else { CapabilitySet::empty() })?;
    }
    let is_root = nix::unistd::geteuid().is_root();
    anyhow::ensure!(
        !(is_root && launch.security().run_as_non_root()),
        "it must not run as root, and this agent runs host processes as itself"
    );
    if !spec.working_dir.is_empty() {
        let attempt = || format!("cannot work in {} as the UID {}", spec.working_dir, nix::unistd::geteuid());
        std::env::set_current_dir(&spec.working_dir).with_context(attempt)?;
    }

    heed_all_signals();
    let (program, arguments) = entry.command.split_first().context("there is nothing to run")?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().env("PATH", crate::PATH).envs(home.map(|home| ("HOME", home)));
    command.envs(entry.variables.into_iter().map(|(name, value)| (name, OsString::from_vec(value))));
    let output = || io::stdout().as_fd().try_clone_to_owned();
    if entry.has_terminal {
        command.stdin(output()?);
    } else if !entry.has_input {
        command.stdin(Stdio::null());
    }
    if !entry.is_visitor {
        command.stderr(output()?);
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

fn own_folder(folder: &Folder, launch: &Launch, name: &str) -> anyhow::Result<PathBuf> {
    let (path, owner) =
        (folder.path().join(name), if launch.switch_user { launch.user() } else { PosixUser::default() });
    if path.is_dir() {
        return Ok(path);
    }
    let made = DirBuilder::new().mode(0o700).create(&path).and_then(|()| chown(&path, owner.uid, owner.gid));
    made.with_context(|| format!("cannot create {}", path.display())).map(|()| path)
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
    thread::set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: kept })?;
    kept.iter().try_for_each(|capability| thread::configure_capability_in_ambient_set(capability, true))?;
    Ok(thread::set_no_new_privs(true)?)
}
