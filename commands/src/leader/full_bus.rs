//! What the leading control service does while the bus has no space.
//!
//! It keeps trying to store one commit, and refuses every request that would need another.
//! Heartbeats and credential renewals need no commit, so running work is unaffected.
//!
//! If the bus refused the commit outright, the leader takes it back, so that its callers can be
//! told that nothing was done. It then starts a new term, and tries to store the commit that
//! announces that term instead. If the commit may be in the log after all, the leader must keep
//! trying to store that same commit, and its callers are told that their commands may take effect
//! later.

use allot_bus_schemas::{Refusal, Reply};
use allot_event_log::append::{Appender, Full, Progress, StreamAnswer};

use super::{Leader, Now, Output, Phase};
use crate::writer::refused;

impl<R> Leader<R> {
    /// Answers every request that waits for the commit which `appender` could not store, and starts
    /// waiting for space.
    pub(super) fn wait_for_space(
        &mut self,
        appender: &Appender,
        replies: Vec<(R, Reply)>,
        full: Full,
        now: Now,
    ) -> Result<(), Refusal> {
        let position = self.writer.position();
        let mut commit = appender.commit().clone();
        let mut refusal = may_take_effect(&full.refusal);
        if !full.may_be_stored && !replies.is_empty() {
            self.writer.roll_back(self.committed.clone(), now.date)?;
            let first_commit = self.writer.step(now.date, || None).commit;
            commit = first_commit.ok_or_else(|| Refusal::conflict("a new term has no commit"))?;
            refusal = nothing_done(&full.refusal);
        }

        // This may be the term's first commit. Callers must still be told why they are refused.
        self.start_listening(now);
        self.outputs.push_back(Output::BusFull(full.refusal.clone()));
        for (recipient, reply) in replies {
            let reply = if_stored_before(position, reply, &refusal);
            self.outputs.push_back(Output::Reply(recipient, reply));
        }
        let appender = Appender::new(position, commit).waiting_for_space();
        self.ask(appender.publish());
        self.phase = Phase::WaitingForSpace(appender, full.refusal);
        Ok(())
    }

    pub(super) fn refuse_requests_while_full(&mut self) {
        let Phase::WaitingForSpace(_, reason) = &self.phase else { return };
        for (request, recipient) in self.requests.drain(..) {
            let reply = match self.writer.recall(&request) {
                Some(first_reply) => {
                    if_stored_before(self.writer.position(), first_reply, &may_take_effect(reason))
                }
                None => refused(nothing_done(reason)),
            };
            self.outputs.push_back(Output::Reply(recipient, reply));
        }
    }

    pub(super) fn handle_answer_while_full(
        &mut self,
        answer: StreamAnswer,
        mut appender: Appender,
        reason: Refusal,
        now: Now,
    ) {
        match appender.handle_answer(answer) {
            Progress::Ask { request, delay } => {
                self.outputs.push_back(Output::Ask { request, delay });
                self.phase = Phase::WaitingForSpace(appender, reason);
            }
            Progress::Stored => {
                self.outputs.push_back(Output::BusHasSpace);
                // An agent that started meanwhile could not report its node, and so has sent no
                // heartbeat.
                self.watch.lock().restart_clocks(now.monotonic_ms);
                self.chores.clear();
                self.on_stored(now);
            }
            // An appender that waits for space does not report a full bus.
            Progress::Fenced | Progress::Full(_) => self.end(),
        }
    }
}

/// Returns `reply` if it was stored in a commit before the log position `position`, as the reply to
/// a repeated command may have been. Otherwise refuses with `otherwise`.
fn if_stored_before(position: u64, reply: Reply, otherwise: &Refusal) -> Reply {
    if reply.position < position { reply } else { refused(otherwise.clone()) }
}

fn nothing_done(reason: &Refusal) -> Refusal {
    Refusal { message: format!("nothing was done: {}", reason.message), ..reason.clone() }
}

fn may_take_effect(reason: &Refusal) -> Refusal {
    Refusal::unavailable(format!("it may take effect later: {}", reason.message))
}
