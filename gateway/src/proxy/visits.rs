//! Who may visit what. Each verdict is kept while it is used, and asked for again all the while, beside the requests.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicI64, Ordering},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use allot_bus_schemas::{Query, Refusal, Site, Visit, question};
use allot_client::{Client, Config};
use tokio::{sync::watch, time::sleep};

use crate::{Gateway, lock};

/// So long may a visitor outlast their access.
const ASK_EVERY: Duration = Duration::from_secs(2);

/// While the projections do not answer, those who were let in go on for this long.
const OUTAGE_MS: i64 = 10 * 60_000;
const KEPT_UNUSED_MS: i64 = 15_000;
const MAX_KEPT: usize = 4_096;

pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

pub enum Proof {
    None,
    /// The bus has yet to check it.
    Token(Box<Config>),
    /// The login, and until when.
    Cookie(String, i64),
}

/// The cluster, the visit, and the token or the cookie's claim.
type Key = (String, Visit, String);

#[derive(Default)]
pub struct Visits(Mutex<HashMap<Key, Arc<Entry>>>);

#[derive(Default)]
struct Entry {
    verdict: watch::Sender<Option<Result<Site, Refusal>>>,
    used_at: AtomicI64,
}

pub struct Admission {
    pub site: Site,
    entry: Arc<Entry>,
    /// When the token or the cookie expires.
    until: i64,
}

impl Admission {
    /// Completes when the visitor's access is taken away. Until it is dropped, that goes on being checked.
    pub fn revoked(&self) -> impl Future<Output = ()> + Send + use<> {
        let entry = self.entry.clone();
        async move {
            entry
                .verdict
                .subscribe()
                .wait_for(|verdict| matches!(verdict, Some(Err(_))))
                .await
                .ok();
        }
    }

    /// A reply may outlast the token that asked for it, but a WebSocket carries new requests and so may not.
    pub async fn expired(&self) {
        while now() < self.until {
            sleep(ASK_EVERY).await;
        }
    }
}

impl Gateway {
    pub(super) async fn admit(
        self: &Arc<Self>,
        cluster: String,
        visit: Visit,
        proof: Proof,
    ) -> Result<Admission, Refusal> {
        let (claim, until) = match &proof {
            Proof::None => (String::new(), i64::MAX),
            Proof::Token(config) => {
                (config.jwt.clone().unwrap_or_default(), config.expires_at.unwrap_or(i64::MAX))
            }
            Proof::Cookie(login, until) => (format!("{login} {until}"), *until),
        };
        if now() >= until {
            return Err(Refusal::unauthenticated(
                "the token has expired; `allot auth get-token` gives another",
            ));
        }
        let entry = {
            let (mut kept, key) = (lock(&self.visits.0), (cluster, visit, claim));
            match kept.get(&key) {
                Some(entry) => entry.clone(),
                None if kept.len() >= MAX_KEPT => {
                    return Err(Refusal::busy(
                        "the gateway has too many visitors; try again shortly",
                    ));
                }
                None => {
                    let entry = kept.entry(key.clone()).or_default().clone();
                    tokio::spawn(self.clone().keep_asking(key, proof, entry.clone()));
                    entry
                }
            }
        };
        entry.used_at.store(now(), Ordering::Relaxed);
        let verdict = entry
            .verdict
            .subscribe()
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|verdict| verdict.clone());
        verdict.unwrap_or_else(|| Err(Refusal::wants_token())).map(|site| Admission {
            site,
            entry,
            until,
        })
    }

    async fn keep_asking(self: Arc<Self>, key: Key, proof: Proof, entry: Arc<Entry>) {
        let outcome = self.ask_until_unused(&key, proof, &entry).await;
        lock(&self.visits.0).remove(&key);
        if let Err(refusal) = outcome {
            entry.verdict.send_replace(Some(Err(refusal)));
        }
    }

    async fn ask_until_unused(
        &self,
        (cluster, visit, _): &Key,
        proof: Proof,
        entry: &Arc<Entry>,
    ) -> Result<(), Refusal> {
        let login = match proof {
            Proof::None => String::new(),
            Proof::Cookie(login, _) => login,
            Proof::Token(config) => {
                let _permit = self.token_checks.acquire().await;
                Client::connect(*config).await?.login().to_owned()
            }
        };
        let question = Some(question::Kind::Visit(Visit { login, ..visit.clone() }).into());
        let (query, mut answered_at) =
            (Query { question, cluster: cluster.clone(), ..Query::default() }, 0);
        // The map has one reference, and this task another.
        while Arc::strong_count(entry) > 2
            || now() - entry.used_at.load(Ordering::Relaxed) < KEPT_UNUSED_MS
        {
            match self.client.query(&query).await {
                Ok(answer) => {
                    entry.verdict.send_replace(Some(Ok(answer.site.unwrap_or_default())));
                    answered_at = now();
                }
                Err(refusal) if refusal.is_transient() && now() - answered_at < OUTAGE_MS => {}
                Err(refusal) => return Err(refusal),
            }
            sleep(ASK_EVERY).await;
        }
        Ok(())
    }
}
