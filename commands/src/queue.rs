//! The bounded queue of requests that wait for the leading control service to decide them, and the
//! way back for their replies.

use std::sync::Arc;

use allot_bus::requests::ReplyTo;
use allot_bus_schemas::{Refusal, Reply, Word, limits::KIB};
use async_nats::Client;
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
};
use tracing::Span;

use crate::writer::{Request, refused};

/// At most this many requests wait for a reply. A large one takes a slot for each
/// [`BYTES_PER_SLOT`], so together they hold at most 64 MiB.
const SLOTS: usize = 4_096;
const BYTES_PER_SLOT: usize = 16 * KIB;

#[derive(Clone)]
pub struct Queue {
    sender: mpsc::UnboundedSender<Waiting>,
    slots: Arc<Semaphore>,
}

/// The queue's capacity for one request. It is freed when the request has been answered.
pub struct Reservation {
    _slots: OwnedSemaphorePermit,
}

pub struct Waiting {
    pub request: Request,
    pub recipient: Recipient,
}

pub struct Recipient {
    route: Route,
    _reservation: Reservation,
}

enum Route {
    Bus(Box<Caller>),
    Task(oneshot::Sender<Reply>),
}

/// A client on the bus that waits for a reply.
pub struct Caller {
    public: Client,
    /// `None` once the reply has been sent.
    reply_to: Option<ReplyTo>,
    span: Span,
}

impl Queue {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Waiting>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self { sender, slots: Arc::new(Semaphore::new(SLOTS)) }, receiver)
    }

    /// Reserves capacity for a request of this size, or refuses at once if the queue is full.
    pub fn reserve(&self, bytes: usize) -> Result<Reservation, Refusal> {
        let count = bytes.div_ceil(BYTES_PER_SLOT).max(1) as u32;
        match self.slots.clone().try_acquire_many_owned(count) {
            Ok(slots) => Ok(Reservation { _slots: slots }),
            Err(_) => Err(Refusal::busy(
                "the command queue is full; nothing was done, so try again shortly",
            )),
        }
    }

    pub fn push_from_bus(&self, request: Request, caller: Caller, reservation: Reservation) {
        self.push(request, Route::Bus(Box::new(caller)), reservation);
    }

    /// Queues a request from a task of this service, and waits for the reply.
    pub async fn ask(&self, request: Request) -> Result<Reply, Refusal> {
        let (sender, receiver) = oneshot::channel();
        self.push(request, Route::Task(sender), self.reserve(0)?);
        let mut reply = receiver.await.map_err(|_| term_is_over())?;
        match reply.refusal.take() {
            Some(refusal) => Err(refusal),
            None => Ok(reply),
        }
    }

    fn push(&self, request: Request, route: Route, reservation: Reservation) {
        let recipient = Recipient { route, _reservation: reservation };
        // Sending fails once this service has stopped leading. The recipient is then dropped, which
        // tells the caller to try again.
        self.sender.send(Waiting { request, recipient }).ok();
    }
}

impl Recipient {
    pub async fn tell(self, reply: Reply) {
        match self.route {
            Route::Bus(caller) => caller.tell(reply).await,
            Route::Task(task) => {
                // The task may have stopped waiting.
                task.send(reply).ok();
            }
        }
    }
}

impl Caller {
    pub fn new(public: Client, reply_to: ReplyTo, span: Span) -> Self {
        Self { public, reply_to: Some(reply_to), span }
    }

    async fn tell(mut self, reply: Reply) {
        let code = reply.refusal.as_ref().map(|refusal| refusal.code().word());
        self.span.record("position", reply.position).record("refusal", code);
        if let Some(reply_to) = self.reply_to.take() {
            reply_to.send(&self.public, &reply, refused).await;
        }
    }
}

/// A caller that is unanswered when the term ends is told so, and can try the next leader at once.
impl Drop for Caller {
    fn drop(&mut self) {
        if let Some(reply_to) = self.reply_to.take()
            && let Ok(runtime) = Handle::try_current()
        {
            let public = self.public.clone();
            let reply = refused(term_is_over());
            runtime.spawn(async move { reply_to.send(&public, &reply, refused).await });
        }
    }
}

fn term_is_over() -> Refusal {
    Refusal::unavailable("another control service took over; try again")
}
