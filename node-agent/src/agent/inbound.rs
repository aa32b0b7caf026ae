//! Answers the requests that the cluster sends to the agent: for a pod's output, and for tunnels.
//!
//! Each request is served in a task of its own, and none of them affects the state machine.

use std::{sync::Arc, time::Duration};

use allot_bus_schemas::{Output, OutputRequest, Refusal, Tunnel, TunnelReply, subjects};
use allot_client::{Client, tunnel::Entrance};
use prost::Message;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::sleep,
};

use super::runs::{Runs, Runtime};
use crate::{
    Node,
    reconcile::RunKey,
    tunnels::{self, Destination, MAX_TUNNELS},
};

/// How many requests for output are served at once. Each may wait a second for new output.
const MAX_OUTPUT_READS: usize = 512;

pub(super) struct Inbound {
    client: Client,
    runtime: Runtime,
    output_permits: Arc<Semaphore>,
    user_tunnel_permits: Arc<Semaphore>,
    /// The gateway has permits of its own, so that users' sessions cannot shut it out.
    gateway_tunnel_permits: Arc<Semaphore>,
}

/// What a tunnel holds for as long as it is open.
struct Admission {
    node: Arc<Node>,
    _permit: OwnedSemaphorePermit,
    /// Delays the stop of the run (one attempt of a pod) while the tunnel is open. Only the
    /// gateway's tunnels hold this.
    _run_in_use: Option<watch::Receiver<()>>,
}

impl Inbound {
    pub fn new(client: Client, runtime: Runtime) -> Self {
        Self {
            client,
            runtime,
            output_permits: Arc::new(Semaphore::new(MAX_OUTPUT_READS)),
            user_tunnel_permits: Arc::new(Semaphore::new(MAX_TUNNELS)),
            gateway_tunnel_permits: Arc::new(Semaphore::new(MAX_TUNNELS)),
        }
    }

    /// A request that finds no free permit goes unanswered, and its sender asks again.
    pub fn serve_output(&self, message: async_nats::Message) {
        let Some(reply_subject) = message.reply else { return };
        let Ok(request) = OutputRequest::decode(message.payload) else { return };
        let Ok(permit) = self.output_permits.clone().try_acquire_owned() else { return };
        let client = self.client.clone();
        let runtime = self.runtime.clone();
        tokio::spawn(async move {
            let _permit = permit;
            let output = match runtime {
                Runtime::Host(node) => node.read_output(request).await,
                Runtime::Hollow(_) => hollow_output(request).await,
            };
            client.nats().publish(reply_subject, output.encode_to_vec().into()).await.ok();
        });
    }

    pub fn serve_tunnel(&self, message: async_nats::Message, runs: &Runs) {
        let Some(reply_subject) = message.reply else { return };
        let Ok(tunnel) = Tunnel::decode(message.payload) else { return };
        let admission = self.admit(&tunnel, runs);
        let client = self.client.clone();
        tokio::spawn(async move {
            let opened = match &admission {
                Ok(admission) => open_tunnel(&client, &admission.node, &tunnel).await,
                Err(refusal) => Err(refusal.clone()),
            };
            let reply = TunnelReply { refusal: opened.as_ref().err().cloned() };
            client.nats().publish(reply_subject, reply.encode_to_vec().into()).await.ok();
            if let Ok((entrance, destination)) = opened {
                tunnels::serve(&client, entrance, tunnel, destination).await;
            }
        });
    }

    fn admit(&self, tunnel: &Tunnel, runs: &Runs) -> Result<Admission, Refusal> {
        let Runtime::Host(node) = &self.runtime else {
            return Err(Refusal::conflict("a hollow node runs nothing to enter"));
        };
        let mut permits = &self.user_tunnel_permits;
        let mut run_in_use = None;
        if tunnel.login == subjects::GATEWAY {
            permits = &self.gateway_tunnel_permits;
            run_in_use = runs.mark_in_use(run_of(tunnel));
            if run_in_use.is_none() {
                return Err(Refusal::not_found("the pod is stopping"));
            }
        }
        let Ok(permit) = permits.clone().try_acquire_owned() else {
            return Err(Refusal::busy("its node has too many tunnels; close some, and try again"));
        };
        Ok(Admission { node: node.clone(), _permit: permit, _run_in_use: run_in_use })
    }
}

fn run_of(tunnel: &Tunnel) -> RunKey {
    (tunnel.placed_at, tunnel.run.unwrap_or_default())
}

async fn open_tunnel(
    client: &Client,
    node: &Node,
    tunnel: &Tunnel,
) -> Result<(Entrance, Destination), Refusal> {
    let destination = match tunnel.files {
        Some(_) => Destination::Files(Box::new(node.find_files(tunnel.clone()).await?)),
        None => Destination::Pod(node.folder(run_of(tunnel))),
    };
    Ok((Entrance::new(client, tunnel).await?, destination))
}

/// A pod on a hollow (simulated) node prints nothing. A request that asks to wait for output still
/// takes a second, as on a real node.
async fn hollow_output(request: OutputRequest) -> Output {
    if request.wait {
        sleep(Duration::from_secs(1)).await;
    }
    Output { offset: request.offset, complete: !request.wait, ..Output::default() }
}
