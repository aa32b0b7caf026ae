//! Why a workload waits. This module finds the kind of reason, and the sibling modules word each
//! kind.

use allot_bus_schemas::{Reason, units::format_duration};
use allot_domain::{
    NodeId, WorkloadId,
    access::Grants,
    workloads::{Stage, Workload},
};

use super::{Explainer, message::Explanation};
use crate::{
    index::{Barrier, Group, Pool, PoolChoice},
    pass::{Cooldown, cooldown_of},
    placement::nodes_of,
};

/// An explanation covers at most this many of a workload's pools.
const MAX_POOLS_EXPLAINED: usize = 3;

const WAIT_FOR_GRACE_PERIOD: &str = "nothing is needed; that takes at most the grace period";

impl Explainer<'_> {
    /// Explains why a workload waits. The reason names only the workloads that `grants` may see, or
    /// all of them if there are no grants.
    pub fn why_waiting(&self, workload: &Workload, grants: Option<&Grants>) -> Option<Reason> {
        Some(self.explain_workload(workload)?.render(self.state, grants))
    }

    fn explain_workload(&self, workload: &Workload) -> Option<Explanation> {
        if workload.stage != Stage::Waiting {
            return None;
        }
        if let Some(placement) = &workload.held_placement {
            let nodes = self.name_nodes(nodes_of(&placement.pods));
            let message = format!("capacity is held for it on {nodes}, where pods are stopping");
            return Some(Explanation::new("waiting-for-eviction", message, WAIT_FOR_GRACE_PERIOD));
        }
        if workload.has_live_pods() {
            let message = "the pods of its last attempt are still stopping";
            return Some(Explanation::new("waiting-for-eviction", message, WAIT_FOR_GRACE_PERIOD));
        }

        let id = self.index.entries.get(&workload.id())?.group?;
        let group = self.index.groups.by_id.get(&id)?;
        let mut cache = self.explanations.borrow_mut();
        let mut explanation = cache.entry(id).or_insert_with(|| self.explain_group(group)).clone();

        if let Some(reservation) = &workload.reservation {
            let nodes = self.name_nodes(reservation.node_ids.iter().copied().map(NodeId));
            explanation.message.push(format!("; it has reserved {nodes}"));
            explanation.remedy =
                "wait; it starts when the work that was on those nodes before it reserved them \
                 has ended"
                    .to_owned();
        }
        match cooldown_of(self.state, self.index, workload, self.now) {
            Some(Cooldown::Until(time)) => explanation.message.push(format!(
                "; it preempted other work and was then evicted itself, so it may not preempt \
                 again for {}",
                format_duration(time - self.now)
            )),
            Some(Cooldown::UntilNextInput) => explanation.message.push(
                "; it has preempted other work already, and may do so again once a workload, a \
                 node or a setting changes",
            ),
            None => {}
        }
        Some(explanation)
    }

    /// Explains why a group of identical workloads waits in each of its most promising pools. The
    /// first pool gives the code and the remedy.
    fn explain_group(&self, group: &Group) -> Explanation {
        let mut choices: Vec<_> = group.choices.iter().collect();
        choices.sort_by_key(|choice| match choice.barrier {
            None => 0,
            Some(Barrier::ExceedsCap(_)) => 1,
            Some(Barrier::NeverFits) => 2,
        });
        let mut explanations = choices.into_iter().take(MAX_POOLS_EXPLAINED).filter_map(|choice| {
            Some(self.explain_in_pool(group, self.index.pools.get(&choice.pool)?, choice))
        });
        let Some(mut first) = explanations.next() else {
            let message = "all of its pools have been deleted";
            return Explanation::new("never-fits", message, "delete it, and submit it again");
        };
        for other in explanations {
            first.message.push("; also ");
            first.message.append(other.message);
        }
        first
    }

    fn explain_in_pool(&self, group: &Group, pool: &Pool, choice: &PoolChoice) -> Explanation {
        let placer = group.placer(pool, WorkloadId::default());
        let violation = match choice.barrier {
            Some(Barrier::NeverFits) => return self.explain_never_fits(placer),
            Some(Barrier::ExceedsCap(violation)) => Some(violation),
            None => placer.cap_violation(&choice.request),
        };
        match violation {
            Some(violation) => self.explain_over_cap(pool, violation, &choice.request),
            None => self.explain_no_capacity(placer, &choice.request),
        }
    }
}
