//! Sending commands and asking questions. Both are retried, as [`Attempts`] decides.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use allot_bus::{
    attempts::{self, Attempts},
    retry,
    servers::{Failures, has_choice},
};
use allot_bus_schemas::{
    Action, Answer, Command, ErrorCode, Query, Refusal, Reply, question,
    subjects::{self, Format, Verb},
};
use async_nats::{HeaderMap, HeaderName, RequestErrorKind};
use bytes::Bytes;
use prost::Message;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use crate::{
    ConfigFile,
    connect::{Keyring, connect},
    trace,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// A question about the past may have to rebuild the state at that time, and a replay may read the
/// whole log.
const SLOW_QUERY_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(60);
const REPLAY_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3_600);

/// Makes a command with a new id. If its outcome is unknown, send the same command again.
pub fn new_command(actions: impl IntoIterator<Item = impl Into<Action>>) -> Command {
    Command {
        id: uuid::Uuid::now_v7().to_string(),
        actions: actions.into_iter().map(Into::into).collect(),
        ..Command::default()
    }
}

#[derive(Clone)]
pub struct Client {
    nats: async_nats::Client,
    login: String,
    keyring: Keyring,
    cluster: String,
    /// Tracks failed requests, to decide when to move to another NATS server. It is `None` if the
    /// bus has only one server.
    failures: Option<Failures>,
    /// Tells this client's tunnels to close. Each tunnel holds a receiver for as long as it runs.
    pub(crate) closing: watch::Sender<()>,
}

impl Client {
    /// Once connected, the client reconnects and renews its credentials by itself.
    pub async fn connect(file: impl Into<ConfigFile>) -> Result<Self, Refusal> {
        let file = file.into();
        let login = file.config.login()?;
        let cluster = file.config.cluster.clone();
        let keyring = Keyring::new(file);
        Ok(Self {
            nats: connect(&keyring, CONNECT_TIMEOUT).await?,
            failures: has_choice(&keyring.file().config.bus).then(Failures::default),
            login,
            keyring,
            cluster,
            closing: watch::Sender::new(()),
        })
    }

    /// Returns the cluster that questions are about. A command names its cluster itself.
    pub fn cluster(&self) -> &str {
        &self.cluster
    }

    /// Returns a client that shares this connection, and asks about another cluster.
    #[must_use]
    pub fn in_cluster(&self, cluster: &str) -> Self {
        Self { cluster: cluster.to_owned(), ..self.clone() }
    }

    pub fn login(&self) -> &str {
        &self.login
    }

    /// Returns false during an outage, and from when the credentials expire until they are renewed.
    pub fn is_connected(&self) -> bool {
        self.nats.connection_state() == async_nats::connection::State::Connected
    }

    pub fn nats(&self) -> &async_nats::Client {
        &self.nats
    }

    /// Sends a command and waits for its reply.
    ///
    /// A refusal with the code `unavailable` means that the command may or may not have taken
    /// effect.
    pub async fn send(&self, command: &Command) -> Result<Reply, Refusal> {
        self.retry(Verb::Command, command, attempts::COMMAND_TIMEOUT, |reply: &mut Reply| {
            reply.refusal.take()
        })
        .await
    }

    /// Asks for one page of an answer.
    pub async fn query(&self, query: &Query) -> Result<Answer, Refusal> {
        let kind = query.question.as_ref().and_then(|question| question.kind.as_ref());
        let attempt_timeout = match kind {
            Some(question::Kind::Replay(_) | question::Kind::Consumption(_)) => {
                REPLAY_ATTEMPT_TIMEOUT
            }
            Some(question::Kind::Usage(usage)) if usage.at.is_some() => SLOW_QUERY_ATTEMPT_TIMEOUT,
            Some(
                question::Kind::Diff(_)
                | question::Kind::DryRun(_)
                | question::Kind::CheckAccess(_),
            ) => SLOW_QUERY_ATTEMPT_TIMEOUT,
            Some(question::Kind::List(list)) if list.at.is_some() => SLOW_QUERY_ATTEMPT_TIMEOUT,
            Some(question::Kind::Locate(locate)) if locate.at.is_some() => {
                SLOW_QUERY_ATTEMPT_TIMEOUT
            }
            Some(question::Kind::Settings(settings)) if settings.at.is_some() => {
                SLOW_QUERY_ATTEMPT_TIMEOUT
            }
            _ => attempts::QUERY_TIMEOUT,
        };
        self.retry(Verb::Query, query, attempt_timeout, |answer: &mut Answer| answer.refusal.take())
            .await
    }

