//! The agent's end of tunnels, which carry exec, attach, SSH, port forwarding and file copies.
//!
//! The control plane grants a tunnel for one purpose. A client then opens streams in it, each of
//! which starts with an [`Open`] message. The agent checks each stream against the grant, and
//! passes it on to the pod's shim (the process that supervises the pod), or serves it from the
//! files that the node stores. It also asks the control plane from time to time whether the grant
//! still holds, and closes the tunnel if not.

use std::{io, time::Duration};

use allot_bus_schemas::{Open, Passage, Purpose, Refusal, Tunnel, TunnelReply, question};
use allot_client::{
    Client,
    tunnel::{Entrance, Stream, read_message, splice, write_message},
};
use tokio::{task::JoinSet, time::sleep};

use crate::{
    files::serve::Source,
    pods::{exec_socket, folder::Folder},
};

/// How many tunnels a node keeps open at once. The gateway's tunnels are counted separately, so
/// that users' sessions cannot shut the gateway out.
pub const MAX_TUNNELS: usize = 2_048;

/// How often a grant is checked, and so how long a tunnel can outlast its holder's access.
const ACCESS_CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub enum Destination {
    /// The folder of a running pod.
    Pod(Folder),
    Files(Box<Source>),
}

/// Serves one tunnel until it is closed or revoked.
pub async fn serve(client: &Client, entrance: Entrance, terms: Tunnel, destination: Destination) {
    let grant = terms.passage.clone().unwrap_or_default();
    let mut streams = JoinSet::new();
    let mut is_first = true;
    let accept = |stream| {
        // Finished streams are removed, so that a long-lived tunnel does not pile them up.
        while streams.try_join_next().is_some() {}
        match &destination {
            Destination::Pod(folder) => {
                streams.spawn(forward_to_shim(stream, grant.clone(), folder.clone(), is_first));
            }
            // The audit history has one entry for the tunnel, so the tunnel carries only one copy.
            Destination::Files(source) if is_first => {
                streams.spawn(source.clone().serve(stream));
            }
            Destination::Files(_) => {}
        }
        is_first = false;
    };
    entrance.serve(accept, wait_until_revoked(client, &terms, grant.purpose())).await;
}

async fn wait_until_revoked(client: &Client, terms: &Tunnel, purpose: Purpose) -> Refusal {
    // These tunnels belong to a gateway or to another node, not to a user.
    if matches!(purpose, Purpose::Serve | Purpose::Move) {
        return std::future::pending().await;
    }
    loop {
        sleep(ACCESS_CHECK_INTERVAL).await;
        // A transient refusal is ignored, so that an outage of the control plane ends no session.
        if let Err(refusal) = client.ask_all(question::Kind::CheckTunnel(terms.clone())).await
            && !refusal.is_transient()
        {
            return refusal;
        }
    }
}

/// Returns whether the stream asks for what the tunnel was granted for.
fn is_granted(grant: &Passage, open: &Open, is_first_stream: bool) -> bool {
    match (grant.purpose(), open.port, open.command.first(), open.attach) {
        (Purpose::Exec, 0, Some(program), false) => is_first_stream && *program == grant.program,
        (Purpose::Attach, 0, None, true) => true,
        (Purpose::PortForward | Purpose::Serve, port, None, false) => grant.ports.contains(&port),
        // An SSH stream either runs a program or forwards a port.
        (Purpose::Ssh, port, program, false) => (port == 0) == program.is_some(),
        _ => false,
    }
}

async fn forward_to_shim(
    mut stream: Stream,
    grant: Passage,
    folder: Folder,
    is_first_stream: bool,
) -> io::Result<()> {
    let open: Open = read_message(&mut stream).await?.unwrap_or_default();
    if !is_granted(&grant, &open, is_first_stream) {
        let message = "this tunnel was given for something else; ask for another";
        return refuse(stream, Refusal::forbidden(message)).await;
    }
    let Ok(mut shim) = exec_socket::connect(&folder).await else {
        let message = "the pod is not running; `allot workload why` says why";
        return refuse(stream, Refusal::conflict(message)).await;
    };
    write_message(&mut shim, &open).await?;
    splice(stream, shim).await;
    Ok(())
}

async fn refuse(mut stream: Stream, refusal: Refusal) -> io::Result<()> {
    write_message(&mut stream, &TunnelReply { refusal: Some(refusal) }).await
}
