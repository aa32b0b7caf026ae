//! `allot login`, `logout`, `whoami` and `auth`.

use std::{
    fs,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use allot_bus_schemas::{
    ClientProof, ErrorCode, GetIdentity, Identity, PasswordProof, Refusal, SignInMethod, SignOut,
    Word, action, credentials::NEW_PASSWORD, proof, question, units::format_time,
};
use allot_client::{Client, Config, ConfigFile, fetch_token, http, new_command, sign_in, tls};
use anyhow::{Context, bail, ensure};
use clap::{Args, Subcommand};
use serde::Serialize;

use super::{joined, prompt, sso};
use crate::{
    output::{self, Cell, Output, Rows},
    session::Session,
};

const PASSWORD: &str = "ALLOT_PASSWORD";
const NEW_PASSWORD_VARIABLE: &str = "ALLOT_NEW_PASSWORD";

#[derive(Args)]
#[command(
    after_help = "Secrets come from ALLOT_PASSWORD, ALLOT_NEW_PASSWORD and ALLOT_CLIENT_SECRET, or else from a prompt.

Examples:
  allot login --url https://allot.example.com
  ALLOT_CLIENT_SECRET=… allot login --url https://allot.example.com --client-id sa-12"
)]
pub struct Login {
    /// The gateway [default: that of the current configuration]
    #[arg(long)]
    url: Option<String>,
    /// The private authority that signed its certificate, in PEM [default: the one last used for that gateway]
    #[arg(long, value_name = "FILE", env = "ALLOT_CA_FILE")]
    ca_file: Option<PathBuf>,
    /// Sign in with this local user's password
    #[arg(short, long, group = "method")]
    user: Option<String>,
    /// Sign in as a service account, or with an access key
    #[arg(long, value_name = "ID", group = "method")]
    client_id: Option<String>,
    /// Sign in through the identity provider [default, if the account has one]
    #[arg(long, group = "method")]
    sso: bool,
    /// Print the address to open in any browser, and read the code that it ends at
    #[arg(long, conflicts_with_all = ["user", "client_id"])]
    no_browser: bool,
}

impl Login {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let current = Session::config().ok().map(|file| file.config);
        let url = self.url.clone().or_else(|| Some(current.as_ref()?.url.clone()));
        let url = gateway_url(&url.context("there is no cluster to sign in to; give its --url")?)?;
        let ca = self.ca_file.as_deref().map(tls::read_ca).transpose()?;
        let ca = ca.or(current.filter(|own| own.url == url).map(|own| own.ca)).unwrap_or_default();
        let mut file = new_session(&Config { url, ca, ..Config::default() })?;
        let config = &mut file.config;
        match (self.user, self.client_id) {
            (Some(user), _) => by_password(config, user, false).await?,
            (_, Some(client_id)) => {
                let client_secret = prompt::secret("ALLOT_CLIENT_SECRET", "Client secret")?;
                sign_in(config, proof::Kind::Client(ClientProof { client_id, client_secret }))
                    .await?;
            }
            (None, None) => match sso::prove(config, self.no_browser).await {
                Err(error)
                    if !self.sso
                        && error.downcast_ref().map(Refusal::code) == Some(ErrorCode::NotFound) =>
                {
                    ensure!(
                        prompt::is_interactive(),
                        "this account has no identity provider; give --user or --client-id"
                    );
                    by_password(config, prompt::line("User")?, false).await?;
                }
                proof => sign_in(config, proof::Kind::Sso(proof?)).await?,
            },
        }
        keep(file, session, output).await
    }
}

