//! `allot workload port-forward`: forwards local TCP ports to a pod through one tunnel.

use std::{net::IpAddr, sync::Arc};

use allot_bus_schemas::{Open, Purpose};
use allot_client::tunnel::{MAX_STREAMS, Tunnel, splice};
use anyhow::Context;
use clap::Args;
use tokio::{net::TcpListener, sync::Semaphore, task::JoinSet};

use super::pod::Pod;
use crate::{output, session::Session, signals::stop_signal};

#[derive(Args)]
pub struct Forward {
    #[command(flatten)]
    pub pod: Pod,
    /// Forward the port LOCAL on this machine to the port REMOTE in the pod. LOCAL defaults to
    /// REMOTE, and 0 picks a free port
    #[arg(long, required = true, value_name = "[LOCAL:]REMOTE", value_parser = port_pair)]
    port: Vec<PortPair>,
    /// The local address to listen on. Anyone who can reach it can reach the pod as you
    #[arg(long, value_name = "IP", default_value = "localhost", value_parser = address)]
    address: IpAddr,
}

#[derive(Clone, Copy)]
struct PortPair {
    local: u16,
    remote: u16,
}

fn port_pair(text: &str) -> Result<PortPair, &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    match (local.parse(), remote.parse()) {
        (Ok(local), Ok(remote)) => Ok(PortPair { local, remote }),
        _ => Err("give ports, such as 8080:80 or 6006"),
    }
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    let text = if text == "localhost" { "127.0.0.1" } else { text };
    text.parse().map_err(|_| "give an IP address, or localhost")
}

impl Forward {
    pub async fn run(self, session: &Session) -> anyhow::Result<()> {
        let stop = stop_signal()?;
        let mut listeners = Vec::new();
        for &PortPair { local, remote } in &self.port {
            let listener = TcpListener::bind((self.address, local)).await.with_context(|| {
                format!("cannot listen on port {local}; choose another, as in 0:{remote}")
            })?;
            listeners.push((listener, u32::from(remote)));
        }
        let remote_ports = listeners.iter().map(|(_, remote)| *remote).collect();
        let tunnel = self.pod.tunnel(session, Purpose::PortForward, "", remote_ports).await?;
        // Further connections wait to be accepted, so that the tunnel stays well below its limit on
        // open streams.
        let permits = Arc::new(Semaphore::new(MAX_STREAMS / 2));
        let mut tasks = JoinSet::new();
        for (listener, port) in listeners {
            output::note(&format!("forwarding {} to port {port}", listener.local_addr()?));
            tasks.spawn(forward_connections(listener, port, tunnel.clone(), permits.clone()));
        }
        tokio::select! {
            refusal = tunnel.closed() => Err(refusal.into()),
            Some(failed) = tasks.join_next() => failed?,
            () = stop => Ok(()),
        }
    }
}

async fn forward_connections(
    listener: TcpListener,
    port: u32,
    tunnel: Tunnel,
    permits: Arc<Semaphore>,
) -> anyhow::Result<()> {
    loop {
        let permit = permits.clone().acquire_owned().await?;
        let (client, _) = listener.accept().await?;
        client.set_nodelay(true).ok();
        let tunnel = tunnel.clone();
        tokio::spawn(async move {
            let _permit = permit;
            match tunnel.open(&Open { port, ..Open::default() }).await {
                Ok(stream) => splice(client, stream).await,
                Err(refusal) => output::note(&format!("allot: {refusal}")),
            }
        });
    }
}
