//! Making room: whom to evict so that a waiting workload fits.
//!
//! A [`Search`] goes node by node. For each it asks [`offer`] for the most expendable tenants whose leaving would let one
//! more pod in, and takes the node where that costs least. [`judge`] holds the rules
//! of who may be a victim, and [`spare`] lets off everyone whom the finished plan can do without.

mod consolidate;
mod judge;
mod offer;
mod search;
mod spare;

use std::{cell::Cell, collections::BTreeMap};

use allot_bus_schemas::{Eviction, Placement};
use allot_domain::{Amounts, State, Time, WorkloadId};
pub use judge::Grounds;
use search::{Preference, Search};

use crate::{index::Entry, placement::Placer};

/// A waiting workload's case for room in one pool.
pub struct Case<'a> {
    pub state: &'a State,
    pub entries: &'a BTreeMap<WorkloadId, Entry>,
    pub placer: Placer<'a>,
    pub request: Amounts,
    pub now: Time,
    /// When the first tenant that was passed over for its youth comes of age.
    pub retry_at: Cell<Option<Time>>,
}

pub struct Plan {
    pub room: Placement,
    /// Those with `pods` are an elastic workload's extra replicas.
    pub evictions: Vec<Eviction>,
    /// Where the victims of a consolidation start again.
    pub moves: Vec<Placement>,
}

impl Case<'_> {
    /// The best plan that evicts on these grounds, within one domain if the workload requires that.
    pub fn evict(&self, grounds: Grounds) -> Option<Plan> {
        self.best_search(grounds, &[]).map(Search::into_plan)
    }

    fn best_search<'s>(&'s self, grounds: Grounds, exempt: &'s [WorkloadId]) -> Option<Search<'s>> {
        let judge = judge::Judge::new(self, grounds, exempt)?;
        let search = |among: Option<&[_]>| {
            let run = |preference| Search::new(self, judge.clone(), preference).run(among);
            match grounds {
                Grounds::Consolidation => run(Preference::FewestGpus),
                // A gang can use up what a side owes on its first nodes, where cheaper ones would have sufficed.
                _ if self.placer.shape.minimum().len() > 1 => {
                    run(Preference::Expendable).or_else(|| run(Preference::FewestGpus))
                }
                _ => run(Preference::Expendable),
            }
        };
        if self.placer.shape.0.required_level.is_empty() {
            return search(None);
        }
        self.placer.required_domains().iter().filter_map(|domain| search(Some(domain))).min_by_key(Search::cost)
    }
}
