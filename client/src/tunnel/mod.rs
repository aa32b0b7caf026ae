//! Asking for a tunnel: byte streams between this client and a node's agent.

pub mod archive;

use std::time::Duration;

use allot_bus::tunnel::Endpoint;
pub use allot_bus::tunnel::{
    MAX_STREAMS, Stream, Tunnel, pour, read_message, splice, write_message,
};
use allot_bus_schemas::{Connect, Refusal, question};
use tokio::time::timeout;

use crate::Client;

/// The agent's end of a tunnel.
pub type Entrance = allot_bus::tunnel::Entrance<Client>;

/// A program that is exiting waits no longer than this to tell the agents that its tunnels are
/// closed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

impl Endpoint for Client {
    fn nats(&self) -> &async_nats::Client {
        Client::nats(self)
    }

    fn login(&self) -> &str {
        Client::login(self)
    }
}

impl Client {
    /// Opens a tunnel to a pod.
    pub async fn tunnel(&self, connect: Connect) -> Result<Tunnel, Refusal> {
        self.ask_for_tunnel(question::Kind::Connect(connect)).await
    }

    /// Asks a question whose answer is a tunnel, and starts the client's end of that tunnel.
    pub async fn ask_for_tunnel(&self, question: question::Kind) -> Result<Tunnel, Refusal> {
        let terms = self.ask_all(question).await?.tunnel.unwrap_or_default();
        Tunnel::start(self, terms, self.closing.subscribe()).await
    }

    /// Ends all of this client's tunnels. Call it before the program exits, or else the programs
    /// that were started through the tunnels keep running for another 30 seconds.
    pub async fn close_tunnels(&self) {
        self.closing.send_replace(());
        let agents_told = async {
            self.closing.closed().await;
            self.nats().flush().await
        };
        timeout(CLOSE_TIMEOUT, agents_told).await.ok();
    }
}
