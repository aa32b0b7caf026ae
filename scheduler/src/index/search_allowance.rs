//! A bound on the work that a pool spends on repeating searches for victims that have failed.
//!
//! This is a token bucket, in the units of [`Effort`](crate::effort::Effort). It is refilled once a
//! second, and once for each input to the cluster, such as a submission or a node change. The
//! scheduler's work thus stays in proportion to the site's activity, however many workloads wait.
//! It uses the log's time, so it is deterministic.

use allot_domain::Time;

/// One refill is enough to count the slots on every node this many times, which takes about a
/// millisecond for 1,000 nodes.
const REFILL_PER_NODE: u64 = 6;

/// A small pool gets the refill of one with this many nodes, which is more than it ever needs.
const MIN_NODES: u64 = 1_000;

/// The bucket holds this many refills, so that a burst of changes delays no search.
const MAX_REFILLS: u64 = 20;

const REFILL_INTERVAL_MS: i64 = 1_000;

#[derive(Clone, Default)]
pub struct SearchAllowance {
    /// How far the bucket is from full.
    spent: u64,
    capacity: u64,
    refilled_at: Time,
    inputs_seen: u64,
}

impl SearchAllowance {
    /// `inputs` is the state's count of inputs.
    pub fn refill(&mut self, now: Time, inputs: u64, node_count: usize) {
        let intervals = (now - self.refilled_at).max(0) / REFILL_INTERVAL_MS;
        let refills = intervals.unsigned_abs() + inputs.saturating_sub(self.inputs_seen);
        let units_per_refill = REFILL_PER_NODE * (node_count as u64).max(MIN_NODES);
        self.spent = self.spent.saturating_sub(refills.saturating_mul(units_per_refill));
        self.capacity = MAX_REFILLS * units_per_refill;
        self.refilled_at += intervals * REFILL_INTERVAL_MS;
        self.inputs_seen = inputs;
    }

    pub fn is_spent(&self) -> bool {
        self.spent >= self.capacity
    }

    /// A search may overdraw the allowance, so that even the largest one gets its turn.
    pub fn spend(&mut self, units: u64) {
        self.spent += units;
    }

    pub fn next_refill_at(&self) -> Time {
        self.refilled_at + REFILL_INTERVAL_MS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REFILL: u64 = REFILL_PER_NODE * MIN_NODES;

    #[test]
    fn an_overdrawn_allowance_is_paid_back_by_inputs_and_by_time() {
        let mut allowance = SearchAllowance::default();
        allowance.refill(0, 0, 1);
        allowance.spend((MAX_REFILLS + 2) * REFILL);
        assert_eq!(allowance.next_refill_at(), 1_000);

        allowance.refill(1_999, 1, 1);
        assert!(allowance.is_spent());
        allowance.refill(2_000, 1, 1);
        assert!(!allowance.is_spent());
    }

    #[test]
    fn a_quiet_time_saves_up_no_more_than_the_bucket_holds() {
        let mut allowance = SearchAllowance::default();
        allowance.refill(86_400_000, 0, 1);
        allowance.spend(MAX_REFILLS * REFILL);
        allowance.refill(86_400_000, 0, 1);
        assert!(allowance.is_spent());
    }
}
