//! Receipts: the remembered replies to recent commands, which make it safe to retry a command.
//!
//! A sender gives each command a UUIDv7, which contains the time at which it was made. The control
//! service that writes the log stores a receipt in the same commit as the command's events, and
//! answers a retry from that receipt instead of deciding the command again. Receipts are forgotten
//! oldest first, when a commit says so. A command cannot take effect twice, because an id is
//! refused if it is old enough for its receipt to have been forgotten.

use allot_bus_schemas::{
    Command, Receipt, Refusal, Reply,
    action::Kind,
    limits::{CLOCK_LEAD_MS, COMMAND_MEMORY_MS, MIB},
    units::format_duration,
};
use bytes::Bytes;
use imbl::OrdMap;
use prost::Message;
use serde::{Deserialize, Serialize};
use uuid::{Uuid, Version};

use crate::Time;

/// The memory for all receipts. Forgetting a receipt early could apply a command twice, so a sender
/// is refused as `busy` instead, as soon as its own receipts take up more of this memory than is
/// still free. One sender can therefore use half of this (about 400,000 single actions), and cannot
/// starve the others.
const MAX_BYTES: usize = 128 * MIB;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Receipts {
    /// The receipts by command id and login (the sender's public key). A UUIDv7 starts with its
    /// time, so the oldest is first.
    by_id: OrdMap<(String, String), EncodedReceipt>,
    /// The total encoded size of the receipts.
    bytes: usize,
    bytes_by_actor: OrdMap<u64, usize>,
    /// No receipt whose id is dated at or after this time has been forgotten. An earlier id may
    /// already have been used, whatever the clock says.
    complete_since: Time,
}

/// Few receipts are ever read, and an encoded one takes a fifth of the memory.
#[derive(Clone, Serialize, Deserialize)]
struct EncodedReceipt(Bytes);

impl EncodedReceipt {
    fn decode(&self) -> Receipt {
        // `remember` encoded these bytes, and snapshots have a checksum, so this cannot fail.
        Receipt::decode(&*self.0).unwrap_or_default()
    }
}

impl Receipts {
    /// Returns the original reply if the command is a retry, or `None` if it is new.
    ///
    /// An id's age is judged by `clock`, not by `log_time`. After a clock has been set too far
    /// ahead, the log's time stays ahead, and must not make every new id look old.
    pub fn recall(
        &self,
        login: &str,
        actor: u64,
        id: &str,
        digest: &[u8],
        clock: Time,
        log_time: Time,
    ) -> Result<Option<Reply>, Refusal> {
        self.check_date(id, clock, log_time)?;
        if let Some(stored) = self.by_id.get(&(id.to_owned(), login.to_owned())) {
            let receipt = stored.decode();
            if receipt.digest != digest {
                return Err(Refusal::conflict(format!(
                    "the id {id} was used for another command; use a new id"
                )));
            }
            return Ok(receipt.reply);
        }
        if self.bytes + self.bytes_of(actor) >= MAX_BYTES {
            return Err(Refusal::busy(
                "you have sent too many commands in the last 15 minutes; try again shortly",
            ));
        }
        Ok(None)
    }

    fn bytes_of(&self, actor: u64) -> usize {
        self.bytes_by_actor.get(&actor).copied().unwrap_or(0)
    }

    fn check_date(&self, id: &str, clock: Time, log_time: Time) -> Result<(), Refusal> {
        const REMEDY: &str = "see in `allot history` whether the command took effect, check the \
                              sender's clock, and use a new id";
        // An id without a date counts as very old.
        let made_at = time_of(id).unwrap_or(0);
        let problem = if clock - made_at > COMMAND_MEMORY_MS {
            let age = format_duration(clock - made_at);
            let kept = format_duration(COMMAND_MEMORY_MS);
            format!("it is {age} old, and answers are kept for {kept}; {REMEDY}")
        } else if made_at < self.complete_since {
            format!(
                "answers of its date were forgotten when a control service's clock was ahead; \
                 {REMEDY}"
            )
        } else if made_at - log_time > CLOCK_LEAD_MS {
            let lead = format_duration(made_at - log_time);
            format!("it is dated {lead} in the future; set the sender's clock right")
        } else {
            return Ok(());
        };
        Err(Refusal::invalid(problem).within("id"))
    }

