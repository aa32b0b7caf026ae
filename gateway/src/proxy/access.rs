//! Checks who may reach which workload, and caches the verdicts.
//!
//! The projections service decides. The first request with a given credential for a given workload
//! creates a cache entry and waits for its verdict. A task then asks again every
//! [`RECHECK_INTERVAL`], so later requests do not wait, and open ones are cut off soon after their
//! access is revoked.
//!
//! A refusal removes the entry, so it is never cached. Otherwise the entry is removed when it has
//! been idle for a while and no open request watches it. Requests start watching under the same
//! lock as that removal, so no open request is ever left unchecked.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use allot_bus_schemas::{Query, Refusal, Site, Visit, question};
use allot_client::Client;
use tokio::{sync::watch, time::sleep};

use super::credential::Credential;
use crate::{Gateway, lock, now_ms};

/// This bounds how long a client is still served after its access has been revoked.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);

/// While the projections service is down, clients that it had admitted are served for this long.
const OUTAGE_GRACE_MS: i64 = 10 * 60_000;

/// An entry is kept for at least this long after the last request that used it began.
const IDLE_TIMEOUT_MS: i64 = 15_000;

/// Each entry costs a task, and a query in every [`RECHECK_INTERVAL`].
const MAX_ENTRIES: usize = 4_096;

#[derive(Default)]
pub struct AccessCache {
    entries: Mutex<HashMap<CacheKey, Entry>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct CacheKey {
    cluster: String,
    visit: Visit,
    /// The token, or the login and expiry that the cookie states. It is empty for an anonymous
    /// client.
    credential: String,
}

struct Entry {
    /// Each open request holds a receiver of this.
    verdict: watch::Sender<Verdict>,
    last_used_at_ms: i64,
}

enum Verdict {
    Pending,
    Allowed(Site),
    Refused(Refusal),
}

/// One request's permission to reach a workload. The access is checked again and again for as long
/// as this, or a future from [`Self::revoked`], exists.
pub struct Admission {
    /// The workload and the port.
    pub site: Site,
    verdict: watch::Receiver<Verdict>,
    /// When the token or the cookie expires.
    expires_at_ms: i64,
}

impl Admission {
    /// Completes when the client's access is revoked.
    pub fn revoked(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut verdict = self.verdict.clone();
        async move {
            // An error means that nothing checks the access any more, which counts as revoked.
            verdict.wait_for(|verdict| matches!(verdict, Verdict::Refused(_))).await.ok();
        }
    }

    /// Completes when the credential expires. A response may outlast the credential that asked for
    /// it. A WebSocket may not, because it carries new requests.
    pub async fn expired(&self) {
        while now_ms() < self.expires_at_ms {
            sleep(RECHECK_INTERVAL).await;
        }
    }
}

impl AccessCache {
    /// Removes an entry if it is idle and no request watches it. Returns whether the entry is gone.
    fn remove_if_unused(&self, key: &CacheKey) -> bool {
        let mut entries = lock(&self.entries);
        if let Some(entry) = entries.get(key) {
            let is_idle = now_ms() - entry.last_used_at_ms >= IDLE_TIMEOUT_MS;
            if !is_idle || entry.verdict.receiver_count() > 0 {
                return false;
            }
        }
        entries.remove(key);
        true
    }
}

impl Gateway {
    /// Waits for the verdict on whether the holder of `credential` may reach a workload.
    pub(super) async fn admit(
        self: &Arc<Self>,
        cluster: String,
        visit: Visit,
        credential: Credential,
    ) -> Result<Admission, Refusal> {
        let expires_at_ms = credential.expires_at_ms().unwrap_or(i64::MAX);
        if now_ms() >= expires_at_ms {
            return Err(Refusal::unauthenticated(
                "the token has expired; `allot auth get-token` gives another",
            ));
        }
        let key = CacheKey { cluster, visit, credential: credential.cache_key() };
        let mut verdict = self.watch_verdict(key, credential)?;
        let is_decided = |verdict: &Verdict| !matches!(verdict, Verdict::Pending);
        let site = match verdict.wait_for(is_decided).await.as_deref() {
            Ok(Verdict::Allowed(site)) => *site,
            Ok(Verdict::Refused(refusal)) => return Err(refusal.clone()),
            // This cannot happen, because the task gives every watcher a verdict before it ends.
            Ok(Verdict::Pending) | Err(_) => return Err(Refusal::token_required()),
        };
        Ok(Admission { site, verdict, expires_at_ms })
    }

    /// Subscribes to an entry's verdict. If there is no entry, this creates it and starts its task.
    fn watch_verdict(
        self: &Arc<Self>,
        key: CacheKey,
        credential: Credential,
    ) -> Result<watch::Receiver<Verdict>, Refusal> {
        let mut entries = lock(&self.access.entries);
        if let Some(entry) = entries.get_mut(&key) {
            entry.last_used_at_ms = now_ms();
            return Ok(entry.verdict.subscribe());
        }
        if entries.len() >= MAX_ENTRIES {
            return Err(Refusal::busy(
                "too many clients are using workloads through this gateway; try again shortly",
            ));
        }
        let (verdict, receiver) = watch::channel(Verdict::Pending);
        entries.insert(key.clone(), Entry { verdict: verdict.clone(), last_used_at_ms: now_ms() });

        let gateway = self.clone();
        tokio::spawn(async move {
            if let Err(refusal) = gateway.recheck_until_unused(&key, credential, &verdict).await {
                lock(&gateway.access.entries).remove(&key);
                verdict.send_replace(Verdict::Refused(refusal));
            }
        });
        Ok(receiver)
    }

    /// Keeps an entry's verdict fresh. This returns a refusal as soon as there is one, or `Ok` once
    /// it has removed the entry as unused.
    async fn recheck_until_unused(
        &self,
        key: &CacheKey,
        credential: Credential,
        verdict: &watch::Sender<Verdict>,
    ) -> Result<(), Refusal> {
        let login = self.verified_login(credential).await?;
        let query = Query {
            question: Some(question::Kind::Visit(Visit { login, ..key.visit.clone() }).into()),
            cluster: key.cluster.clone(),
            ..Query::default()
        };
        // A client that has never been admitted gets no grace.
        let mut grace_ends_at_ms = 0;
        while !self.access.remove_if_unused(key) {
            match self.client.query(&query).await {
                Ok(answer) => {
                    verdict.send_replace(Verdict::Allowed(answer.site.unwrap_or_default()));
                    grace_ends_at_ms = now_ms() + OUTAGE_GRACE_MS;
                }
                Err(refusal) if refusal.is_transient() && now_ms() < grace_ends_at_ms => {}
                Err(refusal) => return Err(refusal),
            }
            sleep(RECHECK_INTERVAL).await;
        }
        Ok(())
    }

    /// Returns the login (the user's public key on the bus) that a credential proves, which is
    /// empty for an anonymous client.
    async fn verified_login(&self, credential: Credential) -> Result<String, Refusal> {
        match credential {
            Credential::Anonymous => Ok(String::new()),
            Credential::Cookie(claim) => Ok(claim.login),
            Credential::Token(config) => {
                // The bus checks a token's signature when a client connects with it.
                let _permit = self.authentication_permits.token_checks.acquire().await;
                Ok(Client::connect(*config).await?.login().to_owned())
            }
        }
    }
}
