//! The JetStream stream that holds the log.

use std::{sync::Arc, time::Duration};

use allot_bus::service::Bus;
use allot_bus_schemas::Refusal;
use anyhow::{Context, ensure};
use async_nats::jetstream::{
    self, ErrorCode,
    context::{GetStreamError, GetStreamErrorKind},
    stream::{
        Config, DiscardPolicy, Info, PeerInfo, RawMessageErrorKind, RetentionPolicy, StorageType,
        Stream,
    },
};
use bytes::Bytes;
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep, timeout},
};

use crate::{Reader, Stored, hash, replicas::DamagedReplicas};

pub const STREAM: &str = "ALLOT";
pub const SUBJECT: &str = "allot.log";

/// The header that carries the commit's hash, so that damage shows at once, even in the last
/// commit.
pub const HASH_HEADER: &str = "Allot-Sha256";

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(200);

/// Servers that have just started take a while to find each other and to elect their leaders.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(60);

/// A follower that has been silent this long counts as down. The stream's leader hears from each
/// follower every second, and no follower calls an election within 4 s of hearing from the leader.
const PEER_SILENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Log {
    pub jetstream: jetstream::Context,
    /// Each of Allot's streams and buckets is kept on this many servers.
    pub replicas: usize,
    pub(crate) stream: Stream<()>,
    /// Held by whoever is repeating a request. See [`Self::request_with_retries`].
    asking_again: Arc<Mutex<()>>,
    /// Held while [`Self::scrub`] reads the replicas in full, so that two scrubs do not overlap.
    pub(crate) scrubbing: Arc<Mutex<()>>,
    pub(crate) damaged: watch::Sender<DamagedReplicas>,
}

impl Log {
    pub async fn open(bus: &Bus) -> anyhow::Result<Self> {
        let jetstream =
            jetstream::ContextBuilder::new().timeout(REQUEST_TIMEOUT).build(bus.internal.clone());
        let stream = jetstream.get_stream_no_info(STREAM).await?;
        Ok(Self {
            jetstream,
            replicas: bus.replicas,
            stream,
            asking_again: Arc::default(),
            scrubbing: Arc::default(),
            damaged: watch::Sender::default(),
        })
    }

