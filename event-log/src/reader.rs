//! Reading commits in order, across any outage of the bus, and around any replica that is damaged.

use std::time::Duration;

use allot_bus_schemas::Refusal;
use async_nats::jetstream::consumer::pull;
use futures_util::{FutureExt, StreamExt, future::BoxFuture};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{Damage, Log, Stored};

/// A consumer dies with its server and says nothing, so after this much silence the stream's head is checked.
const QUIET: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_millis(100);
const POLL_EVERY: Duration = Duration::from_millis(25);

/// After this many consumers on damaged replicas, one is used all the same: each may be damaged somewhere.
const MAX_DAMAGED_CURSORS: usize = 8;

/// How long to wait for a commit that is known to exist.
const TIMEOUT: Duration = Duration::from_secs(5);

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
    /// The consumer's replica lacks the wanted commit, and the others are being asked for it.
    Comparing(BoxFuture<'static, Option<Stored>>),
}

impl Reader {
    pub(crate) fn new(log: Log, wanted: u64) -> Self {
        let source = Source::Opening(subscribe(log.clone(), wanted).boxed());
        Self { log, wanted, source, fresh: true, quiet_until: Instant::now() }
    }

    /// Waits for the next commit for as long as it takes. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Stored, Damage> {
        loop {
            let messages = match &mut self.source {
                Source::Open(messages) => messages,
                Source::Comparing(comparing) => {
                    let found = comparing.await.ok_or(Damage::Missing(self.wanted));
                    self.wanted += u64::from(found.is_ok());
                    self.reopen();
                    return found;
                }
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
                    self.quiet_until = Instant::now() + QUIET;
                    let stored = Stored::from(message);
                    if stored.position < self.wanted {
                        self.fresh = false;
                    } else if stored.position == self.wanted && is_best_copy(&self.log, &stored) {
                        self.wanted += 1;
                        self.fresh = false;
                        return Ok(stored);
                    } else if !self.fresh {
                        self.reopen();
                    } else if self.log.replicas > 1 {
                        self.source =
                            Source::Comparing(compare(self.log.clone(), self.wanted).boxed());
                    } else {
                        return Err(Damage::Missing(self.wanted));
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
        let late = |_| crate::stream::unreachable(format!("commit {position} did not arrive"));
        Ok(timeout(TIMEOUT, self.next()).await.map_err(late)??)
    }

    async fn check_head(&mut self) -> Result<(), Damage> {
        match self.log.head().await {
            Ok(head) if head + 1 == self.wanted => self.quiet_until = Instant::now() + QUIET,
            // A replica that has just taken over may lag for a moment, so the commit itself is asked for.
            Ok(head)
                if head + 1 < self.wanted
                    && self.log.commit_at(self.wanted - 1).await == Ok(None) =>
            {
                return Err(Damage::Missing(head + 1));
            }
            // The server passes over a message whose checksum is wrong, and after the last there is no gap to show it.
            Ok(head)
                if head >= self.wanted
                    && self.fresh
                    && self.log.commit_at(self.wanted).await == Ok(None) =>
            {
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

/// A lone server's copy is the best that there is, whatever it is like.
fn is_best_copy(log: &Log, stored: &Stored) -> bool {
    log.replicas == 1 || stored.is_intact()
}

async fn poll(log: &Log, position: u64) -> Stored {
    loop {
        if let Ok(Some(stored)) = log.leaders_copy(position).await
            && is_best_copy(log, &stored)
        {
            return stored;
        }
        sleep(POLL_EVERY).await;
    }
}

/// Waits while a replica that may have the commit is down.
async fn compare(log: Log, position: u64) -> Option<Stored> {
    loop {
        match log.compare_replicas(position).await {
            Ok(best) => return best,
            Err(_) => sleep(QUIET).await,
        }
    }
}

async fn subscribe(log: Log, position: u64) -> pull::Stream {
    let mut passed_over = 0;
    loop {
        if let Ok(cursor) = log.cursor_at(position).await {
            if log.is_damaged(&cursor.server) && passed_over < MAX_DAMAGED_CURSORS {
                passed_over += 1;
                continue;
            }
            if let Ok(messages) = cursor.messages().await {
                return messages;
            }
        }
        sleep(RETRY_DELAY).await;
    }
}
