//! The connection to the cluster, made when it is first needed.

use std::{
    cell::Cell,
    env,
    path::PathBuf,
    time::{Duration, Instant},
};

use allot_bus_schemas::{Action, ActionResult, Answer, Command, ErrorCode, Refusal, question};
use allot_client::{Client, ConfigFile};
use tokio::sync::OnceCell;
use uuid::Uuid;

use crate::{output, up};

pub struct Session {
    client: OnceCell<Client>,
    /// Further commands count up from it, so that one id repeats them all.
    first_id: Uuid,
    sent: Cell<u128>,
}

impl Session {
    pub fn new(command_id: Option<Uuid>) -> Self {
        Self { client: OnceCell::new(), first_id: command_id.unwrap_or_else(Uuid::now_v7), sent: Cell::new(0) }
    }

    pub fn with_client(client: Client) -> Self {
        Self { client: client.into(), ..Self::new(None) }
    }

    pub fn config() -> Result<ConfigFile, Refusal> {
        let named = env::var_os("ALLOT_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from);
        ConfigFile::load(&named.unwrap_or_else(|| up::Layout::default_folder().admin_config()))
    }

    pub async fn client(&self) -> Result<&Client, Refusal> {
        self.client.get_or_try_init(async || Client::connect(Self::config()?).await).await
    }

    pub async fn send(
        &self,
        actions: impl IntoIterator<Item = impl Into<Action>>,
    ) -> Result<Vec<ActionResult>, Refusal> {
        let client = self.client().await?;
        let id =
            Uuid::from_u128(self.first_id.as_u128().wrapping_add(self.sent.replace(self.sent.get() + 1))).to_string();
        let command = Command { id, actions: actions.into_iter().map(Into::into).collect(), ..Command::default() };
        client.send(&command).await.map(|reply| reply.results).map_err(|mut refusal| {
            if refusal.code() == ErrorCode::Unavailable {
                refusal.message +=
                    &format!(". The outcome is unknown: add `--command-id {}` to repeat it safely", self.first_id);
            }
            refusal
        })
    }

    pub async fn ask(&self, question: question::Kind) -> Result<Answer, Refusal> {
        self.client().await?.ask_all(question).await
    }
}

/// Something that is being followed goes on through a restart of the cluster, and so does whoever follows it.
pub async fn ride_out<T>(following: bool, mut ask: impl AsyncFnMut() -> Result<T, Refusal>) -> Result<T, Refusal> {
    const LONGEST_OUTAGE: Duration = Duration::from_secs(600);
    let (began, mut told) = (Instant::now(), false);
    loop {
        match ask().await {
            Err(refusal) if following && refusal.is_transient() && began.elapsed() < LONGEST_OUTAGE => {
                if !std::mem::replace(&mut told, true) {
                    output::note(&format!("allot: still trying, for up to 10 minutes: {refusal}"));
                }
            }
            outcome => return outcome,
        }
    }
}
