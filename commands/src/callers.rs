//! The leader's subscriptions. They run beside the writer, so a slow commit holds up no heartbeat or renewal.

use std::sync::{Arc, Mutex, PoisonError};

use allot_bus::{
    clock::wall_clock,
    requests::{Incoming, ReplyTo},
    service::WITNESSED,
    traffic,
};
use allot_bus_schemas::{
    Command, Event, HeartbeatReply, Refusal, Reply, Word, action,
    change::Kind,
    limits::{ACTIONS_PER_COMMAND, KIB},
    subjects::{self, Verb},
};
use allot_client::trace;
use allot_domain::{State, access::authenticate, heartbeats};
use async_nats::Client;
use futures_util::StreamExt;
use prost::Message;
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch},
    time::Instant,
};
use tracing::{Span, field::Empty};

use crate::{
    autoscaler::Autoscaler,
    liveness::Watch,
    writer::{Request, refused},
};

/// The queue holds this many commands. A large one takes a place for each [`BYTES_PER_PLACE`].
const QUEUE_PLACES: usize = 4_096;
const BYTES_PER_PLACE: usize = 16 * KIB;

pub struct Waiting {
    pub request: Request,
    pub recipient: Recipient,
    /// Held until the writer takes the command.
    _places: OwnedSemaphorePermit,
}

pub enum Recipient {
    Bus(Box<Caller>),
    Task(oneshot::Sender<Reply>),
}

impl Recipient {
    pub async fn tell(self, reply: Reply) {
        match self {
            Self::Bus(caller) => caller.tell(reply).await,
            Self::Task(task) => drop(task.send(reply)),
        }
    }
}

/// One that is dropped with the writer's term is told so, and need not wait before it tries the next writer.
pub struct Caller {
    public: Client,
    /// Until it has been answered.
    to: Option<ReplyTo>,
    span: Span,
}

impl Caller {
    async fn tell(mut self, reply: Reply) {
        let refusal = reply.refusal.as_ref().map(|own| own.code().word());
        self.span.record("position", reply.position).record("refusal", refusal);
        if let Some(to) = self.to.take() {
            to.send(&self.public, &reply, refused).await;
        }
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        if let Some((to, runtime)) = self.to.take().zip(Handle::try_current().ok()) {
            let public = self.public.clone();
            runtime.spawn(async move { to.send(&public, &refused(term_is_over()), refused).await });
        }
    }
}

fn term_is_over() -> Refusal {
    Refusal::unavailable("another control service took over; try again")
}

/// The way to the writer.
#[derive(Clone)]
pub struct Queue {
    waiting: mpsc::UnboundedSender<Waiting>,
    places: Arc<Semaphore>,
}

impl Queue {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Waiting>) {
        let (waiting, taken) = mpsc::unbounded_channel();
        (Self { waiting, places: Arc::new(Semaphore::new(QUEUE_PLACES)) }, taken)
    }

    fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Refusal> {
        let places = self
            .places
            .clone()
            .try_acquire_many_owned(bytes.div_ceil(BYTES_PER_PLACE).max(1) as u32);
        places.map_err(|_| {
            Refusal::busy("the command queue is full; nothing was done, so try again shortly")
        })
    }

    pub async fn ask(&self, request: Request) -> Result<Reply, Refusal> {
        let (sender, answer) = oneshot::channel();
        self.waiting
            .send(Waiting {
                request,
                recipient: Recipient::Task(sender),
                _places: self.reserve(0)?,
            })
            .ok();
        let mut reply = answer.await.map_err(|_| term_is_over())?;
        reply.refusal.take().map_or(Ok(reply), Err)
    }
}

/// The agents' liveness, on the leader's own clock.
#[derive(Clone)]
pub struct SharedWatch(Arc<Mutex<Watch>>, Instant);

impl SharedWatch {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Watch::new(0))), Instant::now())
    }

    pub fn with<T>(&self, act: impl FnOnce(&mut Watch, i64) -> T) -> T {
        act(
            &mut self.0.lock().unwrap_or_else(PoisonError::into_inner),
            self.1.elapsed().as_millis() as i64,
        )
    }
}