    pub fn remember(&mut self, receipt: &Receipt) {
        let key = (receipt.command_id.clone(), receipt.login.clone());
        if self.by_id.contains_key(&key) {
            return;
        }
        let encoded = receipt.encode_to_vec();
        self.bytes += encoded.len();
        *self.bytes_by_actor.entry(receipt.actor_id).or_default() += encoded.len();
        self.by_id.insert(key, EncodedReceipt(encoded.into()));
    }

    pub fn has_older_than(&self, time: Time) -> bool {
        self.oldest_before(time).is_some()
    }

    /// Returns the key of the oldest receipt, if its id is dated before `time` or has no date.
    fn oldest_before(&self, time: Time) -> Option<&(String, String)> {
        let (key, _) = self.by_id.get_min()?;
        let (id, _login) = key;
        if time_of(id).is_none_or(|made_at| made_at < time) { Some(key) } else { None }
    }

    pub(crate) fn forget_before(&mut self, time: Time) {
        while let Some(key) = self.oldest_before(time).cloned()
            && let Some(stored) = self.by_id.remove(&key)
        {
            let receipt = stored.decode();
            if let Some(made_at) = time_of(&receipt.command_id) {
                self.complete_since = self.complete_since.max(made_at + 1);
            }
            let bytes = receipt.encoded_len();
            self.bytes -= bytes;
            match self.bytes_of(receipt.actor_id).saturating_sub(bytes) {
                0 => self.bytes_by_actor.remove(&receipt.actor_id),
                left => self.bytes_by_actor.insert(receipt.actor_id, left),
            };
        }
    }
}

/// An agent's reports need no receipt. They state facts, and if a late duplicate undoes a newer
/// report, the agent sends the newer one again.
pub fn needs_receipt(command: &Command) -> bool {
    !command
        .actions
        .iter()
        .all(|action| matches!(action.kind, Some(Kind::ReportPod(_) | Kind::ReportNode(_))))
}

/// Returns the one spelling of a command id that is stored and compared.
pub fn canonical_id(id: &str) -> Result<String, Refusal> {
    match Uuid::try_parse(id) {
        Ok(uuid) if uuid.get_version() == Some(Version::SortRand) => Ok(uuid.to_string()),
        _ => {
            Err(Refusal::invalid("it is not a UUIDv7; make a new one for each command")
                .within("id"))
        }
    }
}

/// Reads the time from the first 48 bits of a UUIDv7.
fn time_of(id: &str) -> Option<Time> {
    let uuid = Uuid::try_parse(id).ok()?;
    Time::try_from(uuid.as_u128() >> 80).ok()
}

#[cfg(test)]
mod tests {
    use allot_bus_schemas::ActionResult;

    use super::*;

    fn id(number: u64) -> String {
        format!("00000000-0000-7000-8000-{number:012x}")
    }

    #[test]
    fn the_reply_to_many_actions_is_recalled_whole() {
        let result = |id| ActionResult {
            kind: "Training".into(),
            name: format!("job-{id}"),
            id,
            ..Default::default()
        };
        let reply = Reply { results: (50_000..50_200).map(result).collect(), ..Reply::default() };
        let mut receipts = Receipts::default();
        receipts.remember(&Receipt {
            command_id: id(0),
            reply: Some(reply.clone()),
            ..Receipt::default()
        });
        assert_eq!(receipts.recall("", 0, &id(0), &[], 0, 0), Ok(Some(reply)));
    }

    #[test]
    fn floods_leave_memory_for_other_senders() {
        let mut receipts = Receipts::default();
        let mut sent = 0;
        for actor_id in 1..=3 {
            while receipts.recall("", actor_id, &id(sent), &[], 0, 0).is_ok() {
                receipts.remember(&Receipt {
                    command_id: id(sent),
                    actor_id,
                    digest: vec![0; MIB],
                    ..Receipt::default()
                });
                sent += 1;
            }
        }
        assert_eq!(sent, 64 + 32 + 16);
        assert_eq!(receipts.recall("", 4, &id(sent), &[], 0, 0), Ok(None));
        receipts.forget_before(1);
        assert!(receipts.bytes == 0 && receipts.bytes_by_actor.is_empty());
    }
}
