//! Reading around a replica whose copy of the log is damaged, and warning about that replica.
//!
//! NATS neither repairs nor reports a stored message that fails its checksum. It skips the message.
//! So a gap says something only about the server that was read, and the log is damaged only if
//! every replica lacks the commit.
//!
//! NATS has no way to read from a chosen server. It does place each consumer on a random replica,
//! and says which. So to reach a server, consumers are made until one lands there. The spare ones
//! expire by themselves.

use std::{collections::BTreeMap, time::Duration};

use allot_bus_schemas::{Refusal, limits::MIB};
use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, PullConsumer, pull};
use futures_util::{StreamExt, future::join_all};
use tokio::{sync::watch, time::timeout};

use crate::{Log, Stored, stream::unreachable};

/// The most consumers that are created in order to reach one server. With five replicas, the chance
/// that none of them lands on that server is about 1 in 7,500.
const MAX_PLACEMENTS: usize = 40;

/// A consumer may be given to a server that has died, and then no answer comes.
const REPLICA_TIMEOUT: Duration = Duration::from_secs(1);

/// How long the server keeps the consumer of a reader that has gone.
const ABANDONED_AFTER: Duration = Duration::from_secs(10);

/// A consumer prefetches four of the largest commits, or enough small ones that the reader never
/// waits for a round trip.
const PREFETCH_BYTES: usize = 4 * MIB;
const PREFETCH_COMMITS: usize = 2_000;

/// Maps each damaged server's name to the first position at which its copy was found bad.
pub type DamagedReplicas = BTreeMap<String, u64>;

/// A consumer, and the server that it reads from.
pub(crate) struct Cursor {
    pub server: String,
    consumer: PullConsumer,
}

impl Cursor {
    pub async fn messages(&self) -> Result<pull::Stream, Refusal> {
        let batches = self.consumer.stream().max_messages_per_batch(PREFETCH_COMMITS);
        batches.max_bytes_per_batch(PREFETCH_BYTES).messages().await.map_err(unreachable)
    }

    /// Returns this server's copy of the commit at which the cursor starts, if it has one.
    async fn first(&self, position: u64) -> Result<Option<Stored>, Refusal> {
        let fetch = async {
            let mut batch =
                self.consumer.fetch().max_messages(1).messages().await.map_err(unreachable)?;
            batch.next().await.transpose().map_err(unreachable)
        };
        let message = timeout(REPLICA_TIMEOUT, fetch).await.map_err(unreachable)??;
        Ok(message.map(Stored::from).filter(|stored| stored.position == position))
    }
}

impl Log {
    /// Opens a cursor on whichever replica the bus chooses.
    pub(crate) async fn cursor_at(&self, start_sequence: u64) -> Result<Cursor, Refusal> {
        let config = pull::Config {
            deliver_policy: DeliverPolicy::ByStartSequence { start_sequence },
            ack_policy: AckPolicy::None,
            inactive_threshold: ABANDONED_AFTER,
            memory_storage: true,
            num_replicas: 1,
            ..pull::Config::default()
        };
        let consumer = self.stream.create_consumer(config).await.map_err(unreachable)?;
        let server =
            consumer.cached_info().cluster.as_ref().and_then(|cluster| cluster.leader.clone());
        Ok(Cursor { server: server.unwrap_or_default(), consumer })
    }

    async fn cursor_on(&self, server: &str, position: u64) -> Result<Cursor, Refusal> {
        for _ in 0..MAX_PLACEMENTS {
            if let Ok(Ok(cursor)) = timeout(REPLICA_TIMEOUT, self.cursor_at(position)).await
                && cursor.server == server
            {
                return Ok(cursor);
            }
        }
        Err(unreachable(format!("{server} does not answer")))
    }

    /// Returns the servers that should have every commit, which excludes any that is catching up.
    async fn current_replicas(&self) -> Result<Vec<String>, Refusal> {
        let cluster = self.info().await?.cluster.unwrap_or_default();
        let followers =
            cluster.replicas.into_iter().filter(|peer| peer.current && crate::stream::is_up(peer));
        Ok(cluster.leader.into_iter().chain(followers.map(|peer| peer.name)).collect())
    }

