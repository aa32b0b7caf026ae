//! A journal of the nodes that have lately gained capacity.
//!
//! A workload that did not fit can fit later only if some node has gained capacity since. It
//! remembers the journal's position, and then looks at those nodes instead of the whole pool.

use std::collections::VecDeque;

use allot_domain::{NodeId, ProjectId, WorkloadId};

use super::{Horizon, Host};

/// Reading more entries than this takes about as long as searching afresh.
const MAX_ENTRIES: usize = 1_024;

/// A node as it was when it gained capacity. A waiting workload can skip most gains from this
/// summary alone, because the node cannot have more to offer until its next gain.
#[derive(Clone, Copy, Default)]
pub struct Gain {
    pub node: NodeId,
    /// In millionths of a GPU, at [`Horizon::Later`].
    pub free_gpu: u64,
    pub reserved_by: Option<WorkloadId>,
    /// A Bloom filter of the projects that have preemptible work there.
    projects: u64,
}

impl Gain {
    pub(super) fn on(host: &Host) -> Self {
        Self {
            node: host.id(),
            free_gpu: host.free_gpu(host.free(Horizon::Later)),
            reserved_by: host.reserved_by,
            projects: host
                .residents
                .iter()
                .fold(0, |bits, resident| bits | bit_of(resident.project)),
        }
    }

    pub fn might_have_victims_in(&self, project: ProjectId) -> bool {
        self.projects & bit_of(project) != 0
    }
}

fn bit_of(project: ProjectId) -> u64 {
    1 << (project.0 % u64::from(u64::BITS))
}

#[derive(Clone, Default)]
pub struct Gains {
    latest: VecDeque<Gain>,
    position: u64,
}

impl Gains {
    /// Returns how many gains there have ever been.
    pub fn position(&self) -> u64 {
        self.position
    }

    pub(super) fn record(&mut self, gain: Gain) {
        if self.latest.len() == MAX_ENTRIES {
            self.latest.pop_front();
        }
        self.latest.push_back(gain);
        self.position += 1;
    }

    /// Returns the gains since `position`, the latest first, or `None` if the
    /// journal no longer reaches back that far. A node can appear several times.
    pub fn since(&self, position: u64) -> Option<impl Iterator<Item = &Gain>> {
        let count = (self.position - position) as usize;
        if count > self.latest.len() {
            return None;
        }
        Some(self.latest.iter().rev().take(count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_that_is_too_old_gets_no_answer_rather_than_a_partial_one() {
        let mut gains = Gains::default();
        for node in 0..=MAX_ENTRIES as u64 {
            gains.record(Gain { node: NodeId(node), ..Gain::default() });
        }
        assert!(gains.since(0).is_none());
        assert_eq!(gains.since(1).unwrap().count(), MAX_ENTRIES);
        let last = gains.since(gains.position() - 1).unwrap();
        assert_eq!(Vec::from_iter(last.map(|gain| gain.node)), [NodeId(MAX_ENTRIES as u64)]);
    }
}
