//! The answers to recent commands, which make sending a command again safe.

use std::sync::Arc;

use allot_bus_schemas::{
    Command, ErrorCode, Receipt, Refusal, Reply,
    action::Kind,
    limits::{CLOCK_LEAD_MS, COMMAND_MEMORY_MS, MIB},
    units::format_duration,
};
use imbl::OrdMap;
use prost::Message;
use serde::{Deserialize, Serialize};
use uuid::{Uuid, Version};

use crate::Time;

/// Room for about 400,000 single actions. Beyond it commands are `busy`, since forgetting early would apply one twice.
const MOST_BYTES: usize = 64 * MIB;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Receipts {
    /// By command id and login. A UUIDv7 starts with its time, so the oldest comes first.
    by_id: OrdMap<(String, String), Arc<Receipt>>,
    bytes: usize,
}

impl Receipts {
    /// The first answer if this is a retry, and `None` if the command is new and may be decided.
    pub fn recall(&self, login: &str, id: &str, digest: &[u8], now: Time) -> Result<Option<Reply>, Refusal> {
        check_age(id, now)?;
        match self.by_id.get(&(id.to_owned(), login.to_owned())) {
            Some(receipt) if receipt.digest == digest => Ok(receipt.reply.clone()),
            Some(_) => Err(Refusal::conflict(format!("the id {id} was used for another command; use a new id"))),
            None if self.bytes >= MOST_BYTES => Err(Refusal::new(
                ErrorCode::Busy,
                "too many commands have arrived in the last 15 minutes; try again shortly",
            )),
            None => Ok(None),
        }
    }

    pub fn remember(&mut self, receipt: &Receipt) {
        let key = (receipt.command_id.clone(), receipt.login.clone());
        if !self.by_id.contains_key(&key) {
            self.bytes += receipt.encoded_len();
            self.by_id.insert(key, Arc::new(receipt.clone()));
        }
    }

    pub fn has_older_than(&self, time: Time) -> bool {
        self.by_id.get_min().is_some_and(|((id, _), _)| time_of(id).is_none_or(|made| made < time))
    }

    pub(crate) fn forget_before(&mut self, time: Time) {
        while self.has_older_than(time) {
            let oldest = self.by_id.get_min().map(|(key, _)| key.clone());
            self.bytes -= oldest.and_then(|key| self.by_id.remove(&key)).map_or(0, |receipt| receipt.encoded_len());
        }
    }
}

/// An agent's report states a fact about one attempt, so repeating it changes nothing and it needs no receipt.
pub fn needs_receipt(command: &Command) -> bool {
    !command.actions.iter().all(|action| matches!(action.kind, Some(Kind::ReportPod(_) | Kind::ReportNode(_))))
}

/// The one spelling of a command id that is stored and compared.
pub fn canonical_id(id: &str) -> Result<String, Refusal> {
    let uuid = Uuid::try_parse(id).ok().filter(|uuid| uuid.get_version() == Some(Version::SortRand));
    let refusal = || Refusal::invalid("it is not a UUIDv7; make a new one for each command").within("id");
    uuid.map(|uuid| uuid.to_string()).ok_or_else(refusal)
}

fn time_of(id: &str) -> Option<Time> {
    Time::try_from(Uuid::try_parse(id).ok()?.as_u128() >> 80).ok()
}

fn check_age(id: &str, now: Time) -> Result<(), Refusal> {
    let age = now - time_of(id).unwrap_or_default();
    let problem = if age > COMMAND_MEMORY_MS {
        format!(
            "it is {} old, and answers are kept for {}; see in `allot history` whether the command took effect, \
             check the sender's clock, and use a new id",
            format_duration(age),
            format_duration(COMMAND_MEMORY_MS)
        )
    } else if -age > CLOCK_LEAD_MS {
        format!("it is dated {} in the future; set the sender's clock right", format_duration(-age))
    } else {
        return Ok(());
    };
    Err(Refusal::invalid(problem).within("id"))
}
