//! The agent's end of tunnels. It holds each to what was granted, and passes its streams on to the pod's shim.

use std::time::Duration;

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

/// At once on one node. The gateway's are counted apart, so that visitors cannot shut it out.
pub const MAX_TUNNELS: usize = 2_048;

/// So long may a tunnel outlast its holder's access.
const CHECK_EVERY: Duration = Duration::from_secs(5);

pub enum Destination {
    /// The folder of a running pod.
    Pod(Folder),
    Files(Box<Source>),
}

pub async fn serve(client: &Client, entrance: Entrance, terms: Tunnel, destination: Destination) {
    let (passage, mut streams) = (terms.passage.clone().unwrap_or_default(), JoinSet::new());
    // An outage of the control plane ends no session.
    let revoked = async {
        while !matches!(passage.purpose(), Purpose::Serve | Purpose::Move) {
            sleep(CHECK_EVERY).await;
            if let Some(refusal) = client
                .ask_all(question::Kind::CheckTunnel(terms.clone()))
                .await
                .err()
                .filter(|own| !own.is_transient())
            {
                return refusal;
            }
        }
        std::future::pending().await
    };
    let mut programs = 0;
    let take = |stream| {
        while streams.try_join_next().is_some() {}
        programs += 1;
        match &destination {
            Destination::Pod(folder) => {
                drop(streams.spawn(pass_on(stream, passage.clone(), folder.clone(), programs == 1)))
            }
            // The history has one entry for the tunnel, so it carries one copy.
            Destination::Files(source) if programs == 1 => {
                drop(streams.spawn(source.clone().serve(stream)))
            }
            Destination::Files(_) => {}
        }
    };
    entrance.serve(take, revoked).await;
}

fn is_granted(passage: &Passage, open: &Open, is_first: bool) -> bool {
    match (passage.purpose(), open.port, open.command.first(), open.attach) {
        (Purpose::Exec, 0, Some(program), false) => is_first && *program == passage.program,
        (Purpose::Attach, 0, None, true) => true,
        (Purpose::PortForward | Purpose::Serve, port, None, false) => passage.ports.contains(&port),
        (Purpose::Ssh, port, program, false) => (port == 0) == program.is_some(),
        _ => false,
    }
}

async fn pass_on(
    mut stream: Stream,
    passage: Passage,
    folder: Folder,
    is_first: bool,
) -> std::io::Result<()> {
    let open: Open = read_message(&mut stream).await?.unwrap_or_default();
    let shim = match is_granted(&passage, &open, is_first) {
        true => exec_socket::connect(&folder).await.map_err(|_| {
            Refusal::conflict("the pod is not running; `allot workload why` says why")
        }),
        false => {
            Err(Refusal::forbidden("this tunnel was given for something else; ask for another"))
        }
    };
    match shim {
        Ok(mut shim) => {
            write_message(&mut shim, &open).await?;
            splice(stream, shim).await
        }
        Err(refusal) => write_message(&mut stream, &TunnelReply { refusal: Some(refusal) }).await?,
    }
    Ok(())
}
