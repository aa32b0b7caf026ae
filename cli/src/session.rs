//! A command's connection to the cluster, which is opened when it is first needed.
//!
//! The cluster carries out each command id at most once. A session numbers the commands that it
//! sends upwards from one first id. So a user who did not learn the outcome can run the same
//! command line again with `--command-id`, and nothing takes effect twice.

use std::{
    cell::Cell,
    env,
    path::PathBuf,
    sync::LazyLock,
    time::{Duration, Instant},
};

use allot_bus_schemas::{
    Action, ActionResult, Answer, Command, DEFAULT, ErrorCode, Refusal, question,
};
use allot_client::{
    Client, ConfigFile,
    folders::{ADMIN_CONFIG, config_folder, data_folder},
};
use tokio::sync::OnceCell;
use uuid::Uuid;

use crate::output;

/// How long [`OnOutage::Retry`] keeps trying.
const MAX_OUTAGE: Duration = Duration::from_secs(600);

pub struct Session {
    client: OnceCell<Client>,
    /// When this is set, it overrides the cluster in the configuration file.
    cluster: Option<String>,
    first_command_id: Uuid,
    is_repeating: bool,
    commands_sent: Cell<u128>,
}

fn config_path_from_env() -> Option<PathBuf> {
    env::var_os("ALLOT_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from)
}

impl Session {
    pub fn new(command_id: Option<Uuid>, cluster: Option<String>) -> Self {
        Self {
            client: OnceCell::new(),
            cluster,
            first_command_id: command_id.unwrap_or_else(Uuid::now_v7),
            is_repeating: command_id.is_some(),
            commands_sent: Cell::new(0),
        }
    }

    #[cfg(feature = "server")]
    pub fn with_client(client: Client) -> Self {
        Self { client: client.into(), ..Self::new(None, None) }
    }

    pub fn first_command_id(&self) -> Uuid {
        self.first_command_id
    }

    /// Whether `--command-id` was given. If so, a reply may be the one that was stored when the
    /// command first ran, and what it says may be out of date.
    pub fn is_repeating(&self) -> bool {
        self.is_repeating
    }

    /// Returns the cluster that `--cluster` or `ALLOT_CLUSTER` names.
    pub fn specified_cluster(&self) -> Option<String> {
        self.cluster.clone()
    }

    /// Returns the file in which `allot login` saves its session.
    pub fn login_path() -> PathBuf {
        config_path_from_env().unwrap_or_else(|| config_folder().join("config.json"))
    }

    /// Loads the file that `ALLOT_CONFIG` names, or else the last login, or else the
    /// administrator's file in the default folder of `allot up`.
    pub fn config() -> Result<ConfigFile, Refusal> {
        let path = match config_path_from_env() {
            Some(path) => path,
            None if Self::login_path().exists() => Self::login_path(),
            None => data_folder().join(ADMIN_CONFIG),
        };
        ConfigFile::load(&path)
    }

    /// Returns the project that `allot project set` chose, or else `default`.
    pub fn default_project() -> String {
        // Clap asks for this while it builds the arguments. A configuration that cannot be read is
        // reported later, when the command connects.
        static PROJECT: LazyLock<String> = LazyLock::new(|| match Session::config() {
            Ok(file) if !file.config.project.is_empty() => file.config.project,
            _ => DEFAULT.to_owned(),
        });
        PROJECT.clone()
    }

    pub async fn client(&self) -> Result<&Client, Refusal> {
        let connect = async || {
            let mut file = Self::config()?;
            if let Some(cluster) = self.specified_cluster() {
                file.config.cluster = cluster;
            }
            Client::connect(file).await
        };
        self.client.get_or_try_init(connect).await
    }

    pub async fn close(&self) {
        if let Some(client) = self.client.get() {
            client.close_tunnels().await;
        }
    }

    /// Returns whether the session has connected to the cluster but sent no command.
    pub fn has_only_read(&self) -> bool {
        self.client.initialized() && self.commands_sent.get() == 0
    }

    /// Sends the actions as one command, which takes effect completely or not at all.
    pub async fn send(
        &self,
        actions: impl IntoIterator<Item = impl Into<Action>>,
    ) -> Result<Vec<ActionResult>, Refusal> {
        self.send_to("", actions).await
    }

    /// Like [`Self::send`], for a given cluster. An empty name means the session's cluster.
    pub async fn send_to(
        &self,
        cluster: &str,
        actions: impl IntoIterator<Item = impl Into<Action>>,
    ) -> Result<Vec<ActionResult>, Refusal> {
        let remedy = format!("add `--command-id {}` to repeat it safely", self.first_command_id);
        self.send_command(cluster, actions, &remedy).await
    }

    /// Like [`Self::send`], for actions that carry a newly generated secret. Each invocation
    /// generates a different secret, so such a command cannot be repeated with `--command-id`.
    pub async fn send_with_secret(
        &self,
        actions: impl IntoIterator<Item = impl Into<Action>>,
    ) -> Result<Vec<ActionResult>, Refusal> {
        let remedy = "if `allot history` shows that it took effect, replace the secret, because \
            it was never printed";
        self.send_command("", actions, remedy).await
    }

    async fn send_command(
        &self,
        cluster: &str,
        actions: impl IntoIterator<Item = impl Into<Action>>,
        remedy_if_unanswered: &str,
    ) -> Result<Vec<ActionResult>, Refusal> {
        let client = self.client().await?;
        let cluster = if cluster.is_empty() { client.cluster() } else { cluster };
        let command = Command {
            id: self.next_command_id().to_string(),
            cluster: cluster.to_owned(),
            actions: actions.into_iter().map(Into::into).collect(),
            ..Command::default()
        };
        match client.send(&command).await {
            Ok(reply) => Ok(reply.results),
            Err(mut refusal) => {
                if refusal.code() == ErrorCode::Unavailable {
                    refusal.message += &format!(". The outcome is unknown: {remedy_if_unanswered}");
                }
                Err(refusal)
            }
        }
    }

    fn next_command_id(&self) -> Uuid {
        let sent = self.commands_sent.get();
        self.commands_sent.set(sent + 1);
        Uuid::from_u128(self.first_command_id.as_u128().wrapping_add(sent))
    }

    /// Sends a query, and returns all pages of the answer as one.
    pub async fn ask(&self, question: question::Kind) -> Result<Answer, Refusal> {
        self.client().await?.ask_all(question).await
    }
}

/// What a request does while the cluster is unavailable. Workloads keep running through a restart
/// of the control plane, so commands that keep watching, such as `history --follow`, retry instead
/// of failing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnOutage {
    Fail,
    Retry,
}

impl OnOutage {
    pub fn retry_if(condition: bool) -> Self {
        if condition { Self::Retry } else { Self::Fail }
    }

    pub async fn run<T>(
        self,
        mut request: impl AsyncFnMut() -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let started = Instant::now();
        let mut has_warned = false;
        loop {
            let refusal = match request().await {
                Ok(answer) => return Ok(answer),
                Err(refusal) => refusal,
            };
            if self == Self::Fail || !refusal.is_transient() || started.elapsed() >= MAX_OUTAGE {
                return Err(refusal);
            }
            if !has_warned {
                output::note(&format!("allot: still trying, for up to 10 minutes: {refusal}"));
                has_warned = true;
            }
        }
    }
}
