//! Small methods on the generated messages and enums.

use crate::{
    EndCause, EvictionRule, Finding, LogHead, Phase, PodEnd, Purpose, Refusal, Sharing, features,
};

impl Sharing {
    /// Returns the feature that a node needs in order to share a GPU in this way.
    pub fn feature(self) -> &'static str {
        if self.leases.is_some() {
            features::TIME_SLICING
        } else if self.swap.is_some() {
            features::SWAP
        } else {
            features::COOPERATIVE_LIMITS
        }
    }
}

impl Phase {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Completed | Self::Failed)
    }
}

impl EvictionRule {
    /// Whether the scheduler evicted the victim for another workload. The other rules are for
    /// evictions that the victim's node causes.
    pub fn is_preemption(self) -> bool {
        matches!(
            self,
            Self::Consolidation
                | Self::AboveFairShare
                | Self::AboveQuota
                | Self::Priority
                | Self::Guest
        )
    }
}

impl Purpose {
    /// Whether a user opens the tunnel to stored files, rather than to a running pod.
    pub fn is_copy(self) -> bool {
        matches!(self, Self::CopyIn | Self::CopyOut)
    }
}

impl PodEnd {
    pub fn is_success(&self) -> bool {
        self.cause() == EndCause::Exited && self.exit_code == Some(0)
    }
}

impl Finding {
    pub fn new(code: &str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { code: code.to_owned(), message: message.into(), remedy: remedy.into() }
    }
}

impl LogHead {
    /// Decodes the commit's hash. It refuses a position of 0, and a hash that is not a SHA-256 in
    /// hexadecimal.
    pub fn hash(&self) -> Result<[u8; 32], Refusal> {
        let mut hash = [0; 32];
        if self.position == 0 || hex::decode_to_slice(&self.commit_hash, &mut hash).is_err() {
            return Err(Refusal::invalid(
                "give a position from 1, and a hash of 64 hexadecimal digits",
            ));
        }
        Ok(hash)
    }
}
