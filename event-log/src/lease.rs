//! The lease that says which control service should try to write.
//!
//! The lease is one key in an in-memory NATS key-value bucket, which expires unless its holder
//! renews it. Standbys poll for it. Safety does not depend on the lease: if two services both
//! believe that they hold it, the log lets only one of them append. The lease only keeps them from
//! taking the log from each other all the time.

use std::time::Duration;

use anyhow::Context;
use async_nats::jetstream::{kv, stream::StorageType};
use bytes::Bytes;

use crate::Log;

const BUCKET: &str = "allot-lease";
const KEY: &str = "writer";

/// A standby takes over this long after the last renewal. It spans three renewals.
pub const LIFETIME: Duration = Duration::from_millis(1_500);
pub const RENEW_EVERY: Duration = Duration::from_millis(400);

/// Expiry sends no event, so standbys poll.
pub const POLL_EVERY: Duration = Duration::from_millis(200);

/// A few failures in a row are normal: two standbys may claim at once, or the servers may be
/// electing a leader.
const FAILURES_BEFORE_WARNING: u64 = 4;

/// On a replicated bus the bucket is recreated only after this many failures. Recreating it has to
/// wait for the leader of the whole NATS cluster, whose election may take longer than the bucket's.
const FAILURES_BEFORE_RECREATING: u64 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LeaseStatus {
    Held,
    HeldByAnother,
    /// The bus did not answer.
    Unknown,
}

#[derive(Clone)]
pub struct Lease {
    log: Log,
    store: Option<kv::Store>,
    name: String,
    holder: Bytes,
    /// A service that has just restarted may take over its previous process's lease at once.
    may_inherit: bool,
    /// How many claims have failed since the last one that succeeded.
    failures: u64,
}

impl Lease {
    pub fn new(log: Log, name: &str) -> Self {
        let holder = format!("{name} {}", std::process::id()).into();
        Self { log, store: None, name: name.to_owned(), holder, may_inherit: true, failures: 0 }
    }

    /// Takes the lease if it is free, and renews it if it is ours.
    pub async fn claim(&mut self) -> LeaseStatus {
        match self.try_claim().await {
            Ok(status) => {
                self.failures = 0;
                status
            }
            Err(error) => {
                self.failures += 1;
                // The bucket is in memory, so with only one server a restart may have lost it.
                if self.log.replicas == 1
                    || self.failures.is_multiple_of(FAILURES_BEFORE_RECREATING)
                {
                    self.store = None;
                }
                if self.failures >= FAILURES_BEFORE_WARNING && self.failures.is_power_of_two() {
                    tracing::warn!("the writer's lease cannot be claimed: {error:#}");
                }
                LeaseStatus::Unknown
            }
        }
    }

    async fn try_claim(&mut self) -> anyhow::Result<LeaseStatus> {
        if self.store.is_none() {
            let config = kv::Config {
                bucket: BUCKET.into(),
                max_age: LIFETIME,
                storage: StorageType::Memory,
                num_replicas: self.log.replicas,
                ..kv::Config::default()
            };
            self.store = Some(self.log.jetstream.create_key_value(config).await?);
        }
        let store = self.store.as_ref().context("there is no bucket")?;
        let current = store.entry(KEY).await?;
        let may_inherit = std::mem::take(&mut self.may_inherit);
        let inherited = |entry: &kv::Entry| {
            may_inherit && entry.value.starts_with(format!("{} ", self.name).as_bytes())
        };
        if current.as_ref().is_some_and(|entry| entry.value != self.holder && !inherited(entry)) {
            return Ok(LeaseStatus::HeldByAnother);
        }
        store.update(KEY, self.holder.clone(), current.map_or(0, |entry| entry.revision)).await?;
        Ok(LeaseStatus::Held)
    }
}
