//! `allot login`, `allot logout` and `allot user change-password`.
//!
//! A session is a key pair that is generated here. Signing in proves to the gateway who the user
//! is, and the cluster then accepts the public key as that user. The private key is saved in the
//! configuration file, and the password or client secret never is.

use std::{
    fs,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use allot_bus_schemas::{
    ClientProof, ErrorCode, PasswordProof, Refusal, SignInMethod, SignOut, action,
    credentials::NEW_PASSWORD, proof,
};
use allot_client::{Client, Config, ConfigFile, http, new_command, sign_in, tls};
use anyhow::{Context, bail, ensure};
use clap::Args;
use serde::Serialize;

use super::{identity, prompt, sso};
use crate::{
    output::{self, Cell, Output, Rows},
    session::Session,
};

const PASSWORD_VARIABLE: &str = "ALLOT_PASSWORD";
const NEW_PASSWORD_VARIABLE: &str = "ALLOT_NEW_PASSWORD";

#[derive(Args)]
#[command(after_help = "Secrets are read from ALLOT_PASSWORD, ALLOT_NEW_PASSWORD and \
        ALLOT_CLIENT_SECRET. If a variable is not set, you are prompted.

Examples:
  allot login --url https://allot.example.com
  ALLOT_CLIENT_SECRET=… allot login --url https://allot.example.com --client-id sa-12")]
pub struct Login {
    /// The gateway's URL [default: the one in the current configuration]
    #[arg(long)]
    url: Option<String>,
    /// Trust the private certificate authority in this PEM file [default: the one last used with
    /// this gateway]
    #[arg(long, value_name = "FILE", env = "ALLOT_CA_FILE")]
    ca_file: Option<PathBuf>,
    /// Sign in as this local user, with a password
    #[arg(short, long, group = "method")]
    user: Option<String>,
    /// Sign in with the client id of a service account or an access key
    #[arg(long, value_name = "ID", group = "method")]
    client_id: Option<String>,
    /// Sign in through the identity provider. This is the default if the account has one
    #[arg(long, group = "method")]
    sso: bool,
    /// Do not open a browser. Print a URL to open on any machine, and ask for the code that it
    /// shows
    #[arg(long, conflicts_with_all = ["user", "client_id"])]
    no_browser: bool,
}

impl Login {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let mut file = new_session_file(&self.gateway()?)?;
        let config = &mut file.config;
        if let Some(user) = self.user {
            sign_in_with_password(config, password_proof(user)?).await?;
        } else if let Some(client_id) = self.client_id {
            let client_secret = prompt::secret("ALLOT_CLIENT_SECRET", "Client secret")?;
            sign_in(config, proof::Kind::Client(ClientProof { client_id, client_secret })).await?;
        } else {
            self.sign_in_by_default_method(config).await?;
        }
        save_session(file, session, output).await
    }

    /// Returns the gateway's URL and certificate authority, from the flags or else from the current
    /// configuration.
    fn gateway(&self) -> anyhow::Result<Config> {
        let current = Session::config().ok().map(|file| file.config);
        let url = match (&self.url, &current) {
            (Some(url), _) => normalize_gateway_url(url)?,
            (None, Some(current)) => normalize_gateway_url(&current.url)?,
            (None, None) => bail!("there is no cluster to sign in to; give its --url"),
        };
        let ca = match (&self.ca_file, current) {
            (Some(path), _) => tls::read_ca(path)?,
            (None, Some(current)) if current.url == url => current.ca,
            (None, _) => String::new(),
        };
        Ok(Config { url, ca, ..Config::default() })
    }

    /// Uses single sign-on. If the account has no identity provider and `--sso` was not given, it
    /// asks for a user name and password instead.
    async fn sign_in_by_default_method(&self, config: &mut Config) -> anyhow::Result<()> {
        let error = match sso::obtain_proof(config, self.no_browser).await {
            Ok(proof) => return Ok(sign_in(config, proof::Kind::Sso(proof)).await?),
            Err(error) => error,
        };
        let has_no_provider = error.downcast_ref().map(Refusal::code) == Some(ErrorCode::NotFound);
        if self.sso || !has_no_provider {
            return Err(error);
        }
        ensure!(
            prompt::is_interactive(),
            "this account has no identity provider; give --user or --client-id"
        );
        let user = prompt::line("User")?;
        sign_in_with_password(config, password_proof(user)?).await
    }
}

