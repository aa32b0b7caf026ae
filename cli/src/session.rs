//! The connection to the cluster, made when it is first needed.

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
use allot_client::{Client, ConfigFile};
use tokio::sync::OnceCell;
use uuid::Uuid;

use crate::{
    folders::{ADMIN_CONFIG, data_folder, user_folder},
    output,
};

pub struct Session {
    client: OnceCell<Client>,
    /// Instead of the configuration's.
    cluster: Option<String>,
    /// Further commands count up from it, so that one id repeats them all.
    first_id: Uuid,
    sent: Cell<u128>,
}

fn named_config() -> Option<PathBuf> {
    env::var_os("ALLOT_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from)
}

impl Session {
    pub fn new(command_id: Option<Uuid>, cluster: Option<String>) -> Self {
        Self {
            client: OnceCell::new(),
            cluster,
            first_id: command_id.unwrap_or_else(Uuid::now_v7),
            sent: Cell::new(0),
        }
    }

    pub fn with_client(client: Client) -> Self {
        Self { client: client.into(), ..Self::new(None, None) }
    }

    pub fn first_id(&self) -> Uuid {
        self.first_id
    }

    pub fn stated_cluster(&self) -> Option<String> {
        self.cluster.clone()
    }

    /// Where `login` writes.
    pub fn login_path() -> PathBuf {
        named_config()
            .unwrap_or_else(|| user_folder("XDG_CONFIG_HOME", ".config").join("config.json"))
    }

    pub fn config() -> Result<ConfigFile, Refusal> {
        let last_login = Some(Self::login_path()).filter(|path| path.exists());
        ConfigFile::load(
            &named_config().or(last_login).unwrap_or_else(|| data_folder().join(ADMIN_CONFIG)),
        )
    }

    /// The one from `allot project set`.
    pub fn usual_project() -> String {
        static CHOSEN: LazyLock<Option<String>> =
            LazyLock::new(|| Some(Session::config().ok()?.config.project));
        CHOSEN.clone().filter(|name| !name.is_empty()).unwrap_or_else(|| DEFAULT.to_owned())
    }

    pub async fn client(&self) -> Result<&Client, Refusal> {
        let connect = async || {
            let mut file = Self::config()?;
            file.config.cluster = self.stated_cluster().unwrap_or(file.config.cluster);
            Client::connect(file).await
        };
        self.client.get_or_try_init(connect).await
    }

    pub async fn close(&self) {
        if let Some(client) = self.client.get() {
            client.close_tunnels().await;
        }
    }

    /// It has asked the cluster something, and changed nothing.
    pub fn has_only_read(&self) -> bool {
        self.client.initialized() && self.sent.get() == 0
    }

    pub async fn send(
        &self,
        actions: impl IntoIterator<Item = impl Into<Action>>,
    ) -> Result<Vec<ActionResult>, Refusal> {
        self.send_to("", actions).await
    }

    /// An empty `cluster` is the session's own.
    pub async fn send_to(
        &self,
        cluster: &str,
        actions: impl IntoIterator<Item = impl Into<Action>>,
    ) -> Result<Vec<ActionResult>, Refusal> {
        let remedy = format!("add `--command-id {}` to repeat it safely", self.first_id);
        self.deliver(cluster, actions, &remedy).await
    }

    /// Each run makes another secret, so such a command cannot be repeated under its id.
    pub async fn send_with_secret(
        &self,
        actions: impl IntoIterator<Item = impl Into<Action>>,
    ) -> Result<Vec<ActionResult>, Refusal> {
        self.deliver(
            "",
            actions,
            "if `allot history` shows that it took effect, replace the secret, which nobody has",
        )
        .await
    }

    async fn deliver(
        &self,
        cluster: &str,
        actions: impl IntoIterator<Item = impl Into<Action>>,
        if_unknown: &str,
    ) -> Result<Vec<ActionResult>, Refusal> {
        let client = self.client().await?;
        let id = Uuid::from_u128(
            self.first_id.as_u128().wrapping_add(self.sent.replace(self.sent.get() + 1)),
        )
        .to_string();
        let cluster = if cluster.is_empty() { client.cluster() } else { cluster }.to_owned();
        let command = Command {
            id,
            cluster,
            actions: actions.into_iter().map(Into::into).collect(),
            ..Command::default()
        };
        client.send(&command).await.map(|reply| reply.results).map_err(|mut refusal| {
            if refusal.code() == ErrorCode::Unavailable {
                refusal.message += &format!(". The outcome is unknown: {if_unknown}");
            }
            refusal
        })
    }

    pub async fn ask(&self, question: question::Kind) -> Result<Answer, Refusal> {
        self.client().await?.ask_all(question).await
    }
}

/// Something that is being followed goes on through a restart of the cluster, and so does whoever follows it.
pub async fn ride_out<T>(
    following: bool,
    mut ask: impl AsyncFnMut() -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    const MAX_OUTAGE: Duration = Duration::from_secs(600);
    let (began, mut told) = (Instant::now(), false);
    loop {
        match ask().await {
            Err(refusal) if following && refusal.is_transient() && began.elapsed() < MAX_OUTAGE => {
                if !std::mem::replace(&mut told, true) {
                    output::note(&format!("allot: still trying, for up to 10 minutes: {refusal}"));
                }
            }
            outcome => return outcome,
        }
    }
}
