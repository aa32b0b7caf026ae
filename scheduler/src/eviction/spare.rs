//! Letting off every victim whom the finished plan can do without.

use std::mem;

use super::search::{Search, Victim};

/// Placing the newcomer afresh for each victim is quadratic, so larger plans keep their places.
const MAX_TO_REARRANGE: usize = 64;

impl<'a> Search<'a> {
    /// The least expendable are asked first. Sparing one only leaves its side holding more, so the rest stay allowed.
    pub(super) fn spare(&mut self) {
        let victims = mem::take(&mut self.victims);
        let rearrange =
            victims.len() > 1 && victims.len().max(self.placed.len()) <= MAX_TO_REARRANGE;
        let mut charge = self.charge();
        for victim in victims.into_iter().rev() {
            // A replica cannot stay when the rest of its workload goes.
            if victim.unit.replica.is_none() || !self.is_wholly_taken(victim.unit.workload.id()) {
                self.count(&victim, false);
                if self.judge.overreach(&charge, &self.released).is_none() {
                    if !self.is_in_the_way(&victim) {
                        continue;
                    }
                    if rearrange && self.place_afresh() {
                        charge = self.charge();
                        continue;
                    }
                }
                self.count(&victim, true);
            }
            self.victims.push(victim);
        }
        self.victims.reverse();
    }

    fn is_in_the_way(&self, victim: &Victim<'a>) -> bool {
        let hosts = victim.pods.iter().filter_map(|pod| self.case.placer.pool.hosts.get(&pod.node));
        hosts.into_iter().any(|host| self.draft.room(host).is_overdrawn())
    }

    fn place_afresh(&mut self) -> bool {
        let placer = self.case.placer;
        let mut draft = self.draft.clone();
        placer.take_back(&mut draft, &self.placed);
        let touched: Vec<_> = draft.changed().filter_map(|id| placer.pool.hosts.get(&id)).collect();
        let Some(placed) = placer.place(&mut draft, &placer.minimum(), Some(&touched)) else {
            return false;
        };
        let before = mem::replace(&mut self.placed, placed);
        if self.judge.overreach(&self.charge(), &self.released).is_some() {
            self.placed = before;
            return false;
        }
        self.draft = draft;
        true
    }
}