    pub fn pages(&self, question: question::Kind) -> Pages<'_> {
        let query = Query {
            question: Some(question.into()),
            cluster: self.cluster.clone(),
            ..Query::default()
        };
        Pages { client: self, query: Some(query) }
    }

    /// Asks for every page, and joins them into one answer.
    pub async fn ask_all(&self, question: question::Kind) -> Result<Answer, Refusal> {
        self.ask_within(question, usize::MAX).await
    }

    /// Does what [`Self::ask_all`] does, but refuses with `too-large` beyond `max_pages`. A page
    /// holds at most 1 MiB.
    pub async fn ask_within(
        &self,
        question: question::Kind,
        max_pages: usize,
    ) -> Result<Answer, Refusal> {
        let mut pages = self.pages(question);
        let mut all = pages.next().await?.unwrap_or_default();
        let mut count = 1;
        while let Some(page) = pages.next().await? {
            count += 1;
            if count > max_pages {
                return Err(Refusal::too_large(format!(
                    "the list is over {max_pages} MiB; narrow it with a filter"
                )));
            }
            join(&mut all, page)?;
        }
        all.next_page.clear();
        Ok(all)
    }

    /// Sends a request once.
    pub async fn request<R: Message + Default>(
        &self,
        verb: Verb,
        payload: Bytes,
        time_limit: Duration,
    ) -> Result<R, Refusal> {
        self.watch_server(self.exchange(verb, payload, time_limit)).await
    }

    /// Runs a request, and moves to another server if requests have been failing for a while.
    async fn watch_server<R>(
        &self,
        request: impl Future<Output = Result<R, Refusal>>,
    ) -> Result<R, Refusal> {
        let connections = || self.nats.statistics().connects.load(Relaxed);
        let sent = Instant::now();
        let connections_before = connections();
        let outcome = request.await;
        let has_failed =
            outcome.as_ref().is_err_and(|refusal| refusal.code() == ErrorCode::Unavailable);
        match &self.failures {
            // A request that was lost with an earlier connection does not count against the current
            // server.
            Some(failures) if !has_failed || connections() != connections_before => failures.end(),
            Some(failures) if self.is_connected() && failures.add(sent) => {
                // This fails only if the client has been closed.
                self.nats.force_reconnect().await.ok();
            }
            _ => {}
        }
        outcome
    }

    async fn exchange<R: Message + Default>(
        &self,
        verb: Verb,
        payload: Bytes,
        time_limit: Duration,
    ) -> Result<R, Refusal> {
        let service = if verb == Verb::Query { "projections" } else { "control" };
        let silent = |what: &str| {
            Refusal::unavailable(format!(
                "the {service} service {what}; check that the cluster is up, and try again"
            ))
        };
        let mut request = async_nats::Request::new().payload(payload);
        if let Some(parent) = trace::parent_for(&tracing::Span::current())
            && let Ok(parent) = parent.parse()
        {
            request = request
                .headers(HeaderMap::from_iter([(HeaderName::from_static(trace::HEADER), parent)]));
        }
        let request =
            self.nats.send_request(subjects::request(&self.login, verb, Format::Protobuf), request);
        match timeout(time_limit, request).await {
            Ok(Ok(reply)) => {
                R::decode(reply.payload).map_err(|_| silent("sent an answer that cannot be read"))
            }
            Ok(Err(error)) if error.kind() == RequestErrorKind::MaxPayloadExceeded => {
                Err(Refusal::too_large("the request is over 1 MiB; send less at a time"))
            }
            Ok(Err(error)) if error.kind() == RequestErrorKind::NoResponders => {
                Err(silent("is not running"))
            }
            // The connection may be down because its credentials ran out and could not be renewed.
            Ok(Err(_)) | Err(_) => {
                Err(self.keyring.refusal().unwrap_or_else(|| silent("did not answer")))
            }
        }
    }

    async fn retry<R: Message + Default>(
        &self,
        verb: Verb,
        request: &impl Message,
        attempt_timeout: Duration,
        take_refusal: fn(&mut R) -> Option<Refusal>,
    ) -> Result<R, Refusal> {
        let is_replicated = self.failures.is_some();
        let mut attempts = Attempts::new(if is_replicated {
            attempts::REPLICATED_TIME_LIMIT
        } else {
            attempts::TIME_LIMIT
        });
        let began = Instant::now();
        let payload = Bytes::from(request.encode_to_vec());
        loop {
            let once = async {
                let mut reply = self.exchange(verb, payload.clone(), attempt_timeout).await?;
                take_refusal(&mut reply).map_or(Ok(reply), Err)
            };
            match self.watch_server(once).await {
                Ok(reply) => return Ok(reply),
                Err(refusal) => {
                    let delay = attempts.after_refusal(refusal, began.elapsed())?;
                    retry::pause(delay).await;
                }
            }
        }
    }
}

/// The pages of one answer, which are fetched as they are asked for.
pub struct Pages<'a> {
    client: &'a Client,
    query: Option<Query>,
}

impl Pages<'_> {
    pub async fn next(&mut self) -> Result<Option<Answer>, Refusal> {
        let Some(query) = &mut self.query else { return Ok(None) };
        let answer = self.client.query(query).await?;
        query.page.clone_from(&answer.next_page);
        self.query.take_if(|query| query.page.is_empty());
        Ok(Some(answer))
    }
}

/// Appends a page. A large workload's pods may be split over two pages.
fn join(all: &mut Answer, mut page: Answer) -> Result<(), Refusal> {
    let mut workloads = std::mem::take(&mut page.workloads).into_iter().peekable();
    if let Some(last) = all.workloads.last_mut()
        && let Some(rest) = workloads.next_if(|first| first.id == last.id)
    {
        last.pods.extend(rest.pods);
    }
    all.workloads.extend(workloads);

    // Protobuf's merge appends every other list. It skips a field that is 0, so the joined
    // answer keeps the first page's log position and time.
    let lists = Answer { position: 0, time: 0, ..page }.encode_to_vec();
    all.merge(lists.as_slice())
        .map_err(|_| Refusal::unavailable("a page of the answer cannot be read; try again"))
}