pub async fn take_commands(public: Client, queue: Queue) -> anyhow::Result<()> {
    let mut commands = public.subscribe(subjects::requests("*", Verb::Command)).await?;
    while let Some(message) = commands.next().await {
        let Some(incoming) = Incoming::from(message) else { continue };
        match queue.reserve(incoming.payload.len()) {
            Ok(_places) => {
                let command: Result<Command, _> = incoming.decode("Command");
                let first = command
                    .iter()
                    .flat_map(|own| &own.actions)
                    .find_map(|own| own.kind.as_ref())
                    .map(|own| own.word());
                let span = tracing::info_span!(
                    "commit",
                    otel.kind = "server",
                    action = first,
                    position = Empty,
                    refusal = Empty
                );
                let trace_parent = trace::adopt(&span, incoming.trace_parent.as_deref());
                let request = Request::Client { command, login: incoming.login, trace_parent };
                let caller = Caller { public: public.clone(), to: Some(incoming.reply), span };
                queue
                    .waiting
                    .send(Waiting { request, recipient: Recipient::Bus(caller.into()), _places })
                    .ok();
            }
            Err(busy) => incoming.reply.send(&public, &refused(busy), refused).await,
        }
    }
    Ok(())
}

/// The projections cannot write, so they tell the leader whom they have turned away, and whom they let into a pod or a volume.
pub async fn take_witnessed(internal: Client, queue: Queue) -> anyhow::Result<()> {
    let mut reports = internal.subscribe(WITNESSED).await?;
    while let Some(message) = reports.next().await {
        let Ok(Event { actor: Some(actor), origin, change: Some(change), .. }) =
            Event::decode(message.payload)
        else {
            continue;
        };
        let Some(kind @ (Kind::CommandRefused(_) | Kind::PodEntered(_) | Kind::VolumeOpened(_))) =
            change.kind
        else {
            continue;
        };
        let (queue, internal) = (queue.clone(), internal.clone());
        // The queue's places bound these tasks.
        tokio::spawn(async move {
            let request = Request::Witnessed {
                actor,
                origin: origin.map(|origin| *origin),
                kind: Box::new(kind),
            };
            let problem = queue.ask(request).await.err().map(|refusal| refusal.message);
            internal.publish(message.reply?, problem.unwrap_or_default().into()).await.ok()
        });
    }
    Ok(())
}

/// Without a gateway's reports nothing is scaled, since nothing is known.
pub async fn autoscale(
    public: Client,
    state: watch::Receiver<State>,
    queue: Queue,
) -> anyhow::Result<()> {
    let (mut reports, mut autoscaler) = (traffic::reports(&public).await?, Autoscaler::default());
    while let Some(report) = reports.next().await {
        let changes = autoscaler.take(report, &state.borrow().clone(), wall_clock());
        for some in changes.chunks(ACTIONS_PER_COMMAND) {
            let actions = some
                .iter()
                .map(|scale| action::Kind::ScaleWorkload(scale.clone()).into())
                .collect();
            // The next report leads to the same again.
            queue.ask(Request::Own(Command { actions, ..Command::default() })).await.ok();
        }
    }
    Ok(())
}

/// A leader that is cut off from the log answers none, so that the agents look for another server.
pub async fn hear_heartbeats(
    public: Client,
    state: watch::Receiver<State>,
    agents: SharedWatch,
    bus_is_up: impl Fn() -> bool,
) -> anyhow::Result<()> {
    let mut heartbeats = public.subscribe(subjects::requests("*", Verb::Heartbeat)).await?;
    let refused = |refusal| HeartbeatReply { refusal: Some(refusal), ..HeartbeatReply::default() };
    let hear = |login: &str| {
        let state = state.borrow();
        let node =
            authenticate(&state, login, wall_clock())?.node().and_then(|id| state.nodes.get(&id));
        let node =
            node.ok_or_else(|| Refusal::forbidden("only a node's agent sends heartbeats"))?;
        let reply = heartbeats::heartbeat_reply(&state, node);
        agents.with(|watch, now| watch.hear(node, now, reply.interval_ms));
        Ok(reply)
    };
    while let Some(message) = heartbeats.next().await {
        if let Some(incoming) = Incoming::from(message).filter(|_| bus_is_up()) {
            incoming
                .reply
                .send(&public, &hear(&incoming.login).unwrap_or_else(refused), refused)
                .await;
        }
    }
    Ok(())
}