fn gateway_url(text: &str) -> anyhow::Result<String> {
    let url = url::Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.with_context(|| {
        format!("{text:?} is not a gateway's address; give one such as https://allot.example.com")
    })?;
    if url.scheme() == "http" && !http::is_on_this_machine(url.as_str()) {
        output::note(
            "warning: this address is not https, so anyone on the way can read your credentials",
        );
    }
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

/// Checks first that the file can be written, since a session that could not be saved would be valid all the same.
fn new_session(gateway: &Config) -> anyhow::Result<ConfigFile> {
    let path = Session::login_path();
    let is_empty = fs::metadata(&path).map_or(true, |file| file.len() == 0);
    if !is_empty && !ConfigFile::load(&path).is_ok_and(|old| old.config.session) {
        bail!(
            "{} is not a session's file, and signing in would destroy it; set ALLOT_CONFIG to another",
            path.display()
        );
    }
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let writable = fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)
        .and_then(|()| tempfile::tempfile_in(folder));
    writable.with_context(|| {
        format!("cannot write in {}; set ALLOT_CONFIG to a file elsewhere", folder.display())
    })?;
    Ok(ConfigFile {
        config: Config { session: true, bus: Vec::new(), ..gateway.with_another_key() },
        path: Some(path),
    })
}

async fn keep(mut file: ConfigFile, session: &Session, output: Output) -> anyhow::Result<()> {
    let old = ConfigFile::load(&Session::login_path())
        .ok()
        .filter(|old| old.config.url == file.config.url);
    file.config.cluster = session
        .stated_cluster()
        .or(old.as_ref().map(|old| old.config.cluster.clone()))
        .unwrap_or_default();
    // Once its key is overwritten, nobody could end the last session. It may have ended already.
    if let Some(old) = old {
        sign_out(old.config.into()).await.ok();
    }
    file.save().with_context(|| format!("cannot write {}", Session::login_path().display()))?;
    let identity = identity(Config { cluster: String::new(), ..file.config }).await?;
    show(&identity, output)
}

async fn identity(file: impl Into<ConfigFile>) -> Result<Identity, Refusal> {
    let answer =
        Client::connect(file).await?.ask_all(question::Kind::Identity(GetIdentity {})).await?;
    Ok(answer.identity.unwrap_or_default())
}

async fn by_password(config: &mut Config, user: String, change: bool) -> anyhow::Result<()> {
    let password = prompt::secret(PASSWORD, "Password")?;
    let mut proof = PasswordProof {
        user,
        password,
        new_password: if change { new_password()? } else { String::new() },
    };
    loop {
        match sign_in(config, proof::Kind::Password(proof.clone())).await {
            Err(refusal) if refusal.field == NEW_PASSWORD => {
                let from_env = prompt::from_env(NEW_PASSWORD_VARIABLE).is_some();
                if !from_env && prompt::is_interactive() {
                    output::note(&refusal.message);
                } else if !from_env {
                    let remedy =
                        format!("{}, and set {NEW_PASSWORD_VARIABLE} to it", refusal.message);
                    return Err(Refusal::unauthenticated(remedy).into());
                } else if !proof.new_password.is_empty() {
                    return Err(refusal.into());
                }
                proof.new_password = new_password()?;
            }
            outcome => return Ok(outcome?),
        }
    }
}

fn new_password() -> anyhow::Result<String> {
    let password = prompt::secret(NEW_PASSWORD_VARIABLE, "New password")?;
    ensure!(!password.is_empty(), "the new password is empty; nothing has changed, so try again");
    ensure!(
        prompt::secret(NEW_PASSWORD_VARIABLE, "New password again")? == password,
        "the two differ; nothing has changed, so try again"
    );
    Ok(password)
}

