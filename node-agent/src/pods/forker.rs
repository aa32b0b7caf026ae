//! The fork helper: an idle process of which each shim is a fork.
//!
//! Loading the `allot` binary takes about a tenth of all the processor time that a short job costs,
//! and a fork avoids that. The agent cannot fork itself, because it has threads and holds its
//! node's key. So it starts the helper when it first needs a shim, and again if the helper has
//! died. The helper ends with the agent, and the shims outlive both.
//!
//! The helper's standard input is a socket to the agent. A request is the path of a run's folder,
//! with two descriptors attached: the folder's lock, and the shim's end of a second socket. The
//! answer is zero, or the error number with which `fork` failed.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, IoSlice, IoSliceMut},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::{self, ffi::OsStrExt},
    },
    path::Path,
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

const MAX_PATH_BYTES: usize = nix::libc::PATH_MAX as usize;

/// The agent's connection to the helper.
#[derive(Default)]
pub struct Forker {
    /// This is `None` until the helper has been started.
    helper: Mutex<Option<UnixStream>>,
}

impl Forker {
    /// Forks a shim, and returns a socket to its standard output.
    ///
    /// The shim's standard input is the folder's `lock`, so the lock is held from before the shim
    /// exists until it is gone.
    pub async fn fork(&self, folder: &Folder, lock: File) -> io::Result<UnixStream> {
        let (agent_end, shim_end) = socket_pair()?;
        let descriptors = [lock.as_raw_fd(), shim_end.as_raw_fd()];

        // The connection is put back only once the helper has answered. If this future is dropped
        // before then, the next request cannot mistake that answer for its own.
        let mut idle_helper = self.helper.lock().await;
        let mut helper = match idle_helper.take() {
            Some(helper) if send(&helper, folder.path(), descriptors).await.is_ok() => helper,
            _ => {
                let helper = start_helper()?;
                send(&helper, folder.path(), descriptors).await?;
                helper
            }
        };
        let Ok(error_number) = helper.read_i32().await else {
            // The helper has died, perhaps after forking. If there is no shim, the socket closes.
            return Ok(agent_end);
        };
        *idle_helper = Some(helper);
        if error_number != 0 {
            return Err(io::Error::from_raw_os_error(error_number));
        }
        Ok(agent_end)
    }
}

/// Returns an end for the agent, and a blocking end for another process.
fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (agent_end, other_end) = unix::net::UnixStream::pair()?;
    agent_end.set_nonblocking(true)?;
    Ok((UnixStream::from_std(agent_end)?, other_end.into()))
}

fn start_helper() -> io::Result<UnixStream> {
    let (agent_end, helper_end) = socket_pair()?;
    Command::from(Helper::Shim.command())
        .env_remove("ALLOT_JOIN_TOKEN")
        .stdin(helper_end)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    Ok(agent_end)
}

async fn send(helper: &UnixStream, folder: &Path, descriptors: [RawFd; 2]) -> io::Result<()> {
    let path = [IoSlice::new(folder.as_os_str().as_bytes())];
    let attached = [ControlMessage::ScmRights(&descriptors)];
    let try_send =
        || Ok(sendmsg::<()>(helper.as_raw_fd(), &path, &attached, MsgFlags::MSG_NOSIGNAL, None)?);
    helper.async_io(Interest::WRITABLE, try_send).await?;
    Ok(())
}

/// Runs the helper. In each new shim, this returns that shim's folder. In the helper itself, it
/// returns `None` once the agent has gone.
#[allow(unsafe_code, reason = "no safe call forks, or sets a signal's action")]
pub fn serve() -> io::Result<Option<Folder>> {
    // SAFETY: neither action runs any code in this process.
    let set_child_signal = |action| unsafe { signal(Signal::SIGCHLD, action) };
    // With this signal ignored, a shim that ends leaves no zombie.
    set_child_signal(SigHandler::SigIgn)?;

    while let Some(request) = receive()? {
        // SAFETY: this process has only one thread.
        let error_number = match unsafe { fork() } {
            Ok(ForkResult::Child) => {
                set_child_signal(SigHandler::SigDfl)?;
                dup2_stdin(request.lock)?;
                dup2_stdout(request.socket)?;
                return Ok(Some(request.folder));
            }
            Ok(ForkResult::Parent { .. }) => 0,
            Err(error) => error as i32,
        };
        // From here on, only the shim may hold the lock and the socket.
        drop(request);
        write(io::stdin(), &error_number.to_be_bytes())?;
    }
    Ok(None)
}

struct Request {
    folder: Folder,
    lock: OwnedFd,
    socket: OwnedFd,
}

/// Waits for the next request. Returns `None` if the agent has closed the socket.
#[allow(unsafe_code, reason = "descriptors arrive as plain numbers")]
fn receive() -> io::Result<Option<Request>> {
    let mut path = [0; MAX_PATH_BYTES];
    let mut buffers = [IoSliceMut::new(&mut path)];
    let mut control = nix::cmsg_space!([RawFd; 2]);
    let stdin = io::stdin().as_raw_fd();
    let message = recvmsg::<()>(stdin, &mut buffers, Some(&mut control), MsgFlags::empty())?;
    let path_bytes = message.bytes;
    let Some(ControlMessageOwned::ScmRights(descriptors)) = message.cmsgs()?.next() else {
        return Ok(None);
    };
    let [lock, socket] = descriptors[..] else { return Ok(None) };
    // SAFETY: the kernel has just opened both for this process, so nothing else owns them.
    let [lock, socket] = [lock, socket].map(|number| unsafe { OwnedFd::from_raw_fd(number) });
    let folder = Folder::at(Path::new(OsStr::from_bytes(&path[..path_bytes])));
    Ok(Some(Request { folder, lock, socket }))
}
