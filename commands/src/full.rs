//! What the leader does while the bus has no room: it holds on to one commit, and refuses all that would need another.

use std::sync::atomic::Ordering::Relaxed;

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{Refusal, Reply};
use allot_domain::State;
use allot_event_log::append::{Fenced, Full, append};
use tokio::sync::{mpsc, watch};

use crate::{
    callers::{Recipient, Waiting},
    leader::Leader,
    writer::{Step, refused},
};

impl Leader<'_> {
    /// Answers all who wait for the step, and returns once the log has the writer's state.
    pub(crate) async fn ride_out(
        &mut self,
        Full { refusal, may_be_stored }: Full,
        (mut step, recipients): (Step, Vec<Option<Recipient>>),
        committed: &watch::Sender<State>,
        (mut first_waiting, queue): (Option<Waiting>, &mut mpsc::UnboundedReceiver<Waiting>),
    ) -> anyhow::Result<Result<(), Fenced>> {
        let (position, replies) = (self.writer.position(), std::mem::take(&mut step.replies));
        let takes_back = !may_be_stored && recipients.iter().any(Option::is_some);
        if takes_back {
            self.writer.take_back(committed.borrow().clone(), wall_clock())?;
            step = self.writer.step(wall_clock(), || None);
        }
        let not_done = Refusal {
            message: format!("nothing was done: {}", refusal.message),
            ..refusal.clone()
        };
        let unknown =
            Refusal::unavailable(format!("it may take effect later: {}", refusal.message));
        // A command that is sent again may have its answer in an earlier commit.
        let if_stored = |reply: Reply, otherwise: &Refusal| match reply.position < position {
            true => reply,
            false => refused(otherwise.clone()),
        };
        for (recipient, reply) in recipients.into_iter().zip(replies) {
            let Some(recipient) = recipient else { continue };
            recipient.tell(if_stored(reply, if takes_back { &not_done } else { &unknown })).await;
        }

        tracing::error!("commands are refused for now: {refusal}");
        self.meters.is_log_full.store(true, Relaxed);
        let commit = step.commit.unwrap_or_default();
        let mut storing = std::pin::pin!(append(self.log, position, &commit));
        let stored = loop {
            let waiting = match first_waiting.take() {
                Some(waiting) => waiting,
                None => tokio::select! {
                    stored = &mut storing => break stored,
                    Some(waiting) = queue.recv() => waiting,
                },
            };
            let earlier =
                self.writer.recall(&waiting.request).map(|reply| if_stored(reply, &unknown));
            waiting.recipient.tell(earlier.unwrap_or_else(|| refused(not_done.clone()))).await;
        };
        self.meters.is_log_full.store(false, Relaxed);
        if stored.is_ok() {
            tracing::warn!("the bus stores commits again");
            self.guard.remember(self.writer.head());
            if let Some(state) = self.writer.committed_state() {
                committed.send_replace(state.clone());
            }
        }
        Ok(stored)
    }
}
