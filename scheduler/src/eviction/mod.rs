//! Preemption: choosing which running work to evict so that a waiting workload fits.
//!
//! The waiting workload is the [`Preemptor`]. The [`policy`] says which work it may evict, and
//! ranks that work from the most expendable up. A [`Search`] places the preemptor's pods one at a
//! time: [`node_victims`] finds the most expendable victims that would let one more pod onto a
//! node, and the search takes the node where that costs least. Then [`reprieve`] drops every victim
//! that the finished placement does not need. The result is a [`Plan`].
//!
//! A search only changes its own overlay, a scratch copy of the free capacity, so nothing is
//! evicted unless all of the preemptor then fits. Each victim is checked against the totals that
//! the victims before it leave, so a queue (a project or department in one pool) stops losing work
//! once it is back at its fair share. The search is greedy with a few retries, and can miss a plan
//! that exists for a gang.

mod candidate;
mod consolidate;

mod node_victims;
mod plan;
mod policy;
mod prospects;
mod replacement;
mod reprieve;
mod search;

use std::{cell::Cell, collections::BTreeSet};

use allot_domain::{Amounts, NodeId, State, Time, workloads::Workload};
pub use consolidate::might_consolidate;

pub use plan::Plan;
pub use policy::Mode;
use policy::Policy;
use prospects::Prospects;
pub use replacement::needs_capacity_of;
use search::{Objective, Search};

use crate::{
    earliest,
    effort::Effort,
    index::{Gaps, Host, Index},
    placement::Placer,
};

/// How many times a failed search for a gang is tried again.
const MAX_GANG_RETRIES: usize = 4;

/// A search that failed with more victims than this is not tried again without its first victim.
const MAX_VICTIMS_TO_RETRY: usize = 16;

/// A waiting workload that looks for victims in one pool.
pub struct Preemptor<'a> {
    pub state: &'a State,
    pub index: &'a Index,
    pub placer: Placer<'a>,
    /// The least that the workload would count against its quota and limits in this pool.
    pub request: Amounts,
    pub gaps: Option<Gaps<'a>>,
    pub now: Time,
    /// Receives the time from which work that is protected for now may be evicted.
    pub retry_at: &'a RetryTime,
    pub effort: &'a Effort,
}

/// The earliest time at which an attempt that failed might succeed, even if nothing else changes.
#[derive(Default)]
pub struct RetryTime(Cell<Option<Time>>);

impl RetryTime {
    pub fn get(&self) -> Option<Time> {
        self.0.get()
    }

    pub fn lower_to(&self, time: Time) {
        self.0.set(earliest(self.get(), Some(time)));
    }
}

impl Preemptor<'_> {
    /// Returns the cheapest plan found among those that `mode` allows.
    pub fn plan(&self, mode: Mode) -> Option<Plan> {
        let policy = Policy::new(self, mode)?;
        // A single pod with no required topology level needs no `Prospects`. Its search visits the
        // nodes with the most expendable work first, and often stops early.
        if self.placer.is_single_pod() && self.placer.required_depth() == Some(0) {
            return self.search(&policy, None, &BTreeSet::new()).map(Search::into_plan);
        }
        let prospects =
            self.prospects(&policy.nodes_with_victims(), |resident| policy.might_evict(resident))?;
        self.best_search(&policy, &prospects).map(Search::into_plan)
    }

    /// Searches at the topology level that the workload requires. A gang then moves to the tightest
    /// level at which its evictions are no worse.
    fn best_search<'s>(
        &'s self,
        policy: &Policy<'s>,
        prospects: &Prospects<'_>,
    ) -> Option<Search<'s>> {
        let best_at = |depth| {
            let searches = prospects.domains_at(depth).into_iter().filter_map(|number| {
                let hosts = self.placer.pool.hosts_in_domain(depth, number);
                self.search(policy, Some(&hosts), &prospects.nodes)
            });
            searches.min_by_key(Search::cost)
        };
        let (required_depth, preferred_depth) = self.placer.depths()?.into_inner();
        let widest = match required_depth {
            0 => self.search(policy, None, &prospects.nodes)?,
            depth => best_at(depth)?,
        };
        if self.is_gang() {
            for depth in (required_depth + 1..=preferred_depth).rev() {
                if let Some(tighter) = best_at(depth)
                    && tighter.cost().is_no_worse_than(&widest.cost())
                {
                    return Some(tighter);
                }
            }
        }
        Some(widest)
    }

    /// Searches `among` some nodes, or in the whole pool. `promising` is as for [`Search::run`].
    ///
    /// A gang's first pods can use up all that may be reclaimed from a queue, where other victims
    /// would have sufficed for the whole gang. So a gang's search is retried: first for the fewest
    /// GPUs, and then each time without the first victim of the search that failed.
    fn search<'s>(
        &'s self,
        policy: &Policy<'s>,
        among: Option<&[&'s Host]>,
        promising: &BTreeSet<NodeId>,
    ) -> Option<Search<'s>> {
        let mut policy = policy.clone();
        let mut objective = match policy.mode {
            Mode::Consolidation => Objective::FewestGpus,
            _ => Objective::MostExpendable,
        };
        let retries = if self.is_gang() { MAX_GANG_RETRIES } else { 0 };
        for _ in 0..=retries {
            let mut search = Search::new(self, policy.clone(), objective);
            if search.run(among, promising).is_some() {
                return Some(search);
            }
            let first_victim = search.victims.first()?.candidate.workload.id();
            if objective == Objective::MostExpendable {
                objective = Objective::FewestGpus;
            } else if search.victims.len() <= MAX_VICTIMS_TO_RETRY {
                policy.exempt.push(first_victim);
            } else {
                return None;
            }
        }
        None
    }

    fn is_gang(&self) -> bool {
        self.placer.shape.minimum().len() > 1
    }

    fn reserved_nodes(&self) -> impl Iterator<Item = NodeId> {
        let reservation = self.workload().and_then(|workload| workload.reservation.as_ref());
        let ids = reservation.map_or(&[][..], |reservation| &reservation.node_ids);
        ids.iter().copied().map(NodeId)
    }

    fn workload(&self) -> Option<&Workload> {
        self.state.workloads.get(&self.placer.workload).map(|workload| &**workload)
    }

    /// Whether work that was placed at this time has had the pool's minimum runtime.
    fn has_had_min_runtime(&self, placed_at: Time) -> bool {
        self.is_due(placed_at + self.placer.pool.rules.min_runtime)
    }

    /// Whether this time has come. If it has not, a retry is requested for then.
    fn is_due(&self, time: Time) -> bool {
        if self.now < time {
            self.retry_at.lower_to(time);
        }
        self.now >= time
    }
}
