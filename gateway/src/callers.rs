//! Connections to the bus in callers' names.
//!
//! The bus checks the credentials of each connection, so the gateway can act only for someone who
//! has sent it a token or a session's key. A connection is cached for a short time, so that a
//! caller's later requests need no new handshake.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use allot_bus_schemas::{Origin, Refusal};
use allot_client::{Client, Config, secrets::hash_secret};
use axum::http::{HeaderMap, header};

use crate::{Gateway, lock};

/// Callers beyond this many are still served, but with a new connection for each request.
const MAX_CACHED_CONNECTIONS: usize = 1_024;

/// How long a connection stays in the cache. The bus closes it sooner if its token expires.
const MAX_AGE: Duration = Duration::from_secs(60);
const EVICTION_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct CallerConnections {
    by_secret_hash: Mutex<HashMap<String, CachedConnection>>,
}

struct CachedConnection {
    client: Client,
    connected_at: Instant,
}

impl CallerConnections {
    /// Returns the connection of whoever holds `secret`. `config` is awaited only if a new
    /// connection is needed.
    async fn get_or_connect(
        &self,
        secret: &str,
        config: impl Future<Output = Result<Config, Refusal>>,
    ) -> Result<Client, Refusal> {
        let hash = hash_secret(secret);
        if let Some(cached) = lock(&self.by_secret_hash).get(&hash)
            && cached.client.is_connected()
        {
            return Ok(cached.client.clone());
        }
        let client = Client::connect(config.await?).await?;
        let mut cache = lock(&self.by_secret_hash);
        if cache.len() < MAX_CACHED_CONNECTIONS || cache.contains_key(&hash) {
            let cached = CachedConnection { client: client.clone(), connected_at: Instant::now() };
            cache.insert(hash, cached);
        }
        Ok(client)
    }
}

pub async fn evict_old_connections(gateway: Arc<Gateway>) {
    loop {
        tokio::time::sleep(EVICTION_INTERVAL).await;
        lock(&gateway.callers.by_secret_hash).retain(|_, cached| {
            cached.client.is_connected() && cached.connected_at.elapsed() < MAX_AGE
        });
    }
}

pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let authorization = headers.get(header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = authorization.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") { Some(token.trim()) } else { None }
}

impl Gateway {
    /// Returns the configuration that connects with `token`. This fails if the token is not in the
    /// format of Allot's tokens. Only the bus checks its signature.
    pub fn config_for_token(&self, token: &str) -> Result<Config, Refusal> {
        Ok(Config { ca: self.ca.clone(), ..Config::with_token(self.bus.clone(), token)? })
    }

    /// Returns a connection in the name of the request's bearer token.
    pub async fn bearer_client(&self, headers: &HeaderMap) -> Result<Client, Refusal> {
        let token = bearer_token(headers).ok_or_else(Refusal::token_required)?;
        self.callers.get_or_connect(token, async { self.config_for_token(token) }).await
    }

    /// Returns a connection in the name of a session's key, given its private `seed`, which a
    /// browser's cookie or a console link holds. The gateway gets a token with that key, as the
    /// command line would.
    pub async fn client_for_seed(&self, origin: Origin, seed: &str) -> Result<Client, Refusal> {
        let config = async {
            let key = Config { seed: seed.to_owned(), ..Config::default() };
            let credentials = self.request_bearer_token(origin, &key).await?;
            self.config_for_token(&credentials.jwt)
        };
        self.callers.get_or_connect(&format!("session {seed}"), config).await
    }
}
