//! The shim's exec socket, through which the agent passes the streams of tunnels into a pod. The
//! shim is the process that supervises the pod.
//!
//! Each connection is one session, and carries the tunnel's messages unchanged. It starts with an
//! [`Open`], which asks to forward a port, to [`attach`] to the main program, or to [`exec`]
//! another program. The shim answers with a [`TunnelReply`]. The agent has already checked what the
//! client may do, so the shim checks only that the peer runs as the same user as the shim.

mod attach;
mod exec;

use std::{
    fs::{self, File},
    io,
    os::{fd::OwnedFd, unix::fs::PermissionsExt},
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use allot_bus_schemas::{Open, Refusal, TunnelReply};
use allot_client::tunnel::{read_message, splice, write_message};

use nix::unistd::{Pid, geteuid};
use tokio::{
    net::{TcpStream, UnixListener, UnixStream},
    task::spawn_blocking,
    time::sleep,
};

use super::{folder::Folder, listeners::Listeners, mounts::path_of, shim::Pod};

/// The socket's name in the run's folder. An agent also connects to the shims of other versions, so
/// the name must not change.
const SOCKET_FILE: &str = "door";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// What sessions need to know about a pod whose program is running.
pub struct RunningPod {
    pub listeners: Arc<Listeners>,
    pub container: Option<Container>,
    /// The main program's standard input, if its spec keeps that open.
    pub stdin: Mutex<Option<OwnedFd>>,
    /// The container engine's process that relays the main program's streams.
    pub engine: Option<Pid>,
}

pub struct Container {
    pub id: String,
    pub working_dir: String,
}

/// A socket's path can have only 107 bytes, so this path reaches the folder through its open
/// descriptor.
fn socket_path(open_folder: &File) -> PathBuf {
    path_of(open_folder).join(SOCKET_FILE)
}

/// Connects the agent to a run's shim.
pub async fn connect(folder: &Folder) -> io::Result<UnixStream> {
    let open_folder = File::open(folder.path())?;
    UnixStream::connect(socket_path(&open_folder)).await
}

/// Serves the socket in the background, for as long as the shim lives.
pub fn listen(pod: &Arc<Pod>, running: RunningPod) -> io::Result<()> {
    let open_folder = File::open(pod.folder.path())?;
    let path = socket_path(&open_folder);
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(path, PermissionsExt::from_mode(0o600))?;
    tokio::spawn(accept_forever(listener, pod.clone(), Arc::new(running)));
    Ok(())
}

async fn accept_forever(listener: UnixListener, pod: Arc<Pod>, running: Arc<RunningPod>) {
    loop {
        let Ok((client, _)) = listener.accept().await else {
            // The shim is out of file descriptors for now.
            sleep(ACCEPT_RETRY_INTERVAL).await;
            continue;
        };
        if client.peer_cred().is_ok_and(|peer| peer.uid() == geteuid().as_raw()) {
            tokio::spawn(serve_session(pod.clone(), running.clone(), client));
        }
    }
}

async fn serve_session(
    pod: Arc<Pod>,
    running: Arc<RunningPod>,
    mut client: UnixStream,
) -> io::Result<()> {
    let open: Open = read_message(&mut client).await?.unwrap_or_default();
    // The shim waits a moment for open sessions before it ends.
    let _session = pod.sessions.subscribe();
    if open.port != 0 {
        return forward_port(&pod, &running, open.port, client).await;
    }
    if open.attach {
        accept(&mut client).await?;
        attach::run(&pod, &running, &open, client).await;
        return Ok(());
    }
    match exec::start(&pod, &running, &open) {
        Ok(session) => {
            accept(&mut client).await?;
            session.run(client).await;
            Ok(())
        }
        Err(error) => refuse(&mut client, format!("{error:#}; try again")).await,
    }
}

async fn forward_port(
    pod: &Pod,
    running: &RunningPod,
    port: u32,
    mut client: UnixStream,
) -> io::Result<()> {
    match connect_to_port(running, pod.ports.actual(port)).await {
        Ok(server) => {
            accept(&mut client).await?;
            splice(client, server).await;
            Ok(())
        }
        Err(error) => {
            let message = format!(
                "port {port} of the pod cannot be reached: {error:#}; \
                 check that its program listens there, on loopback too"
            );
            refuse(&mut client, message).await
        }
    }
}

async fn connect_to_port(running: &RunningPod, port: u32) -> anyhow::Result<TcpStream> {
    let listeners = running.listeners.clone();
    let server = spawn_blocking(move || listeners.connect(port, CONNECT_TIMEOUT)).await??;
    server.set_nodelay(true)?;
    server.set_nonblocking(true)?;
    Ok(TcpStream::from_std(server)?)
}

async fn accept(client: &mut UnixStream) -> io::Result<()> {
    write_message(client, &TunnelReply { refusal: None }).await
}

async fn refuse(client: &mut UnixStream, message: String) -> io::Result<()> {
    write_message(client, &TunnelReply { refusal: Some(Refusal::conflict(message)) }).await
}
