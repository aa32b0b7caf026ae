//! The leader's subscriptions. They run beside the writer, so a slow commit holds up no heartbeat or renewal.

use std::sync::{Arc, Mutex, PoisonError};

use allot_bus_schemas::{
    Credentials, ErrorCode, Generation, HeartbeatReply, Refusal,
    limits::KIB,
    subjects::{self, GATEWAY, Verb},
};
use allot_domain::{State, access::authenticate};
use allot_projections::{
    requests::{Incoming, ReplyTo},
    wall_clock,
};
use async_nats::Client;
use futures_util::StreamExt;
use nkeys::KeyPair;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch},
    time::Instant,
};

use crate::{
    credentials,
    liveness::Watch,
    writer::{Request, refused},
};

/// The queue holds this many commands. A large one takes a place for each [`BYTES_PER_PLACE`].
const QUEUE_PLACES: usize = 4_096;
const BYTES_PER_PLACE: usize = 16 * KIB;

pub struct Waiting {
    pub request: Request,
    pub reply: ReplyTo,
    /// Held until the writer takes the command.
    pub _places: OwnedSemaphorePermit,
}

/// The agents' liveness, on the leader's own clock.
#[derive(Clone)]
pub struct SharedWatch(Arc<Mutex<Watch>>, Instant);

impl SharedWatch {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Watch::new(0))), Instant::now())
    }

    pub fn with<T>(&self, act: impl FnOnce(&mut Watch, i64) -> T) -> T {
        act(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner), self.1.elapsed().as_millis() as i64)
    }
}

pub async fn take_commands(public: Client, queue: mpsc::UnboundedSender<Waiting>) -> anyhow::Result<()> {
    let mut commands = public.subscribe(subjects::requests("*", Verb::Command)).await?;
    let places = Arc::new(Semaphore::new(QUEUE_PLACES));
    while let Some(message) = commands.next().await {
        let Some(incoming) = Incoming::from(message) else { continue };
        let needed = incoming.payload.len().div_ceil(BYTES_PER_PLACE).max(1) as u32;
        let Ok(_places) = places.clone().try_acquire_many_owned(needed) else {
            let busy =
                Refusal::new(ErrorCode::Busy, "the command queue is full; nothing was done, so try again shortly");
            incoming.reply.send(&public, &refused(busy), refused).await;
            continue;
        };
        let request = Request::Client { command: incoming.decode("Command"), login: incoming.login };
        if queue.send(Waiting { request, reply: incoming.reply, _places }).is_err() {
            break;
        }
    }
    Ok(())
}

pub async fn hear_heartbeats(public: Client, state: watch::Receiver<State>, agents: SharedWatch) -> anyhow::Result<()> {
    let mut heartbeats = public.subscribe(subjects::requests("*", Verb::Heartbeat)).await?;
    let refused = |refusal| HeartbeatReply { refusal: Some(refusal), generation: None };
    let hear = |login: &str| {
        let state = state.borrow();
        let node = authenticate(&state, login, wall_clock())?.node().and_then(|id| state.nodes.get(&id));
        let node = node.ok_or_else(|| Refusal::new(ErrorCode::Forbidden, "only a node's agent sends heartbeats"))?;
        agents.with(|watch, now| watch.hear(node, now));
        let generation = Generation { incarnation: state.incarnation, number: node.generation };
        Ok(HeartbeatReply { generation: Some(generation), refusal: None })
    };
    while let Some(message) = heartbeats.next().await {
        if let Some(incoming) = Incoming::from(message) {
            incoming.reply.send(&public, &hear(&incoming.login).unwrap_or_else(refused), refused).await;
        }
    }
    Ok(())
}

pub async fn renew_credentials(
    public: Client,
    state: watch::Receiver<State>,
    account: Arc<KeyPair>,
) -> anyhow::Result<()> {
    let mut requests = public.subscribe(subjects::requests(GATEWAY, Verb::Renew)).await?;
    let refused = |refusal| Credentials { refusal: Some(refusal), ..Credentials::default() };
    while let Some(message) = requests.next().await {
        let Some(incoming) = Incoming::from(message) else { continue };
        let state = state.borrow().clone();
        let request = incoming.decode("RenewCredentials");
        let renewed = request.and_then(|request| credentials::renew(&account, &state, &request, wall_clock()));
        incoming.reply.send(&public, &renewed.unwrap_or_else(refused), refused).await;
    }
    Ok(())
}
