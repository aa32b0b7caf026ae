//! Asking the bus's servers for their versions and their clocks.

use std::{sync::PoisonError, time::Duration};

use allot_bus_schemas::units::parse_time;
use futures_util::StreamExt;
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};

use super::{Bus, SUPPORTED_SERVER};
use crate::clock;

/// Every server answers on this subject, and any NATS account may ask there for its own statistics.
const ACCOUNT_STATISTICS: &str = "$SYS.REQ.ACCOUNT.PING.STATZ";
const EVEN_WITHOUT_CONNECTIONS: &str = r#"{"include_unused": true}"#;

/// A server answers from memory, so one that takes longer is down.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
struct Statistics {
    server: Server,
}

#[derive(Clone, Deserialize)]
pub struct Server {
    pub name: String,
    #[serde(rename = "ver")]
    pub version: String,
    time: String,
}

impl Bus {
    /// Learns the servers' versions, and checks this process's clock against theirs. A service
    /// calls this before it uses the time.
    pub async fn survey_servers(&self) {
        let asked_at = clock::uptime_ms();
        // If the bus cannot be reached, the results of the last survey are kept.
        let Ok(servers) = self.ask_servers().await else { return };
        let mut times: Vec<_> =
            servers.iter().filter_map(|server| parse_time(&server.time).ok()).collect();
        times.sort_unstable();
        if let Some(reached_by_a_majority) = times.iter().rev().nth(self.replicas / 2) {
            clock::record_bus_offset(reached_by_a_majority - asked_at);
        }
        *self.servers.lock().unwrap_or_else(PoisonError::into_inner) = servers;
    }

    async fn ask_servers(&self) -> anyhow::Result<Vec<Server>> {
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        let inbox = self.internal.new_inbox();
        let mut answers = self.internal.subscribe(inbox.clone()).await?;
        self.internal
            .publish_with_reply(ACCOUNT_STATISTICS, inbox, EVEN_WITHOUT_CONNECTIONS.into())
            .await?;
        let mut servers = Vec::new();
        while servers.len() < self.replicas
            && let Ok(Some(answer)) = timeout_at(deadline, answers.next()).await
        {
            servers.push(serde_json::from_slice::<Statistics>(&answer.payload)?.server);
        }
        Ok(servers)
    }

    /// Returns the servers that answered the last survey, and the one that this service is using.
    pub fn servers(&self) -> Vec<Server> {
        let connected = self.internal.server_info();
        let mut servers = self.servers.lock().unwrap_or_else(PoisonError::into_inner).clone();
        servers.retain(|server| server.name != connected.server_name);
        servers.push(Server {
            name: connected.server_name,
            version: connected.version,
            time: String::new(),
        });
        servers
    }
}

impl Server {
    pub fn warning(&self) -> Option<String> {
        let Self { name, version, .. } = self;
        if semver::Version::parse(version).is_ok_and(|version| version >= SUPPORTED_SERVER) {
            return None;
        }
        Some(format!(
            "{name} runs nats-server {version}, which is unsupported: it may be crashed without a \
             sign-in, and may delete the log after a full disk; upgrade it to {SUPPORTED_SERVER} \
             or later"
        ))
    }
}
