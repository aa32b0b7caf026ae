//! Deciding one command, at most once.
//!
//! A client that hears nothing sends its command again, with the same id. So the commit that holds
//! a command's events also holds a receipt with the reply, and a repeated command gets that reply.
//! The receipt has a digest of the command, which catches an id that is reused for something else.
//! Agents' reports can safely be applied twice, and get no receipt.

use std::sync::Arc;

use allot_bus_schemas::{
    ActorType, Command, CommandRefused, EntityType, Login, PlacedAtOnce, Receipt, Refusal, Reply,
    action, change::Kind,
};
use allot_domain::{
    Context, Transaction, WorkloadId,
    access::{Sender, authenticate},
    attempted,
    receipts::{canonical_id, needs_receipt},
    refusal_record,
};
use allot_event_log::hash;
use prost::Message;

use super::{Request, Writer, refused};
use crate::pending_commit::PendingCommit;

impl Writer {
    /// Returns the first reply, if the request is a command that has been decided before.
    pub fn recall(&self, request: &Request) -> Option<Reply> {
        let Request::Client { login, command: Ok(command), .. } = request else { return None };
        let command = with_canonical_id(command.clone()).ok()?;
        let sender = authenticate(self.engine.state(), login, self.time).ok()?;
        let reply = self.find_receipt(login, &sender, &command, &self.digest(&command)).ok()??;
        Some(self.with_specs(&command, reply))
    }

    pub(super) fn handle_command(
        &mut self,
        login: String,
        command: Result<Command, Refusal>,
        trace_parent: Option<String>,
        pending: &mut PendingCommit,
    ) -> Reply {
        let command = command.and_then(with_canonical_id);
        let sender = match authenticate(self.engine.state(), &login, self.time) {
            Ok(sender) => Sender { trace_parent: trace_parent.map(Arc::from), ..sender },
            Err(refusal) => {
                let login = Some(Arc::new(Login { login, ..Login::default() }));
                let unknown = Sender { login, ..Sender::new(ActorType::Unspecified, 0) };
                // An unreadable command is recorded as one without actions.
                self.record_refusal(&unknown, &command.unwrap_or_default(), &refusal, pending);
                return refused(refusal);
            }
        };
        let command = match command {
            Ok(command) => command,
            Err(refusal) => {
                // The parser's message may quote the payload, which must stay out of the log.
                let unreadable = Refusal::invalid("it could not be read");
                self.record_refusal(&sender, &Command::default(), &unreadable, pending);
                return refused(refusal);
            }
        };
        if needs_receipt(&command) {
            let reply = self.execute_once(login, &sender, &command, pending);
            return self.with_specs(&command, reply);
        }
        self.execute(&sender, &command, pending).unwrap_or_else(|refusal| {
            self.record_refusal(&sender, &command, &refusal, pending);
            refused(refusal)
        })
    }

    fn execute_once(
        &mut self,
        login: String,
        sender: &Sender,
        command: &Command,
        pending: &mut PendingCommit,
    ) -> Reply {
        let digest = self.digest(command);
        match self.find_receipt(&login, sender, command, &digest) {
            Ok(Some(first_reply)) => return first_reply,
            Ok(None) => {}
            Err(refusal) => {
                if !refusal.is_transient() {
                    self.record_refusal(sender, command, &refusal, pending);
                }
                return refused(refusal);
            }
        }
        let mut reply = match self.execute(sender, command, pending) {
            Ok(reply) => reply,
            Err(refusal) => {
                // A refusal beyond the sender's rate limit must not grow the log, so it gets no
                // receipt.
                if !self.record_refusal(sender, command, &refusal, pending) {
                    return refused(refusal);
                }
                refused(refusal)
            }
        };
        reply.position = self.position() + 1;
        let receipt = Receipt {
            command_id: command.id.clone(),
            login,
            digest: digest.into(),
            reply: Some(reply.clone()),
            actor_id: sender.actor.id,
        };
        self.engine.unindexed_state().receipts.remember(&receipt);
        pending.add_receipt(receipt);
        reply
    }

    pub(super) fn execute(
        &mut self,
        sender: &Sender,
        command: &Command,
        pending: &mut PendingCommit,
    ) -> Result<Reply, Refusal> {
        let context = Context {
            time: self.time,
            sender: sender.clone(),
            vault: self.sealer.clone(),
            known_versions: self.known_versions.clone(),
        };
        let (events, results) = self.engine.execute(command, context)?;
        pending.add(events);
        Ok(Reply { results, ..Reply::default() })
    }

    fn find_receipt(
        &self,
        login: &str,
        sender: &Sender,
        command: &Command,
        digest: &[u8; 32],
    ) -> Result<Option<Reply>, Refusal> {
        let latest_date = self.time.max(self.system_time);
        let receipts = &self.engine.state().receipts;
        receipts.recall(login, sender.actor.id, &command.id, digest, self.clock, latest_date)
    }

    fn digest(&self, command: &Command) -> [u8; 32] {
        hash(&[self.salt.as_bytes(), &command.encode_to_vec()].concat())
    }

    /// Adds an event for the refusal. If the sender has exceeded the rate limit for recorded
    /// refusals, only counts the refusal and returns false.
    fn record_refusal(
        &mut self,
        sender: &Sender,
        command: &Command,
        refusal: &Refusal,
        pending: &mut PendingCommit,
    ) -> bool {
        if !self.refusals.admit(sender.actor, self.time) {
            return false;
        }
        let action = command.actions.get(refusal.action() as usize);
        let mut attempt = match action.and_then(|action| action.kind.as_ref()) {
            Some(kind) => attempted(kind),
            None => CommandRefused {
                action: "command".into(),
                entity_type: EntityType::Account.into(),
                ..CommandRefused::default()
            },
        };
        // A login (the sender's public key) that has ended belongs to no user any more, so the
        // event names the key itself.
        if let Some(login) = &sender.login
            && login.actor.is_none()
        {
            attempt.login.clone_from(&login.login);
        }
        let event = refusal_record(self.engine.state(), &command.cluster, attempt, refusal.clone());
        let tx = Transaction {
            command_id: command.id.clone(),
            ..self.begin(sender.actor, sender.origin())
        };
        self.record(tx, Kind::CommandRefused(event), pending);
        true
    }

    /// Says where the reply's workloads run, for those that have one pod and were placed by the
    /// commit that submitted them.
    pub(super) fn add_placements(&self, reply: &mut Reply) {
        for result in reply.results.iter_mut().filter(|result| result.spec.is_some()) {
            if let Some(workload) = self.engine.state().workloads.get(&WorkloadId(result.id))
                && workload.pods.len() == 1
                && let Some(pod) = workload.pod(0)
                && pod.placed_at == workload.submitted_at
            {
                let node = pod.node_name.to_string();
                result.placed = Some(PlacedAtOnce { node, simulated: pod.simulated });
            }
        }
    }

    /// Adds the resolved spec of each submitted or updated workload. Receipts do not store specs.
    fn with_specs(&self, command: &Command, mut reply: Reply) -> Reply {
        for (action, result) in command.actions.iter().zip(&mut reply.results) {
            if let Some(action::Kind::SubmitWorkload(_) | action::Kind::UpdateWorkload(_)) =
                action.kind
            {
                let workload = self.engine.state().workloads.get(&WorkloadId(result.id));
                result.spec = workload.and_then(|workload| workload.submitted.spec.clone());
            }
        }
        reply
    }
}

fn with_canonical_id(command: Command) -> Result<Command, Refusal> {
    Ok(Command { id: canonical_id(&command.id)?, ..command })
}
