//! Dropping every victim that a finished search can do without.
//!
//! The search chooses victims for one pod at a time, so a later victim can make an earlier one
//! unnecessary. Each victim is put back in turn, the last one chosen first, and keeps running if
//! the preemptor (the waiting workload) still fits. That only leaves the victim's project holding
//! more, so the evictions that remain are still justified.

use std::mem;

use allot_domain::Amounts;

use super::search::{Search, Victim};
use crate::index::Update;

/// Placing the preemptor afresh for each victim is quadratic, so a plan with more victims or pods
/// than this keeps its placement.
const MAX_SIZE_TO_REARRANGE: usize = 64;

impl<'a> Search<'a> {
    pub(super) fn reprieve(&mut self) {
        let victims = mem::take(&mut self.victims);
        let may_rearrange =
            victims.len() > 1 && victims.len().max(self.placed.len()) <= MAX_SIZE_TO_REARRANGE;
        let mut charge = self.charge();
        for victim in victims.into_iter().rev() {
            // A replica cannot stay when the rest of its workload goes.
            let candidate = &victim.candidate;
            if candidate.replica.is_some() && self.is_wholly_evicted(candidate.workload.id()) {
                self.victims.push(victim);
                continue;
            }

            self.update_totals(Update::Remove, &victim);
            if self.is_within_limits(&charge) {
                if !self.is_in_the_way(&victim) {
                    continue;
                }
                if may_rearrange && self.try_to_rearrange() {
                    charge = self.charge();
                    continue;
                }
            }
            self.update_totals(Update::Add, &victim);
            self.victims.push(victim);
        }
        self.victims.reverse();
    }

    fn is_within_limits(&self, charge: &Amounts) -> bool {
        self.policy.overrun(charge, &self.released).is_none()
    }

    /// Whether a victim that has been put back overcommits one of its nodes.
    fn is_in_the_way(&self, victim: &Victim<'a>) -> bool {
        let pool = self.preemptor.placer.pool;
        let mut hosts = victim.pods.iter().filter_map(|pod| pool.hosts.get(&pod.node));
        hosts.any(|host| self.overlay.free(host).is_overcommitted())
    }

    /// Places the preemptor afresh on the nodes that the search has changed. Returns whether that
    /// worked. If it did not, the search is as it was.
    fn try_to_rearrange(&mut self) -> bool {
        let placer = self.preemptor.placer;
        let mut overlay = self.overlay.clone();
        placer.unplace(&mut overlay, &self.placed);
        let hosts: Vec<_> =
            overlay.changed_nodes().filter_map(|id| placer.pool.hosts.get(&id)).collect();
        let Some(placed) = placer.place(&mut overlay, &placer.min_pods(), Some(&hosts)) else {
            return false;
        };
        if !self.is_within_limits(&placer.charge(&placed)) {
            return false;
        }
        self.placed = placed;
        self.overlay = overlay;
        true
    }
}
