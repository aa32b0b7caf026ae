//! Recognising a submission that is written exactly like an earlier one.

use allot_bus_schemas::{SubmitWorkload, Values};
use prost::Message;
use sha2::{Digest, Sha256};

use crate::secrets::{conceal, holders};

/// The hash of a submission without the values of its environment variables, and those values. The
/// hash is stored unencrypted in the log, so it must not let anyone test guesses at a variable's
/// value.
pub(super) struct Fingerprint {
    pub hash: Vec<u8>,
    values: Values,
}

impl Fingerprint {
    pub fn of(submit: &SubmitWorkload) -> Self {
        let mut copy = SubmitWorkload { if_absent: false, ..submit.clone() };
        let mut values = Values::default();
        for (holder, spec) in
            holders([&mut copy.spec, &mut copy.master_spec, &mut copy.leader_spec])
        {
            conceal(holder, spec, &mut values);
        }
        Self { hash: Sha256::digest(copy.encode_to_vec()).to_vec(), values }
    }

    pub fn has_values(&self) -> bool {
        !self.values.values.is_empty()
    }

    /// Compares this fingerprint with a stored workload's hash and decrypted values. A variable
    /// that the workload lacks was left out when it was submitted, so its value makes no
    /// difference.
    pub fn matches(&self, stored_hash: &[u8], stored: &Values) -> bool {
        let is_unchanged = |(slot, value)| stored.values.get(slot).is_none_or(|old| old == value);
        self.hash == stored_hash && self.values.values.iter().all(is_unchanged)
    }
}