fn normalize_gateway_url(text: &str) -> anyhow::Result<String> {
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

/// Generates the key of a new session, without saving it yet.
///
/// It checks that the file can be written before anyone signs in. Otherwise the cluster could be
/// left with a valid session that nobody is able to end.
fn new_session_file(gateway: &Config) -> anyhow::Result<ConfigFile> {
    let path = Session::login_path();
    let has_contents = fs::metadata(&path).is_ok_and(|metadata| metadata.len() > 0);
    if has_contents && !ConfigFile::load(&path).is_ok_and(|old| old.config.session) {
        bail!(
            "{} is not a session's file, and signing in would destroy it; set ALLOT_CONFIG to \
             another",
            path.display()
        );
    }
    let folder = match path.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    };
    let cannot_write =
        || format!("cannot write in {}; set ALLOT_CONFIG to a file elsewhere", folder.display());
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).with_context(cannot_write)?;
    tempfile::tempfile_in(folder).with_context(cannot_write)?;
    Ok(ConfigFile {
        config: Config { session: true, bus: Vec::new(), ..gateway.with_another_key() },
        path: Some(path),
    })
}

/// Replaces the saved session with a new one, and prints who is signed in.
async fn save_session(
    mut file: ConfigFile,
    session: &Session,
    output: Output,
) -> anyhow::Result<()> {
    let path = Session::login_path();
    let previous = ConfigFile::load(&path).ok().filter(|old| old.config.url == file.config.url);
    let previous_cluster = previous.as_ref().map(|old| old.config.cluster.clone());
    file.config.cluster = session.specified_cluster().or(previous_cluster).unwrap_or_default();
    // Nobody could end the previous session once its key is overwritten. A failure is ignored,
    // because that session may have ended already.
    if let Some(previous) = previous {
        sign_out(previous.config.into()).await.ok();
    }
    file.save().with_context(|| format!("cannot write {}", path.display()))?;
    identity::print(&identity::fetch(file.config).await?, output)
}

fn password_proof(user: String) -> anyhow::Result<PasswordProof> {
    let password = prompt::secret(PASSWORD_VARIABLE, "Password")?;
    Ok(PasswordProof { user, password, new_password: String::new() })
}

/// Signs in, and asks for a new password for as long as the cluster demands one. The cluster does
/// so when the current password is temporary, or when it refuses the new password.
async fn sign_in_with_password(
    config: &mut Config,
    mut proof: PasswordProof,
) -> anyhow::Result<()> {
    loop {
        let refusal = match sign_in(config, proof::Kind::Password(proof.clone())).await {
            Err(refusal) if refusal.field == NEW_PASSWORD => refusal,
            outcome => return Ok(outcome?),
        };
        if prompt::from_env(NEW_PASSWORD_VARIABLE).is_some() {
            // The variable's value was sent already, and would only be refused again.
            if !proof.new_password.is_empty() {
                return Err(refusal.into());
            }
        } else if prompt::is_interactive() {
            output::note(&refusal.message);
        } else {
            let message = format!("{}, and set {NEW_PASSWORD_VARIABLE} to it", refusal.message);
            return Err(Refusal::unauthenticated(message).into());
        }
        proof.new_password = read_new_password()?;
    }
}

fn read_new_password() -> anyhow::Result<String> {
    let password = prompt::secret(NEW_PASSWORD_VARIABLE, "New password")?;
    ensure!(!password.is_empty(), "the new password is empty; nothing has changed, so try again");
    ensure!(
        prompt::secret(NEW_PASSWORD_VARIABLE, "New password again")? == password,
        "the two passwords differ; nothing has changed, so try again"
    );
    Ok(password)
}

/// Changing a password ends every session that was opened with the old one, including the current
/// session. So this signs in again, and sends the new password along.
pub async fn change_password(session: &Session, output: Output) -> anyhow::Result<()> {
    let current = Session::config()?.config;
    let identity = identity::fetch(current.clone()).await?;
    ensure!(
        identity.method() != SignInMethod::Sso,
        "your password is the identity provider's; change it there"
    );
    ensure!(
        identity.method() == SignInMethod::Password,
        "this session was not opened with a password; `allot login --user NAME` first, or `allot \
         user reset-password NAME`"
    );
    let mut file = new_session_file(&current)?;
    let mut proof = password_proof(identity.name)?;
    proof.new_password = read_new_password()?;
    sign_in_with_password(&mut file.config, proof).await?;
    output::note("your password is changed, and your other sessions have ended");
    save_session(file, session, output).await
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

/// Ends the session and deletes its file. If the cluster cannot be reached, the file is kept,
/// because its key is needed to end the session later.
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
        // `Unauthenticated` means that the session had ended already.
        Err(refusal) if refusal.code() != ErrorCode::Unauthenticated => return Err(refusal.into()),
        _ => fs::remove_file(&path).with_context(|| {
            format!("the session has ended, but {} cannot be deleted", path.display())
        })?,
    }
    if Session::config().is_ok() {
        output::note("commands now act as the administrator of this machine's `allot up`");
    }
    output.one(&SignedOut { signed_out: true }, || "signed out".into())
}

async fn sign_out(mut file: ConfigFile) -> Result<(), Refusal> {
    file.config.cluster.clear();
    let client = Client::connect(file).await?;
    client.send(&new_command([action::Kind::SignOut(SignOut {})])).await?;
    Ok(())
}
