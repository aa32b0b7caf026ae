//! `port-forward`.

use std::{net::IpAddr, sync::Arc};

use allot_bus_schemas::{Open, Purpose};
use allot_client::tunnel::{MAX_STREAMS, Tunnel, splice};
use anyhow::Context;
use clap::Args;
use tokio::{net::TcpListener, sync::Semaphore, task::JoinSet};

use super::Pod;
use crate::{output, session::Session, signals::stop_signal};

#[derive(Args)]
pub struct Forward {
    #[command(flatten)]
    pub pod: Pod,
    /// With 0 for LOCAL, a free one is picked
    #[arg(long, required = true, value_name = "[LOCAL:]REMOTE", value_parser = pair)]
    port: Vec<(u16, u16)>,
    /// Listen here. Anyone who can reach it then reaches the pod as you
    #[arg(long, value_name = "IP", default_value = "localhost", value_parser = address)]
    address: IpAddr,
}

fn pair(text: &str) -> Result<(u16, u16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    local.parse().ok().zip(remote.parse().ok()).ok_or("give ports, such as 8080:80 or 6006")
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    if text == "localhost" { "127.0.0.1" } else { text }
        .parse()
        .map_err(|_| "give an IP address, or localhost")
}

impl Forward {
    pub async fn run(self, session: &Session) -> anyhow::Result<()> {
        let (stop, mut listeners) = (stop_signal()?, Vec::new());
        for (local, remote) in &self.port {
            let listener = TcpListener::bind((self.address, *local)).await;
            listeners.push((
                listener.with_context(|| {
                    format!("cannot listen on port {local}; choose another, as in 0:{remote}")
                })?,
                u32::from(*remote),
            ));
        }
        let ports = listeners.iter().map(|(_, remote)| *remote).collect();
        let tunnel = self.pod.tunnel(session, Purpose::PortForward, "", ports).await?;
        let (turns, mut tasks) = (Arc::new(Semaphore::new(MAX_STREAMS / 2)), JoinSet::new());
        for (listener, port) in listeners {
            output::note(&format!("forwarding {} to port {port}", listener.local_addr()?));
            tasks.spawn(accept(listener, port, tunnel.clone(), turns.clone()));
        }
        tokio::select! {
            refusal = tunnel.closed() => Err(refusal.into()),
            Some(failed) = tasks.join_next() => failed?,
            () = stop => Ok(()),
        }
    }
}

async fn accept(
    listener: TcpListener,
    port: u32,
    tunnel: Tunnel,
    turns: Arc<Semaphore>,
) -> anyhow::Result<()> {
    loop {
        let (turn, tunnel) = (turns.clone().acquire_owned().await?, tunnel.clone());
        let (client, _) = listener.accept().await?;
        client.set_nodelay(true).ok();
        tokio::spawn(async move {
            match tunnel.open(&Open { port, ..Open::default() }).await {
                Ok(stream) => splice(client, stream).await,
                Err(refusal) => output::note(&format!("allot: {refusal}")),
            }
            drop(turn);
        });
    }
}