    /// Creates the stream if there is none, and makes sure that nobody has set it to drop commits.
    pub async fn ensure(&self) -> anyhow::Result<()> {
        let wanted = Config {
            name: STREAM.into(),
            subjects: vec![SUBJECT.into()],
            storage: StorageType::File,
            discard: DiscardPolicy::New,
            deny_delete: true,
            deny_purge: true,
            num_replicas: self.replicas,
            ..Config::default()
        };
        let mut deadline = Instant::now();
        if self.replicas > 1 {
            deadline += ELECTION_TIMEOUT;
        }
        let stream = loop {
            let attempt = async {
                let stream = self.jetstream.get_or_create_stream(wanted.clone()).await?;
                // This succeeds only once the stream has a leader.
                self.head().await?;
                anyhow::Ok(stream)
            };
            match attempt.await {
                Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(100)).await,
                outcome => {
                    break outcome.context(
                        "cannot create the log's stream; check that the servers are up, and reach \
                         each other",
                    )?;
                }
            }
        };
        let config = &stream.cached_info().config;
        let unlimited = [config.max_messages, config.max_bytes, config.max_messages_per_subject]
            .iter()
            .all(|limit| *limit <= 0);
        ensure!(
            unlimited
                && config.max_age.is_zero()
                && config.storage == StorageType::File
                && config.retention == RetentionPolicy::Limits,
            "the stream {STREAM} is set to drop messages; give it file storage, the `limits` \
             policy and no limits"
        );
        ensure!(
            config.num_replicas >= self.replicas,
            "the stream {STREAM} has {} replicas, and the configuration asks for {}; restore a \
             backup on the new bus",
            config.num_replicas,
            self.replicas
        );
        Ok(())
    }

    /// Returns the position of the last commit, and the stream's servers that are up, leader first.
    ///
    /// A server that is cut off from the others goes on answering with its own last position, which
    /// may be stale. So this fails unless a majority of the servers is up.
    pub async fn head_and_servers(&self) -> Result<(u64, Vec<String>), Refusal> {
        let info = self.info().await?;
        let cluster = info.cluster.unwrap_or_default();
        let followers = cluster.replicas.into_iter().filter(is_up);
        let servers: Vec<_> = match cluster.leader.filter(|name| !name.is_empty()) {
            Some(leader) => {
                std::iter::once(leader).chain(followers.map(|peer| peer.name)).collect()
            }
            None => Vec::new(),
        };
        if info.config.num_replicas > 1 && servers.len() <= info.config.num_replicas / 2 {
            return Err(unreachable("this server is not with a majority of them"));
        }
        Ok((info.state.last_sequence, servers))
    }

    pub async fn head(&self) -> Result<u64, Refusal> {
        Ok(self.head_and_servers().await?.0)
    }

    pub(crate) async fn info(&self) -> Result<Info, Refusal> {
        self.request_with_retries(|| self.stream.get_info()).await.map_err(unreachable)
    }

    /// Whether the bus says that there is no such stream, rather than failing to answer.
    pub(crate) async fn is_missing(&self) -> bool {
        self.jetstream.get_stream(STREAM).await.is_err_and(|error| is_stream_not_found(&error))
    }

    /// Fetches one commit from the stream's leader, since a follower may lag. The other replicas
    /// are asked only if the leader's copy is damaged.
    pub async fn commit_at(&self, position: u64) -> Result<Option<Bytes>, Refusal> {
        let mut stored = self.leaders_copy(position).await?;
        if self.replicas > 1
            && !stored.as_ref().is_some_and(Stored::is_intact)
            && position <= self.head().await?
        {
            stored = self.compare_replicas(position).await?;
        }
        Ok(stored.map(|stored| stored.bytes))
    }

    pub(crate) async fn leaders_copy(&self, position: u64) -> Result<Option<Stored>, Refusal> {
        match self.request_with_retries(|| self.stream.get_raw_message(position)).await {
            Ok(message) => {
                let stated_hash = message.headers.get(HASH_HEADER).map(ToString::to_string);
                Ok(Some(Stored { position, bytes: message.payload, stated_hash }))
            }
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
            Err(error) => Err(unreachable(error)),
        }
    }

    /// Returns whether the commit at the position has this hash.
    pub async fn holds(&self, position: u64, commit_hash: [u8; 32]) -> Result<bool, Refusal> {
        Ok(position == 0
            || self.commit_at(position).await?.is_some_and(|bytes| hash(&bytes) == commit_hash))
    }

    pub fn read_after(&self, position: u64) -> Reader {
        Reader::new(self.clone(), position)
    }

    /// Sends a request, and on a replicated stream repeats it until any attempt has an outcome.
    ///
    /// Replicas do not answer while they have no leader, and a new leader never sees earlier
    /// requests. Only one caller repeats at a time, because the NATS client keeps every unanswered
    /// request.
    pub(crate) async fn request_with_retries<F: Future>(&self, ask: impl Fn() -> F) -> F::Output {
        let again = async {
            sleep(ASK_AGAIN_AFTER).await;
            let _permit = self.asking_again.lock().await;
            loop {
                if let Ok(outcome) = timeout(ASK_AGAIN_AFTER, ask()).await {
                    return outcome;
                }
            }
        };
        tokio::select! {
            outcome = ask() => outcome,
            outcome = again, if self.replicas > 1 => outcome,
        }
    }
}

impl From<jetstream::Message> for Stored {
    fn from(message: jetstream::Message) -> Self {
        let position = message.info().map_or(0, |info| info.stream_sequence);
        let stated_hash =
            message.headers.as_ref().and_then(|all| all.get(HASH_HEADER)).map(ToString::to_string);
        Self { position, bytes: message.message.payload, stated_hash }
    }
}

pub(crate) fn is_up(peer: &PeerInfo) -> bool {
    !peer.offline && peer.active < PEER_SILENCE
}

pub fn is_stream_not_found(error: &GetStreamError) -> bool {
    matches!(
        error.kind(),
        GetStreamErrorKind::JetStream(error) if error.error_code() == ErrorCode::STREAM_NOT_FOUND
    )
}

pub(crate) fn unreachable(error: impl std::fmt::Display) -> Refusal {
    Refusal::unavailable(format!(
        "the log cannot be read ({error}); check that the bus is up, and try again"
    ))
}
