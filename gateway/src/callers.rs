//! Connections to the bus in callers' names. The bus checks their credentials, so the gateway can act as nobody else.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use allot_bus_schemas::{Knock, Origin, Refusal};
use allot_client::{Client, Config, renewal, secrets::hash_secret};
use axum::http::{HeaderMap, header};

use crate::Gateway;

const MAX_KEPT: usize = 1_024;

/// Or until the bus closes it, which it does when the token expires.
const KEPT_FOR: Duration = Duration::from_secs(60);

/// By the hash of the token or cookie, with when each was made.
#[derive(Default)]
pub struct Callers(Mutex<HashMap<String, (Client, Instant)>>);

impl Callers {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, (Client, Instant)>> {
        crate::lock(&self.0)
    }

    async fn get(
        &self,
        secret: &str,
        config: impl Future<Output = Result<Config, Refusal>>,
    ) -> Result<Client, Refusal> {
        let key = hash_secret(secret);
        if let Some((client, _)) = self.lock().get(&key).filter(|(client, _)| client.is_connected())
        {
            return Ok(client.clone());
        }
        let client = Client::connect(config.await?).await?;
        let mut kept = self.lock();
        if kept.len() < MAX_KEPT || kept.contains_key(&key) {
            kept.insert(key, (client.clone(), Instant::now()));
        }
        Ok(client)
    }
}

pub async fn close_old(gateway: Arc<Gateway>) {
    loop {
        tokio::time::sleep(KEPT_FOR / 12).await;
        gateway
            .callers
            .lock()
            .retain(|_, (client, made)| client.is_connected() && made.elapsed() < KEPT_FOR);
    }
}

pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let stated =
        headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    stated
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, token)| token.trim())
}

impl Gateway {
    pub fn config_with(&self, token: &str) -> Result<Config, Refusal> {
        Ok(Config { ca: self.ca.clone(), ..Config::with_token(self.bus.clone(), token)? })
    }

    pub async fn bearer(&self, headers: &HeaderMap) -> Result<Client, Refusal> {
        let token = bearer_token(headers).ok_or_else(Refusal::wants_token)?;
        self.callers.get(token, async { self.config_with(token) }).await
    }

    /// A browser's cookie holds its session's key, with which the gateway gets a token as the command line would.
    pub async fn session(&self, origin: Origin, seed: &str) -> Result<Client, Refusal> {
        let config = async {
            let renew =
                Some(renewal(&Config { seed: seed.to_owned(), ..Config::default() }, true)?);
            self.config_with(&self.knock(origin, Knock { renew, ..Knock::default() }).await?.jwt)
        };
        self.callers.get(&format!("session {seed}"), config).await
    }
}
