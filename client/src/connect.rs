//! Connecting to the bus, with credentials that are renewed whenever they need to be.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use allot_bus_schemas::{Credentials, Refusal, RenewCredentials, subjects};
use async_nats::{Auth, AuthError, ConnectErrorKind, ConnectOptions};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{Config, ConfigFile, config::unauthenticated, http};

pub const RENEW_PATH: &str = "/api/v1/bus/credentials";

/// Credentials with less than this left are renewed before connecting, so that a short program is never cut off.
const RENEW_AHEAD_MS: i64 = 60_000;

const RENEW_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_millis(100);
const LONGEST_RECONNECT_DELAY: Duration = Duration::from_secs(2);

fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

/// Asks the gateway for a fresh JWT, proving that the sender holds the login's key.
pub async fn fetch_credentials(config: &Config) -> Result<Credentials, Refusal> {
    let mut request = RenewCredentials { login: config.login()?, time: now(), signature: Vec::new() };
    request.signature = config.key()?.sign(request.signed_text().as_bytes()).unwrap_or_default();
    let gateway = config.url.trim_end_matches('/').to_owned();
    let unreachable = |problem: String| {
        Refusal::unavailable(format!(
            "cannot get credentials from {} ({problem}); check that the cluster is up",
            config.url
        ))
    };
    let post = move || -> Result<Credentials, ureq::Error> {
        let post = http::agent_for(&gateway, RENEW_TIMEOUT).post(format!("{gateway}{RENEW_PATH}"));
        let mut response = post.config().http_status_as_error(false).build().send_json(&request)?;
        if response.status().is_success() {
            return response.body_mut().read_json();
        }
        Ok(Credentials { refusal: Some(response.body_mut().read_json()?), ..Credentials::default() })
    };
    let answer = tokio::task::spawn_blocking(post).await.map_err(|error| unreachable(error.to_string()))?;
    let mut credentials = answer.map_err(|error| unreachable(error.to_string()))?;
    credentials.refusal.take().map_or(Ok(credentials), Err)
}

#[derive(Clone)]
struct Keyring(Arc<Mutex<ConfigFile>>);

impl Keyring {
    fn file(&self) -> ConfigFile {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Credentials that are about to expire still serve if the gateway is away.
    async fn renew_if_due(&self, force: bool) -> Result<(), Refusal> {
        let mut file = self.file();
        let left = file.config.jwt.as_ref().map_or(0, |_| file.config.expires_at.map_or(i64::MAX, |end| end - now()));
        if left > RENEW_AHEAD_MS && !force {
            return Ok(());
        }
        let credentials = match fetch_credentials(&file.config).await {
            Err(refusal) if refusal.is_transient() && left > 0 && !force => return Ok(()),
            outcome => outcome?,
        };
        (file.config.jwt, file.config.expires_at) = (Some(credentials.jwt), Some(credentials.expires_at));
        // If the file is read-only, the next program renews for itself.
        file.save().ok();
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = file;
        Ok(())
    }

    /// The bus closes a connection when its JWT expires, so this runs at least once in each JWT's life.
    async fn authenticate(self, nonce: Vec<u8>) -> Result<Auth, AuthError> {
        self.renew_if_due(false).await.map_err(AuthError::new)?;
        let config = self.file().config;
        let mut auth = Auth::new();
        auth.signature = Some(config.key().map_err(AuthError::new)?.sign(&nonce).map_err(AuthError::new)?);
        auth.jwt = config.jwt;
        Ok(auth)
    }
}

pub(crate) async fn connect(file: ConfigFile, patience: Duration) -> Result<async_nats::Client, Refusal> {
    let deadline = Instant::now() + patience;
    let (servers, inbox) = (file.config.bus.clone(), subjects::inbox_prefix(&file.config.login()?));
    let unreachable = |problem: &str| {
        let bus = servers.join(", ");
        Refusal::unavailable(format!("cannot reach the bus at {bus} ({problem}); check that the cluster is up"))
    };
    let keyring = Keyring(Arc::new(Mutex::new(file)));
    let mut rejected = false;
    loop {
        let attempt = async {
            keyring.renew_if_due(rejected).await?;
            let keyring = keyring.clone();
            // The callback's future must be `Sync`, which a task's handle is.
            let options = ConnectOptions::with_auth_callback(move |nonce| {
                let task = tokio::spawn(keyring.clone().authenticate(nonce));
                async { task.await.map_err(AuthError::new)? }
            });
            let options = options.custom_inbox_prefix(&inbox).request_timeout(None).read_buffer_capacity(16 * 1024);
            let options = options.reconnect_delay_callback(|tries| {
                (RETRY_DELAY * tries.saturating_sub(1).min(100) as u32).min(LONGEST_RECONNECT_DELAY)
            });
            Ok(options.connect(&servers).await)
        };
        let refusal: Refusal =
            match timeout_at(deadline, attempt).await.map_err(|_| unreachable("it does not answer"))? {
                Ok(Ok(client)) => return Ok(client),
                Ok(Err(error)) if error.kind() == ConnectErrorKind::AuthorizationViolation => {
                    // The clocks may disagree on whether the JWT has expired.
                    if !std::mem::replace(&mut rejected, true) {
                        continue;
                    }
                    unauthenticated("the bus rejects even fresh credentials; check that the file is for this cluster")
                }
                Ok(Err(error)) => unreachable(&error.to_string()),
                Err(refusal) => refusal,
            };
        if !refusal.is_transient() || Instant::now() + 2 * RETRY_DELAY >= deadline {
            return Err(refusal);
        }
        sleep(RETRY_DELAY).await;
    }
}