/// That ends every session that was opened with the old password, so this one is opened anew.
pub async fn change_password(session: &Session, output: Output) -> anyhow::Result<()> {
    let own = Session::config()?;
    let identity = identity(Config { cluster: String::new(), ..own.config.clone() }).await?;
    ensure!(
        identity.method() != SignInMethod::Sso,
        "your password is the identity provider's; change it there"
    );
    ensure!(
        identity.method() == SignInMethod::Password,
        "this session was not opened with a password; `allot login --user NAME` first, or `allot user reset-password NAME`"
    );
    let mut file = new_session(&own.config)?;
    by_password(&mut file.config, identity.name, true).await?;
    output::note("your password is changed, and your other sessions have ended");
    keep(file, session, output).await
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct SignedOut {
    signed_out: bool,
}

impl Rows for SignedOut {
    const COLUMNS: &[&str] = &["signedOut"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![Cell::yes_or_no(self.signed_out)]]
    }
}

/// The file stays if the cluster cannot be told, since the session would go on without anyone able to end it.
pub async fn logout(output: Output) -> anyhow::Result<()> {
    let path = Session::login_path();
    ensure!(path.exists(), "you are not signed in; `allot login` does that");
    let file = ConfigFile::load(&path)?;
    ensure!(
        file.config.session,
        "{} holds a key and no session, so there is nothing to end",
        path.display()
    );
    match sign_out(file).await {
        Err(refusal) if refusal.code() != ErrorCode::Unauthenticated => return Err(refusal.into()),
        _ => fs::remove_file(&path)
            .with_context(|| format!("the session has ended, but {} stays", path.display()))?,
    }
    if Session::config().is_ok() {
        output::note("commands now act as the administrator of this machine's `allot up`");
    }
    output.one(&SignedOut { signed_out: true }, || "signed out".into())
}

async fn sign_out(mut file: ConfigFile) -> Result<(), Refusal> {
    file.config.cluster.clear();
    Client::connect(file)
        .await?
        .send(&new_command([action::Kind::SignOut(SignOut {})]))
        .await
        .map(drop)
}

pub async fn whoami(output: Output) -> anyhow::Result<()> {
    let mut file = Session::config()?;
    // The cluster that was chosen may no longer be one that the caller may see.
    file.config.cluster.clear();
    let identity = identity(file).await?;
    show(&identity, output)
}

fn show(identity: &Identity, output: Output) -> anyhow::Result<()> {
    if !identity.groups_warning.is_empty() {
        output::note(&format!("warning: {}", identity.groups_warning));
    }
    output.one(identity, || describe(identity))
}

fn describe(identity: &Identity) -> String {
    let facts = output::facts([
        ("Signed in as", (&identity.name).into()),
        ("Type", identity.r#type().word().into()),
        ("By", identity.method().word().into()),
        ("Until", identity.session_ends_at.map(Cell::Time).into()),
        ("UID", identity.runs_as_uid.into()),
        ("GID", identity.gid.into()),
        ("Groups", joined(&identity.groups)),
    ]);
    if identity.rules.is_empty() {
        return format!("{facts}\n\nYou have no role yet. An administrator can give you one.");
    }
    format!("{facts}\n\n{}", output::table(&identity.rules))
}

impl Rows for Identity {
    const COLUMNS: &[&str] = &["name", "type", "method", "sessionEndsAt", "groups", "roles"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            (&self.name).into(),
            self.r#type().word().into(),
            self.method().word().into(),
            self.session_ends_at.map(Cell::Time).into(),
            joined(&self.groups),
            super::rules::roles_of(&self.rules),
        ]]
    }
}

#[derive(Subcommand)]
pub enum AuthVerb {
    /// Print a short-lived token that acts as you, for `Authorization: Bearer`
    GetToken,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Token {
    access_token: String,
    expires_at: String,
}

impl Rows for Token {
    const COLUMNS: &[&str] = &["accessToken", "expiresAt"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![(&self.access_token).into(), (&self.expires_at).into()]]
    }
}

impl AuthVerb {
    pub async fn run(self, output: Output) -> anyhow::Result<()> {
        let credentials = fetch_token(&Session::config()?.config).await?;
        let token = Token {
            access_token: credentials.jwt,
            expires_at: format_time(credentials.expires_at),
        };
        output.one(&token, || token.access_token.clone())
    }
}
