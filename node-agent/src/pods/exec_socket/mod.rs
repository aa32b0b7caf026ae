//! The shim's socket, by which the agent passes on the streams of tunnels. It carries them as they are in the tunnel.

mod attach;
mod exec;

use std::{
    fs::{self, File},
    io,
    os::{fd::OwnedFd, unix::fs::PermissionsExt},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use allot_bus_schemas::{Open, Refusal, TunnelReply};
use allot_client::tunnel::{read_message, splice, write_message};
use anyhow::Context;
use nix::unistd::Pid;
use tokio::net::{UnixListener, UnixStream};

use super::{folder::Folder, listeners::Listeners, mounts::path_of, shim::Pod};

const SOCKET: &str = "door";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// What is known of a pod once its program runs.
pub struct Inside {
    pub listeners: Arc<Listeners>,
    /// The id of its container, and its working directory there.
    pub container: Option<(String, String)>,
    /// If its spec keeps that open.
    pub input: std::sync::Mutex<Option<OwnedFd>>,
    /// The engine's process that carries it.
    pub engine: Option<Pid>,
}

/// By way of the open folder, since a socket's path can have only 107 bytes.
fn address(folder: &Folder) -> io::Result<(File, PathBuf)> {
    let open = File::open(folder.path())?;
    let path = path_of(&open).join(SOCKET);
    Ok((open, path))
}

pub async fn connect(folder: &Folder) -> io::Result<UnixStream> {
    let (_open, path) = address(folder)?;
    UnixStream::connect(path).await
}

/// For as long as the shim lives.
pub fn listen(pod: &Arc<Pod>, inside: Inside) -> io::Result<()> {
    let (_open, path) = address(&pod.folder)?;
    let (listener, pod, inside) = (UnixListener::bind(&path)?, pod.clone(), Arc::new(inside));
    fs::set_permissions(path, PermissionsExt::from_mode(0o600))?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((visitor, _))
                    if visitor
                        .peer_cred()
                        .is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw()) =>
                {
                    tokio::spawn(admit(pod.clone(), inside.clone(), visitor));
                }
                Ok(_) => {}
                // It is out of files for now.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    });
    Ok(())
}

async fn admit(pod: Arc<Pod>, inside: Arc<Inside>, mut visitor: UnixStream) -> io::Result<()> {
    let open: Open = read_message(&mut visitor).await?.unwrap_or_default();
    if open.port != 0 {
        let dialled = dial(&inside, pod.ports.actual(open.port)).await;
        let dialled =
            dialled.with_context(|| format!("port {} of the pod cannot be reached", open.port));
        if let Some(server) =
            answer(&mut visitor, dialled, "check that its program listens there, on loopback too")
                .await?
        {
            let _stay = pod.sessions.subscribe();
            splice(visitor, server).await;
        }
    } else if open.attach {
        answer(&mut visitor, Ok(()), "").await?;
        attach::run(&pod, &inside, &open, visitor).await;
    } else if let Some(guest) =
        answer(&mut visitor, exec::start(&pod, &inside, &open), "try again").await?
    {
        guest.run(&pod, visitor).await;
    }
    Ok(())
}

async fn answer<T>(
    visitor: &mut UnixStream,
    outcome: anyhow::Result<T>,
    remedy: &str,
) -> io::Result<Option<T>> {
    let refusal =
        outcome.as_ref().err().map(|error| Refusal::conflict(format!("{error:#}; {remedy}")));
    write_message(visitor, &TunnelReply { refusal }).await.map(|()| outcome.ok())
}

async fn dial(inside: &Inside, port: u32) -> anyhow::Result<tokio::net::TcpStream> {
    let listeners = inside.listeners.clone();
    let server =
        tokio::task::spawn_blocking(move || listeners.connect(port, CONNECT_TIMEOUT)).await??;
    server.set_nodelay(true).and_then(|()| server.set_nonblocking(true))?;
    Ok(tokio::net::TcpStream::from_std(server)?)
}
