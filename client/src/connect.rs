//! Connecting to the bus, with credentials that are renewed whenever they need to be.

use std::{
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use allot_bus::{
    proxy::bridge::Bridges,
    retry,
    servers::{has_choice, reach},
};
use allot_bus_schemas::{Credentials, Refusal, subjects};
use async_nats::{Auth, AuthError, ConnectErrorKind, ConnectOptions};
use tokio::time::{Instant, timeout};

use crate::{ConfigFile, fetch_credentials};

/// Credentials with less than this left are renewed before connecting, so that a short program is
/// never cut off.
const RENEW_AHEAD_MS: i64 = 60_000;

/// The bus counts in whole seconds, so it may already refuse a JWT that is this close to expiry.
const EXPIRING_MS: i64 = 1_000;

/// An early renewal is given up after this long, since the old credentials still work.
const EARLY_RENEWAL_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(2);

pub(crate) fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

/// The key and the JWT with which a client authenticates, shared by a client and its reconnect
/// callback.
#[derive(Clone)]
pub(crate) struct Keyring(Arc<Mutex<Contents>>);

struct Contents {
    file: ConfigFile,
    /// Why the last renewal failed, if it did.
    refusal: Option<Refusal>,
}

impl Keyring {
    pub fn new(file: ConfigFile) -> Self {
        Self(Arc::new(Mutex::new(Contents { file, refusal: None })))
    }

    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn file(&self) -> ConfigFile {
        self.lock().file.clone()
    }

    pub fn refusal(&self) -> Option<Refusal> {
        self.lock().refusal.clone()
    }

    async fn renew(&self) -> Result<(), Refusal> {
        self.store(fetch_credentials(&self.file().config).await)
    }

    async fn renew_if_due(&self) -> Result<(), Refusal> {
        let config = self.file().config;
        // A bearer token has no key to renew it with, so it is used until it expires.
        if config.seed.is_empty() {
            return Ok(());
        }
        let left_ms = if config.jwt.is_none() || config.bus.is_empty() {
            0
        } else {
            config.expires_at.map_or(i64::MAX, |expires_at| expires_at - now())
        };
        if left_ms > RENEW_AHEAD_MS {
            return Ok(());
        }
        if left_ms <= EXPIRING_MS {
            return self.renew().await;
        }
        // If the gateway is unreachable, the old credentials are used for the time that they have
        // left.
        match timeout(EARLY_RENEWAL_TIMEOUT, fetch_credentials(&config)).await {
            Err(_) => Ok(()),
            Ok(Err(refusal)) if refusal.is_transient() => Ok(()),
            Ok(renewed) => self.store(renewed),
        }
    }

    fn store(&self, renewed: Result<Credentials, Refusal>) -> Result<(), Refusal> {
        let credentials =
            renewed.inspect_err(|refusal| self.lock().refusal = Some(refusal.clone()))?;
        let mut file = self.file();
        file.config.take(credentials);
        // If the file is read-only, the next program that reads it renews the JWT again.
        file.save_renewal().ok();
        *self.lock() = Contents { file, refusal: None };
        Ok(())
    }

    /// The bus closes a connection when its JWT expires, so this runs at least once in each JWT's
    /// life.
    async fn authenticate(self, nonce: Vec<u8>, is_first: bool) -> Result<Auth, AuthError> {
        if !is_first {
            self.renew_if_due().await.map_err(AuthError::new)?;
        }
        let config = self.file().config;
        let mut auth = Auth::new();
        if !config.seed.is_empty() {
            auth.signature =
                Some(config.key().map_err(AuthError::new)?.sign(&nonce).map_err(AuthError::new)?);
        }
        auth.jwt = config.jwt;
        Ok(auth)
    }
}

pub(crate) async fn connect(
    keyring: &Keyring,
    time_limit: Duration,
) -> Result<async_nats::Client, Refusal> {
    let deadline = Instant::now() + time_limit;
    let inbox = subjects::inbox_prefix(&keyring.file().config.login()?);
    let mut rejected = false;
    loop {
        // The renewal is outside the time limit, since it may wait for an identity provider.
        let renewed = if rejected { keyring.renew().await } else { keyring.renew_if_due().await };
        let crate::Config { bus: servers, ca, .. } = keyring.file().config;
        let bridges = Arc::new(Bridges::to(&servers, &ca).await?);
        let unreachable = |problem: &str| {
            let problem = bridges.problem.borrow().clone().unwrap_or_else(|| problem.to_owned());
            let bus = servers.join(", ");
            Refusal::unavailable(format!(
                "cannot reach the bus at {bus} ({problem}); check that the cluster is up"
            ))
        };
        let attempt = async {
            renewed?;
            let keyring = keyring.clone();
            let is_first = AtomicBool::new(true);
            let kept_bridges = bridges.clone();
            // The callback's future must be `Sync`, which a task's handle is.
            let options = ConnectOptions::with_auth_callback(move |nonce| {
                // The bridges, which carry connections through a proxy, are needed for every
                // reconnect. The callback lives that long, so it keeps them alive.
                let _bridges = &kept_bridges;
                let task = tokio::spawn(
                    keyring.clone().authenticate(nonce, is_first.swap(false, Ordering::Relaxed)),
                );
                async { task.await.map_err(AuthError::new)? }
            });
            let options = options
                .custom_inbox_prefix(&inbox)
                .request_timeout(None)
                .read_buffer_capacity(16 * 1024);
            let options = options.reconnect_delay_callback(|tries| {
                let failures = tries.saturating_sub(1).min(100) as u32;
                retry::with_jitter((RETRY_DELAY * failures).min(MAX_RECONNECT_DELAY))
            });
            Ok(reach(options, &bridges.servers, &bridges.ca)?.connect(&bridges.servers).await)
        };
        let time_limit = if has_choice(&servers) { 3 * time_limit } else { time_limit };
        let refusal: Refusal = match timeout(time_limit, attempt)
            .await
            .map_err(|_| unreachable("it does not answer"))?
        {
            Ok(Ok(client)) => return Ok(client),
            Ok(Err(error)) if error.kind() == ConnectErrorKind::AuthorizationViolation => {
                // The clocks may disagree on whether the JWT has expired.
                if !std::mem::replace(&mut rejected, true) {
                    continue;
                }
                Refusal::unauthenticated(
                    "the bus rejects even fresh credentials; check that the file is for this \
                     cluster",
                )
            }
            Ok(Err(error)) => unreachable(&error.to_string()),
            Err(refusal) => refusal,
        };
        if !refusal.is_transient() || Instant::now() + 2 * RETRY_DELAY >= deadline {
            return Err(refusal);
        }
        retry::pause(RETRY_DELAY).await;
    }
}
