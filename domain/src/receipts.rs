//! The answers to recent commands, which make sending a command again safe.

use std::io::Read;

use allot_bus_schemas::{
    Command, Receipt, Refusal, Reply,
    action::Kind,
    limits::{CLOCK_LEAD_MS, COMMAND_MEMORY_MS, KIB, MIB},
    units::format_duration,
};
use bytes::Bytes;
use flate2::{
    Compression,
    bufread::{DeflateDecoder, DeflateEncoder},
};
use imbl::OrdMap;
use prost::Message;
use serde::{Deserialize, Serialize};
use uuid::{Uuid, Version};

use crate::Time;

/// A sender whose receipts take more than is still free is `busy`, since forgetting early would apply a command twice.
/// So one sender has half of it, about 400,000 single actions, and no flood leaves the others without room.
const MAX_BYTES: usize = 128 * MIB;

/// The answer to a command of many actions repeats itself.
const DEFLATED_FROM_BYTES: usize = 2 * KIB;

/// Few receipts are ever read, and encoded they take a fifth of the memory.
#[derive(Clone, Serialize, Deserialize)]
enum Packed {
    Encoded(Bytes),
    Deflated(Bytes),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Receipts {
    /// By command id and login. A UUIDv7 starts with its time, so the oldest comes first.
    by_id: OrdMap<(String, String), Packed>,
    /// As encoded, so that no decision depends on how well they deflate.
    bytes: usize,
    bytes_by_actor: OrdMap<u64, usize>,
    /// Just after the date of the newest id that was forgotten. An earlier id may have been used, whatever the clock says.
    complete_since: Time,
}

impl Receipts {
    /// The first answer if this is a retry, and `None` if the command is new and may be decided.
    ///
    /// `log_time` stays ahead of `clock` after that has been wrong, and must not make every new id look old.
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
        match self.by_id.get(&(id.to_owned(), login.to_owned())).map(Packed::open) {
            Some(receipt) if receipt.digest == digest => Ok(receipt.reply),
            Some(_) => Err(Refusal::conflict(format!(
                "the id {id} was used for another command; use a new id"
            ))),
            None if self.bytes + self.bytes_by_actor.get(&actor).unwrap_or(&0) >= MAX_BYTES => {
                Err(Refusal::busy(
                    "you have sent too many commands in the last 15 minutes; try again shortly",
                ))
            }
            None => Ok(None),
        }
    }

    fn check_date(&self, id: &str, clock: Time, log_time: Time) -> Result<(), Refusal> {
        const REMEDY: &str = "see in `allot history` whether the command took effect, check the sender's clock, and use a new id";
        let made = time_of(id).unwrap_or_default();
        let problem = if clock - made > COMMAND_MEMORY_MS {
            let [age, kept] = [clock - made, COMMAND_MEMORY_MS].map(format_duration);
            format!("it is {age} old, and answers are kept for {kept}; {REMEDY}")
        } else if made < self.complete_since {
            format!(
                "answers of its date were forgotten when a control service's clock was ahead; {REMEDY}"
            )
        } else if made - log_time > CLOCK_LEAD_MS {
            format!(
                "it is dated {} in the future; set the sender's clock right",
                format_duration(made - log_time)
            )
        } else {
            return Ok(());
        };
        Err(Refusal::invalid(problem).within("id"))
    }

    pub fn remember(&mut self, receipt: &Receipt) {
        let key = (receipt.command_id.clone(), receipt.login.clone());
        if !self.by_id.contains_key(&key) {
            let encoded = receipt.encode_to_vec();
            self.bytes += encoded.len();
            *self.bytes_by_actor.entry(receipt.actor_id).or_default() += encoded.len();
            self.by_id.insert(key, Packed::new(encoded));
        }
    }

    pub fn has_older_than(&self, time: Time) -> bool {
        self.by_id.get_min().is_some_and(|((id, _), _)| time_of(id).is_none_or(|made| made < time))
    }

    pub(crate) fn forget_before(&mut self, time: Time) {
        while self.has_older_than(time) {
            let oldest = self.by_id.get_min().map(|(key, _)| key.clone());
            let Some(receipt) =
                oldest.and_then(|key| self.by_id.remove(&key)).map(|own| own.open())
            else {
                return;
            };
            let bytes = receipt.encoded_len();
            self.complete_since =
                self.complete_since.max(time_of(&receipt.command_id).map_or(0, |made| made + 1));
            self.bytes -= bytes;
            let left =
                self.bytes_by_actor.remove(&receipt.actor_id).unwrap_or(0).saturating_sub(bytes);
            self.bytes_by_actor.extend((left > 0).then_some((receipt.actor_id, left)));
        }
    }
}

/// An agent's report states facts, and the agent states them again if a late one has undone them. So it needs no receipt.
pub fn needs_receipt(command: &Command) -> bool {
    !command
        .actions
        .iter()
        .all(|action| matches!(action.kind, Some(Kind::ReportPod(_) | Kind::ReportNode(_))))
}

/// The one spelling of a command id that is stored and compared.
pub fn canonical_id(id: &str) -> Result<String, Refusal> {
    let uuid =
        Uuid::try_parse(id).ok().filter(|uuid| uuid.get_version() == Some(Version::SortRand));
    let refusal =
        || Refusal::invalid("it is not a UUIDv7; make a new one for each command").within("id");
    uuid.map(|uuid| uuid.to_string()).ok_or_else(refusal)
}

impl Packed {
    fn new(encoded: Vec<u8>) -> Self {
        let mut deflated = Vec::new();
        let deflate =
            |into| DeflateEncoder::new(encoded.as_slice(), Compression::new(2)).read_to_end(into);
        match encoded.len() >= DEFLATED_FROM_BYTES && deflate(&mut deflated).is_ok() {
            true => Self::Deflated(Bytes::copy_from_slice(&deflated)),
            false => Self::Encoded(encoded.into()),
        }
    }

    fn open(&self) -> Receipt {
        let mut inflated = Vec::new();
        let encoded = match self {
            Self::Encoded(bytes) => bytes,
            Self::Deflated(bytes) => DeflateDecoder::new(&**bytes)
                .read_to_end(&mut inflated)
                .map_or(&[][..], |_| &inflated),
        };
        Receipt::decode(encoded).unwrap_or_default()
    }
}

fn time_of(id: &str) -> Option<Time> {
    Time::try_from(Uuid::try_parse(id).ok()?.as_u128() >> 80).ok()
}

#[cfg(test)]
mod tests {
    use allot_bus_schemas::ActionResult;

    use super::*;

    #[test]
    fn the_answer_to_many_actions_is_kept_small_and_recalled_whole() {
        let result = |id| ActionResult {
            kind: "Training".into(),
            name: format!("job-{id}"),
            id,
            ..Default::default()
        };
        let reply = Reply { results: (50_000..50_200).map(result).collect(), ..Reply::default() };
        let (mut receipts, id) = (Receipts::default(), "00000000-0000-7000-8000-000000000000");
        receipts.remember(&Receipt {
            command_id: id.into(),
            reply: Some(reply.clone()),
            ..Receipt::default()
        });
        assert!(
            matches!(receipts.by_id.get_min(), Some((_, Packed::Deflated(own))) if own.len() < receipts.bytes / 4)
        );
        assert_eq!(receipts.recall("", 0, id, &[], 0, 0), Ok(Some(reply)));
    }

    #[test]
    fn floods_leave_room_for_other_senders() {
        let (mut receipts, mut sent) = (Receipts::default(), 0_u64);
        let id = |number: u64| format!("00000000-0000-7000-8000-{number:012x}");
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
