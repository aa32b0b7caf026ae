//! The helper process that gives up all that a host process may not have, and then becomes its program.

use std::{
    convert::Infallible,
    ffi::OsString,
    fs::{DirBuilder, File},
    io::{self, Write},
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
use nix::sched::{CloneFlags, setns};
use rustix::thread::{self, CapabilitySet, CapabilitySets, Gid, Uid};
use serde::{Deserialize, Serialize};

use super::{folder::Folder, launch::Launch, network, secrets};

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
    let mut complaints = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Err(error) = enter(&Folder::at(folder));
    let missing = error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::NotFound);
    Ok(complaints.write_all(&serde_json::to_vec(&Complaint { missing, message: format!("{error:#}") })?)?)
}

fn enter(folder: &Folder) -> anyhow::Result<Infallible> {
    let (secrets, launch) = (secrets::receive(io::stdin())?, folder.launch()?);
    let (spec, variables) = (launch.spec(), secrets::environment(&launch, &secrets)?);
    launch.cgroup.iter().try_for_each(|cgroup| cgroup.join()).context("cannot confine it")?;
    if let Some(namespace) = network::namespace(&launch) {
        setns(File::open(namespace)?, CloneFlags::CLONE_NEWNET).context("cannot give it its networks")?;
    }
    let home = spec.create_home_dir().then(|| own_folder(folder, &launch, "home")).transpose()?;
    if spec.working_dir.is_empty() {
        std::env::set_current_dir(own_folder(folder, &launch, "work")?)?;
    }
    if launch.switch_user {
        // Or it could not open /dev/stdout.
        fchown(io::stdout(), launch.user().uid, None)?;
        thread::set_keep_capabilities(true)?;
        become_user(&launch.user()).context("cannot change to its user")?;
        keep_only(if launch.locks_memory() { CapabilitySet::IPC_LOCK } else { CapabilitySet::empty() })?;
    }
    if !spec.working_dir.is_empty() {
        let attempt = || format!("cannot work in {} as the UID {}", spec.working_dir, nix::unistd::geteuid());
        std::env::set_current_dir(&spec.working_dir).with_context(attempt)?;
    }

    let mut words = spec.command.iter().chain(&spec.args);
    let program = words.next().map_or("", String::as_str);
    let mut command = Command::new(program);
    command
        .args(words)
        .env_clear()
        .env("PATH", crate::PATH)
        .envs(launch.environment())
        .envs(home.map(|home| ("HOME", home)))
        .envs(variables.into_iter().map(|(name, value)| (name, OsString::from_vec(value))));
    Err(command.stdin(Stdio::null()).exec()).with_context(|| format!("cannot start {program:?}"))
}

fn own_folder(folder: &Folder, launch: &Launch, name: &str) -> anyhow::Result<PathBuf> {
    let (path, owner) =
        (folder.path().join(name), if launch.switch_user { launch.user() } else { PosixUser::default() });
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