    /// Asks every replica for a commit that the log should have, and notes which of them lack it.
    ///
    /// Returns an intact copy if any replica has one. It returns an altered copy or `None` only if
    /// every replica answered, and otherwise fails.
    pub(crate) async fn compare_replicas(&self, position: u64) -> Result<Option<Stored>, Refusal> {
        let ask = async |server: String| {
            let copy = self.cursor_on(&server, position).await.ok()?.first(position).await.ok()?;
            Some((server, copy))
        };
        let answers = join_all(self.current_replicas().await?.into_iter().map(ask)).await;
        let (intact, bad): (Vec<_>, Vec<_>) = answers
            .into_iter()
            .flatten()
            .partition(|(_, copy)| copy.as_ref().is_some_and(Stored::is_intact));
        if intact.is_empty() && bad.len() < self.replicas {
            return Err(unreachable(format!(
                "no server that answers has commit {position} intact"
            )));
        }
        if intact.is_empty() {
            return Ok(bad.into_iter().find_map(|(_, copy)| copy));
        }

        self.damaged.send_if_modified(|damaged| {
            let before = damaged.clone();
            damaged.retain(|name, found_at| {
                *found_at != position || intact.iter().all(|(server, _)| server != name)
            });
            for (server, _) in bad {
                damaged
                    .entry(server)
                    .and_modify(|found_at| *found_at = position.min(*found_at))
                    .or_insert(position);
            }
            *damaged != before
        });
        Ok(intact.into_iter().find_map(|(_, copy)| copy))
    }

    /// Reads the whole copy of each replica that is up and whose server's name `is_wanted` accepts,
    /// to find damage before anybody needs those commits.
    pub async fn scrub(&self, is_wanted: impl Fn(&str) -> bool) -> Result<(), Refusal> {
        if self.replicas == 1 {
            return Ok(());
        }
        let _permit = self.scrubbing.lock().await;
        let head = self.head().await?;
        let servers = self.current_replicas().await?;
        let wanted = servers.iter().filter(|server| is_wanted(server));
        join_all(wanted.map(|server| self.scrub_replica(server, head))).await.into_iter().collect()
    }

    async fn scrub_replica(&self, server: &str, head: u64) -> Result<(), Refusal> {
        let mut next = 1;
        while next <= head && !self.is_damaged(server) {
            let mut messages = self.cursor_on(server, next).await?.messages().await?;
            while let Ok(Some(Ok(message))) = timeout(REPLICA_TIMEOUT, messages.next()).await {
                let stored = Stored::from(message);
                if stored.position != next || !stored.is_intact() {
                    break;
                }
                if next == head {
                    return Ok(());
                }
                next += 1;
            }
            self.compare_replicas(next).await?;
            next += 1;
        }
        Ok(())
    }

    /// Forgets each damaged replica that has been mended.
    pub(crate) async fn recheck_damaged_replicas(&self) {
        let damaged = self.damaged.borrow().clone();
        for position in damaged.into_values() {
            // A replica that cannot be asked stays suspect until the next time.
            self.compare_replicas(position).await.ok();
        }
    }

    pub(crate) fn is_damaged(&self, server: &str) -> bool {
        self.damaged.borrow().contains_key(server)
    }

    pub(crate) fn watch_damaged_replicas(&self) -> watch::Receiver<DamagedReplicas> {
        self.damaged.subscribe()
    }

    /// Returns a warning for each replica that this process has found damaged.
    pub fn replica_warnings(&self) -> Vec<String> {
        let damaged = self.damaged.borrow();
        // An emptied replica copies the log from the leader, with whatever the leader lacks.
        let remedy = match damaged.len() {
            1 => {
                "stop that server, empty its store, and start it again. It then copies the log \
                 from the others"
            }
            _ => {
                "as others are damaged too, take a backup now, which reads around them all, and \
                 restore it"
            }
        };
        let warning = |(server, position)| {
            format!(
                "the replica on {server} is damaged at position {position}, and the others are \
                 read instead; {remedy}"
            )
        };
        damaged.iter().map(warning).collect()
    }
}
