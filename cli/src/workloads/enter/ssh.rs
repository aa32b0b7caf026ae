//! An SSH server on this process's standard streams, whose commands and ports are a pod's.
//!
//! The client is on the same machine, at the other end of a pipe. So nobody is asked for a key, and the host key need be no
//! secret: it is the tunnel that is authorized.

use std::sync::Arc;

use allot_bus_schemas::{Chunk, Open, Purpose, Terminal};
use allot_client::tunnel::{Tunnel, splice};
use russh::{
    Channel, ChannelMsg, ChannelOpenFailure,
    keys::{PrivateKey, ssh_key::private::Ed25519Keypair},
    server::{self, Auth, ChannelOpenHandle, Config, Handle, Handler, Msg},
};

use super::{Pod, Target, in_shell, program};
use crate::session::Session;

pub const EXAMPLE: &str = "With these lines in ~/.ssh/config, the host is NAME.allot or NAME.PROJECT.allot.\n\nExample:\n  \
Host *.allot\n    ProxyCommand allot workload ssh-proxy %h\n    StrictHostKeyChecking accept-new\n    HostKeyAlias allot";

const SFTP: &str = "for own in /usr/lib/openssh /usr/libexec/openssh /usr/lib/ssh /usr/libexec; do
[ -x $own/sftp-server ] && exec $own/sftp-server; done
echo 'the pod has no sftp-server; use scp -O, rsync or allot cp' >&2; exit 127";

/// The workload that SSH's host name stands for. No workload's own name has a dot.
pub fn behind(host: &Target) -> Target {
    let names = host.name.strip_suffix(".allot").unwrap_or(&host.name);
    let (name, project) = names.split_once('.').unwrap_or((names, &host.project));
    Target { name: name.to_owned(), project: project.to_owned() }
}

pub async fn serve(session: &Session, pod: Pod) -> anyhow::Result<()> {
    let pod = Pod { workload: behind(&pod.workload), ..pod };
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
        // However the client goes, it has said so itself.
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
        let (tunnel, is_the_pod) =
            (self.0.clone(), ["localhost", "127.0.0.1", "::1"].contains(&host));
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

async fn run_session(tunnel: Tunnel, channel: Channel<Msg>, handle: Handle) -> Option<()> {
    let (id, (mut from, to), mut open) = (channel.id(), channel.split(), Open::default());
    while open.command.is_empty() {
        let (want_reply, is_granted) = match from.wait().await? {
            ChannelMsg::RequestPty { want_reply, term, col_width, row_height, .. } => {
                open.terminal = Some(Terminal { rows: row_height, columns: col_width, name: term });
                (want_reply, true)
            }
            ChannelMsg::RequestShell { want_reply } => {
                open.command = in_shell(&[]);
                (want_reply, true)
            }
            ChannelMsg::Exec { want_reply, command } => {
                open.command = str::from_utf8(&command)
                    .map(|line| in_shell(&["-c", line]))
                    .unwrap_or_default();
                (want_reply, !open.command.is_empty())
            }
            ChannelMsg::RequestSubsystem { want_reply, name } => {
                open.command.extend(in_shell(&["-c", SFTP]).into_iter().filter(|_| name == "sftp"));
                (want_reply, name == "sftp")
            }
            ChannelMsg::SetEnv { want_reply, .. } | ChannelMsg::RequestX11 { want_reply, .. } => {
                (want_reply, false)
            }
            _ => continue,
        };
        match (want_reply, is_granted) {
            (true, true) => handle.channel_success(id).await.ok()?,
            (true, false) => handle.channel_failure(id).await.ok()?,
            (false, _) => {}
        }
    }
    let (input, chunks) = program::channel();
    let passing = async {
        loop {
            let chunk = match from.wait().await? {
                ChannelMsg::Data { data } => Chunk { data: data.into(), ..Chunk::default() },
                ChannelMsg::Eof => Chunk { input_ended: true, ..Chunk::default() },
                ChannelMsg::WindowChange { col_width, row_height, .. } => Chunk {
                    resized: Some(Terminal {
                        rows: row_height,
                        columns: col_width,
                        name: String::new(),
                    }),
                    ..Chunk::default()
                },
                ChannelMsg::Close => return None,
                _ => continue,
            };
            input.send(chunk).await.ok();
        }
    };
    let code = tokio::select! {
        code = program::run(&tunnel, &open, chunks, Box::pin(to.make_writer()), Box::pin(to.make_writer_ext(Some(1)))) => code,
        gone = passing => return gone,
    };
    if let Err(error) = &code {
        to.extended_data_bytes(1, format!("allot: {error:#}\n")).await.ok()?;
    }
    to.exit_status(code.map_or(255, i32::unsigned_abs)).await.ok()?;
    to.eof().await.ok()?;
    to.close().await.ok()
}
