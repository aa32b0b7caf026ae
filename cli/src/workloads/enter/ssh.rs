//! `allot workload ssh-proxy`: an SSH server on this process's standard input and output, which
//! runs commands and forwards ports in a pod.
//!
//! The SSH client is on the same machine, at the other end of a pipe. The cluster has already
//! authorized the tunnel to the pod. So the server asks the client for no key, and its host key is
//! a fixed value that need not be secret.

use std::sync::Arc;

use allot_bus_schemas::{Chunk, Open, Purpose, Terminal};
use allot_client::tunnel::{Tunnel, splice};
use russh::{
    Channel, ChannelId, ChannelMsg, ChannelOpenFailure, ChannelReadHalf,
    keys::{PrivateKey, ssh_key::private::Ed25519Keypair},
    server::{self, Auth, ChannelOpenHandle, Config, Handle, Handler, Msg},
};

use tokio::sync::mpsc;

use super::{
    pod::{Pod, shell_command},
    program,
};
use crate::{session::Session, workloads::target::Target};

pub const EXAMPLE: &str =
    "Add these lines to ~/.ssh/config. Then connect to the host NAME.allot or NAME.PROJECT.allot.

Example:
  Host *.allot
    ProxyCommand allot workload ssh-proxy %h
    StrictHostKeyChecking accept-new
    HostKeyAlias allot";

/// The number of SSH's extended data stream for standard error.
const STDERR_STREAM: u32 = 1;

/// The status with which `ssh` itself reports a failed connection.
const CONNECTION_FAILED: u32 = 255;

/// A shell script that starts the pod's SFTP server, wherever its distribution installs it.
const SFTP: &str = "for dir in /usr/lib/openssh /usr/libexec/openssh /usr/lib/ssh /usr/libexec; do
[ -x $dir/sftp-server ] && exec $dir/sftp-server; done
echo 'the pod has no sftp-server; use scp -O, rsync or allot cp' >&2; exit 127";

/// Parses the host name `NAME.allot` or `NAME.PROJECT.allot`. A workload's name has no dots.
pub fn workload_of_host(host: &Target) -> Target {
    let names = host.name.strip_suffix(".allot").unwrap_or(&host.name);
    let (name, project) = names.split_once('.').unwrap_or((names, &host.project));
    Target { name: name.to_owned(), project: project.to_owned() }
}

pub async fn serve(session: &Session, mut pod: Pod) -> anyhow::Result<()> {
    pod.workload = workload_of_host(&pod.workload);
    let tunnel = pod.tunnel(session, Purpose::Ssh, "", Vec::new()).await?;
    let keys = vec![PrivateKey::from(Ed25519Keypair::from_seed(&[1; 32]))];
    let config = Arc::new(Config { keys, inactivity_timeout: None, ..Config::default() });
    let running = server::run_stream(
        config,
        tokio::io::join(tokio::io::stdin(), tokio::io::stdout()),
        Server(tunnel.clone()),
    )
    .await?;
    tokio::select! {
        // If the connection fails, the SSH client prints its own error.
        _ = running => Ok(()),
        refusal = tunnel.closed() => Err(refusal.into()),
    }
}

struct Server(Tunnel);

impl Handler for Server {
    type Error = russh::Error;

    async fn auth_none(&mut self, _: &str) -> Result<Auth, Self::Error> {
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        session: &mut server::Session,
    ) -> Result<(), Self::Error> {
        reply.accept().await;
        tokio::spawn(run_session(self.0.clone(), channel, session.handle()));
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut server::Session,
    ) -> Result<(), Self::Error> {
        let tunnel = self.0.clone();
        // Only the pod's ports are forwarded, so the pod cannot be used as a jump host.
        let is_the_pod = ["localhost", "127.0.0.1", "::1"].contains(&host);
        tokio::spawn(async move {
            if !is_the_pod {
                return reply.reject(ChannelOpenFailure::AdministrativelyProhibited).await;
            }
            let Ok(stream) = tunnel.open(&Open { port, ..Open::default() }).await else {
                return reply.reject(ChannelOpenFailure::ConnectFailed).await;
            };
            reply.accept().await;
            splice(channel.into_stream(), stream).await;
        });
        Ok(())
    }
}

/// Runs one shell, command or SFTP server. Returns `None` if the client disconnects first.
async fn run_session(tunnel: Tunnel, channel: Channel<Msg>, handle: Handle) -> Option<()> {
    let id = channel.id();
    let (mut from_client, to_client) = channel.split();
    let open = receive_request(&mut from_client, id, &handle).await?;

    let (input, chunks) = program::channel();
    let stdout = Box::pin(to_client.make_writer());
    let stderr = Box::pin(to_client.make_writer_ext(Some(STDERR_STREAM)));
    let exit_code = tokio::select! {
        exit_code = program::run(&tunnel, &open, chunks, stdout, stderr) => exit_code,
        () = forward_input(&mut from_client, &input) => return None,
    };
    if let Err(error) = &exit_code {
        to_client.extended_data_bytes(STDERR_STREAM, format!("allot: {error:#}\n")).await.ok()?;
    }
    to_client.exit_status(exit_code.map_or(CONNECTION_FAILED, i32::unsigned_abs)).await.ok()?;
    to_client.eof().await.ok()?;
    to_client.close().await.ok()
}

/// Answers the client's requests until one of them says what to run.
async fn receive_request(
    from_client: &mut ChannelReadHalf,
    id: ChannelId,
    handle: &Handle,
) -> Option<Open> {
    let mut open = Open::default();
    while open.command.is_empty() {
        let (want_reply, is_granted) = match from_client.wait().await? {
            ChannelMsg::RequestPty { want_reply, term, col_width, row_height, .. } => {
                open.terminal = Some(Terminal { rows: row_height, columns: col_width, name: term });
                (want_reply, true)
            }
            ChannelMsg::RequestShell { want_reply } => {
                open.command = shell_command(&[]);
                (want_reply, true)
            }
            ChannelMsg::Exec { want_reply, command } => match str::from_utf8(&command) {
                Ok(line) => {
                    open.command = shell_command(&["-c", line]);
                    (want_reply, true)
                }
                Err(_) => (want_reply, false),
            },
            ChannelMsg::RequestSubsystem { want_reply, name } if name == "sftp" => {
                open.command = shell_command(&["-c", SFTP]);
                (want_reply, true)
            }
            ChannelMsg::RequestSubsystem { want_reply, .. }
            | ChannelMsg::SetEnv { want_reply, .. }
            | ChannelMsg::RequestX11 { want_reply, .. } => (want_reply, false),
            _ => continue,
        };
        if want_reply && is_granted {
            handle.channel_success(id).await.ok()?;
        } else if want_reply {
            handle.channel_failure(id).await.ok()?;
        }
    }
    Some(open)
}

/// Forwards the client's input and window size until it closes the channel.
async fn forward_input(from_client: &mut ChannelReadHalf, input: &mpsc::Sender<Chunk>) {
    while let Some(message) = from_client.wait().await {
        let chunk = match message {
            ChannelMsg::Data { data } => Chunk { data: data.into(), ..Chunk::default() },
            ChannelMsg::Eof => Chunk { input_ended: true, ..Chunk::default() },
            ChannelMsg::WindowChange { col_width, row_height, .. } => {
                let size = Terminal { rows: row_height, columns: col_width, name: String::new() };
                Chunk { resized: Some(size), ..Chunk::default() }
            }
            ChannelMsg::Close => return,
            _ => continue,
        };
        input.send(chunk).await.ok();
    }
}
