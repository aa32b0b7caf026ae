//! Reading commits in order, across any outage of the bus.

use std::time::Duration;

use allot_bus_schemas::{Refusal, limits::MIB};
use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, pull};
use futures_util::{FutureExt, StreamExt, future::BoxFuture};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{Damage, HASH_HEADER, Log, Stored};

/// A consumer dies with its server and says nothing, so after this much silence the stream's head is checked.
const QUIET: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_millis(100);
const POLL_EVERY: Duration = Duration::from_millis(25);
const PREFETCH_BYTES: usize = 4 * MIB;

/// How long the server keeps the consumer of a reader that has gone.
const ABANDONED_AFTER: Duration = Duration::from_secs(10);

/// How long to wait for a commit that is known to exist.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Reader {
    log: Log,
    wanted: u64,
    source: Source,
    /// The consumer has delivered nothing yet, so a gap is the log's and not a lost delivery.
    fresh: bool,
    quiet_until: Instant,
}

enum Source {
    Opening(BoxFuture<'static, pull::Stream>),
    Open(Box<pull::Stream>),
}

impl Reader {
    pub(super) fn new(log: Log, wanted: u64) -> Self {
        let source = Source::Opening(subscribe(log.clone(), wanted).boxed());
        Self { log, wanted, source, fresh: true, quiet_until: Instant::now() }
    }

    /// Waits for the next commit for as long as it takes. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Stored, Damage> {
        loop {
            let messages = match &mut self.source {
                Source::Open(messages) => messages,
                // The bus may go on giving new consumers to a server that has died, so commits are fetched meanwhile.
                Source::Opening(opening) => tokio::select! {
                    biased;
                    messages = opening => {
                        (self.source, self.fresh) = (Source::Open(messages.into()), true);
                        self.quiet_until = Instant::now() + QUIET;
                        continue;
                    }
                    stored = poll(&self.log, self.wanted) => {
                        self.wanted += 1;
                        return Ok(stored);
                    }
                },
            };
            match timeout_at(self.quiet_until, messages.next()).await {
                Ok(Some(Ok(message))) => {
                    let position = message.info().map_or(0, |info| info.stream_sequence);
                    self.quiet_until = Instant::now() + QUIET;
                    if position < self.wanted {
                        self.fresh = false;
                    } else if position == self.wanted {
                        (self.wanted, self.fresh) = (position + 1, false);
                        let stated_hash =
                            message.headers.as_ref().and_then(|all| all.get(HASH_HEADER)).map(ToString::to_string);
                        return Ok(Stored { position, bytes: message.message.payload, stated_hash });
                    } else if self.fresh {
                        return Err(Damage::Missing(self.wanted));
                    } else {
                        self.reopen();
                    }
                }
                Ok(Some(Err(_)) | None) => self.reopen(),
                Err(_) => self.check_head().await?,
            }
        }
    }

    /// For a commit that is known to exist.
    pub async fn next_soon(&mut self) -> Result<Stored, Refusal> {
        let position = self.wanted;
        let late = |_| super::unreachable(format!("commit {position} did not arrive"));
        Ok(timeout(PATIENCE, self.next()).await.map_err(late)??)
    }

    async fn check_head(&mut self) -> Result<(), Damage> {
        match self.log.head().await {
            Ok(head) if head + 1 == self.wanted => self.quiet_until = Instant::now() + QUIET,
            // A replica that has just taken over may lag for a moment, so the commit itself is asked for.
            Ok(head) if head + 1 < self.wanted && self.log.commit_at(self.wanted - 1).await == Ok(None) => {
                return Err(Damage::Missing(head + 1));
            }
            // The server passes over a message whose checksum is wrong, and after the last there is no gap to show it.
            Ok(head) if head >= self.wanted && self.fresh && self.log.commit_at(self.wanted).await == Ok(None) => {
                return Err(Damage::Missing(self.wanted));
            }
            _ => self.reopen(),
        }
        Ok(())
    }

    fn reopen(&mut self) {
        self.source = Source::Opening(subscribe(self.log.clone(), self.wanted).boxed());
    }
}

async fn poll(log: &Log, position: u64) -> Stored {
    loop {
        if let Ok(Some(stored)) = log.stored_at(position).await {
            return stored;
        }
        sleep(POLL_EVERY).await;
    }
}

async fn subscribe(log: Log, start_sequence: u64) -> pull::Stream {
    let config = pull::Config {
        deliver_policy: DeliverPolicy::ByStartSequence { start_sequence },
        ack_policy: AckPolicy::None,
        inactive_threshold: ABANDONED_AFTER,
        memory_storage: true,
        num_replicas: 1,
        ..pull::Config::default()
    };
    loop {
        if let Ok(consumer) = log.stream.create_consumer(config.clone()).await
            && let Ok(messages) =
                consumer.stream().max_messages_per_batch(2_000).max_bytes_per_batch(PREFETCH_BYTES).messages().await
        {
            return messages;
        }
        sleep(RETRY_DELAY).await;
    }
}
