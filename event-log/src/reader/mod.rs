//! Reading commits in order, across any outage of the bus and around any damaged replica.
//!
//! [`Sequencer`] makes the decisions, and this module does the I/O.

pub mod sequencer;

use std::time::Duration;

use allot_bus::retry;
use allot_bus_schemas::Refusal;
use async_nats::jetstream::consumer::pull;
use futures_util::{FutureExt, StreamExt, future::BoxFuture};
use sequencer::{OnDelivery, OnSilence, SILENCE_TIMEOUT, Sequencer};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{Damage, Log, Stored, stream::unreachable};

/// The pause between attempts to open a consumer.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// While there is no consumer, the next commit is asked for at this interval.
const POLL_EVERY: Duration = Duration::from_millis(25);

/// After this many consumers on damaged replicas, one is used anyway, since all may be damaged.
const MAX_DAMAGED_CONSUMERS: usize = 8;

/// How long to wait for a commit that is known to exist.
const KNOWN_COMMIT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Reader {
    log: Log,
    sequencer: Sequencer,
    source: Source,
    /// When to ask for the log's last position, if the consumer is still silent by then.
    checks_head_at: Instant,
}

enum Source {
    Opening(BoxFuture<'static, pull::Stream>),
    Open(Box<pull::Stream>),
    /// The consumer's replica lacks the next commit, and the others are being asked for it.
    Comparing(BoxFuture<'static, Option<Stored>>),
}

impl Reader {
    pub(crate) fn new(log: Log, after_position: u64) -> Self {
        let sequencer = Sequencer::new(after_position, log.replicas);
        let source = Source::Opening(subscribe(log.clone(), sequencer.wanted()).boxed());
        Self { log, sequencer, source, checks_head_at: Instant::now() }
    }

    /// Waits for the next commit for as long as it takes. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Stored, Damage> {
        loop {
            let wanted = self.sequencer.wanted();
            let messages = match &mut self.source {
                Source::Open(messages) => messages,
                Source::Comparing(comparing) => {
                    let found = comparing.await;
                    if found.is_some() {
                        self.sequencer.fetched();
                    }
                    self.reopen();
                    return found.ok_or(Damage::Missing(wanted));
                }
                // The bus may keep placing new consumers on a server that has died. So commits are
                // fetched one by one until a consumer is open.
                Source::Opening(opening) => tokio::select! {
                    biased;
                    messages = opening => {
                        self.source = Source::Open(messages.into());
                        self.sequencer.consumer_opened();
                        self.postpone_head_check();
                        continue;
                    }
                    stored = poll(&self.log, &self.sequencer) => {
                        self.sequencer.fetched();
                        return Ok(stored);
                    }
                },
            };
            let message = match timeout_at(self.checks_head_at, messages.next()).await {
                Ok(Some(Ok(message))) => message,
                Ok(Some(Err(_)) | None) => {
                    self.reopen();
                    continue;
                }
                Err(_) => {
                    self.check_head().await?;
                    continue;
                }
            };
            self.postpone_head_check();
            // A message without its metadata is taken for position 0, and so is skipped.
            let delivery_number = message.info().map_or(0, |info| info.consumer_sequence);
            let stored = Stored::from(message);
            match self.sequencer.on_delivery(&stored, delivery_number) {
                OnDelivery::Accept => return Ok(stored),
                OnDelivery::Skip => {}
                OnDelivery::Reopen => self.reopen(),
                OnDelivery::AskOtherReplicas => {
                    self.source = Source::Comparing(compare(self.log.clone(), wanted).boxed());
                }
                OnDelivery::Missing => return Err(Damage::Missing(wanted)),
            }
        }
    }

    /// Waits a few seconds for a commit that is known to exist.
    pub async fn next_soon(&mut self) -> Result<Stored, Refusal> {
        let position = self.sequencer.wanted();
        match timeout(KNOWN_COMMIT_TIMEOUT, self.next()).await {
            Ok(stored) => Ok(stored?),
            Err(_) => Err(unreachable(format!("commit {position} did not arrive"))),
        }
    }

    async fn check_head(&mut self) -> Result<(), Damage> {
        let head = self.log.head().await.ok();
        match self.sequencer.on_silence(head) {
            OnSilence::Wait => self.postpone_head_check(),
            OnSilence::Reopen => self.reopen(),
            OnSilence::Probe { position, missing } => {
                if self.log.commit_at(position).await == Ok(None) {
                    return Err(Damage::Missing(missing));
                }
                self.reopen();
            }
        }
        Ok(())
    }

    fn postpone_head_check(&mut self) {
        self.checks_head_at = Instant::now() + SILENCE_TIMEOUT;
    }

    fn reopen(&mut self) {
        self.source = Source::Opening(subscribe(self.log.clone(), self.sequencer.wanted()).boxed());
    }
}

/// Asks the stream's leader for the next commit until it has a usable copy.
async fn poll(log: &Log, sequencer: &Sequencer) -> Stored {
    loop {
        if let Ok(Some(stored)) = log.leaders_copy(sequencer.wanted()).await
            && sequencer.is_best_copy(&stored)
        {
            return stored;
        }
        sleep(POLL_EVERY).await;
    }
}

/// Returns the best copy that any replica has. It waits while a replica that may have one is down.
async fn compare(log: Log, position: u64) -> Option<Stored> {
    loop {
        match log.compare_replicas(position).await {
            Ok(best) => return best,
            Err(_) => retry::pause(SILENCE_TIMEOUT).await,
        }
    }
}

/// Opens a consumer at the position, on a replica that is not known to be damaged if possible.
async fn subscribe(log: Log, position: u64) -> pull::Stream {
    let mut damaged_consumers = 0;
    loop {
        if let Ok(cursor) = log.cursor_at(position).await {
            if log.is_damaged(&cursor.server) && damaged_consumers < MAX_DAMAGED_CONSUMERS {
                damaged_consumers += 1;
                continue;
            }
            if let Ok(messages) = cursor.messages().await {
                return messages;
            }
        }
        retry::pause(RETRY_DELAY).await;
    }
}
