//! Where shepherds come from: forks of one idle helper, which saves loading the binary for each pod. The agent cannot be
//! that, since it has threads and its node's key.
//!
//! A request is the run's folder, with its lock and a socket attached. The answer is an error number, or zero.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, IoSlice, IoSliceMut},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::{self, ffi::OsStrExt},
    },
    path::{Path, PathBuf},
    process::Stdio,
};

use nix::{
    sys::{
        signal::{SigHandler, Signal, signal},
        socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg},
    },
    unistd::{ForkResult, dup2_stdin, dup2_stdout, fork, write},
};
use tokio::{
    io::{AsyncReadExt, Interest},
    net::UnixStream,
    process::Command,
    sync::Mutex,
};

use super::folder::Folder;
use crate::Helper;

const PATH_BYTES: usize = nix::libc::PATH_MAX as usize;

/// The helper starts when it is first needed and again if it has gone, and it ends with the agent.
#[derive(Default)]
pub struct Forker(Mutex<Option<UnixStream>>);

impl Forker {
    /// The shepherd's standard input is the folder's lock, so the lock is held from before it exists until it is gone.
    /// Its standard output is the other end of the socket that is returned.
    pub async fn fork(&self, folder: &Folder, lock: File) -> io::Result<UnixStream> {
        let (ours, theirs) = socket_pair()?;
        let (attached, mut slot) = ([lock.as_raw_fd(), theirs.as_raw_fd()], self.0.lock().await);
        // It is out of its slot until it has answered, so that no answer is ever taken for the next one's.
        let mut helper = match slot.take() {
            Some(helper) if ask(&helper, folder.path(), attached).await.is_ok() => helper,
            _ => {
                let helper = start()?;
                ask(&helper, folder.path(), attached).await.map(|()| helper)?
            }
        };
        // If it has died meanwhile, only the socket can tell whether there is a shepherd.
        let Ok(error_number) = helper.read_i32().await else { return Ok(ours) };
        *slot = Some(helper);
        if error_number == 0 { Ok(ours) } else { Err(io::Error::from_raw_os_error(error_number)) }
    }
}

/// The second is for another process, and blocks.
fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (ours, theirs) = unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((UnixStream::from_std(ours)?, theirs.into()))
}

fn start() -> io::Result<UnixStream> {
    let ((ours, theirs), mut command) = (socket_pair()?, Command::from(Helper::Shepherd.command()));
    command
        .env_remove("ALLOT_JOIN_TOKEN")
        .stdin(theirs)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    Ok(ours)
}

async fn ask(helper: &UnixStream, folder: &Path, attached: [RawFd; 2]) -> io::Result<()> {
    let (path, rights) =
        ([IoSlice::new(folder.as_os_str().as_bytes())], [ControlMessage::ScmRights(&attached)]);
    let send =
        || Ok(sendmsg::<()>(helper.as_raw_fd(), &path, &rights, MsgFlags::MSG_NOSIGNAL, None)?);
    helper.async_io(Interest::WRITABLE, send).await.map(drop)
}

/// The helper. It returns in each new shepherd with its folder, and in itself with none once the agent has gone.
#[allow(unsafe_code, reason = "no safe call forks, or sets a signal's action")]
pub fn serve() -> io::Result<Option<Folder>> {
    // SAFETY: no handler is installed, and the one that is replaced is not looked at.
    let on_child = |action| unsafe { signal(Signal::SIGCHLD, action) };
    // So that a shepherd leaves no zombie.
    on_child(SigHandler::SigIgn)?;
    while let Some((folder, [lock, socket])) = receive()? {
        // SAFETY: this process has one thread.
        let error_number = match unsafe { fork() } {
            Ok(ForkResult::Child) => {
                on_child(SigHandler::SigDfl).and(dup2_stdin(lock)).and(dup2_stdout(socket))?;
                return Ok(Some(Folder::at(&folder)));
            }
            Ok(ForkResult::Parent { .. }) => 0,
            Err(error) => error as i32,
        };
        drop((lock, socket));
        write(io::stdin(), &error_number.to_be_bytes())?;
    }
    Ok(None)
}

#[allow(unsafe_code, reason = "descriptors arrive as plain numbers")]
fn receive() -> io::Result<Option<(PathBuf, [OwnedFd; 2])>> {
    let (mut path, mut space) = ([0; PATH_BYTES], nix::cmsg_space!([RawFd; 2]));
    let mut parts = [IoSliceMut::new(&mut path)];
    let message =
        recvmsg::<()>(io::stdin().as_raw_fd(), &mut parts, Some(&mut space), MsgFlags::empty())?;
    let (length, Some(ControlMessageOwned::ScmRights(numbers))) =
        (message.bytes, message.cmsgs()?.next())
    else {
        return Ok(None);
    };
    // SAFETY: the kernel has just opened them for this process, and nothing else has their numbers.
    let attached: Vec<_> =
        numbers.into_iter().map(|number| unsafe { OwnedFd::from_raw_fd(number) }).collect();
    Ok(attached
        .try_into()
        .ok()
        .map(|attached| (OsStr::from_bytes(&path[..length]).into(), attached)))
}
