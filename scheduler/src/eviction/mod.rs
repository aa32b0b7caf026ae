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
mod succession;

use std::{cell::Cell, collections::BTreeMap, iter::repeat};

use allot_bus_schemas::{Eviction, Placement};
use allot_domain::{Amounts, State, Time, WorkloadId};
pub use judge::Grounds;
use judge::Judge;
use search::{Preference, Search};
pub use succession::needs_place_of;

use crate::{
    index::{Entry, Host},
    placement::Placer,
};

/// A waiting workload's case for room in one pool.
pub struct Case<'a> {
    pub state: &'a State,
    pub entries: &'a BTreeMap<WorkloadId, Entry>,
    pub placer: Placer<'a>,
    pub request: Amounts,
    pub now: Time,
    /// When the first tenant that was passed over for its youth, or for a recent restart, may be evicted.
    pub retry_at: Cell<Option<Time>>,
}

pub struct Plan {
    pub room: Placement,
    /// Those with `pods` are an elastic workload's extra replicas.
    pub evictions: Vec<Eviction>,
    /// Where the victims of a consolidation start again.
    pub moves: Vec<Placement>,
}

/// A gang's search that runs out of victims is run again without its first one, this often, if it had few.
const RETRIES: usize = 4;
const MAX_VICTIMS_TO_RETRY: usize = 16;

impl Case<'_> {
    /// The best plan that evicts on these grounds.
    pub fn evict(&self, grounds: Grounds) -> Option<Plan> {
        self.best_search(grounds, Vec::new()).map(Search::into_plan)
    }

    /// It keeps to a required level, and goes to a lower one if that evicts no more.
    fn best_search(&self, grounds: Grounds, exempt: Vec<WorkloadId>) -> Option<Search<'_>> {
        let judge = Judge::new(self, grounds, exempt)?;
        let best_at = |depth| {
            self.placer
                .domains_at(depth)
                .iter()
                .filter_map(|domain| self.search(&judge, Some(domain)))
                .min_by_key(Search::cost)
        };
        let depths = self.placer.depths()?;
        let widest = if *depths.start() == 0 {
            self.search(&judge, None)
        } else {
            best_at(*depths.start())
        }?;
        let tighter =
            depths.skip(1).filter(|_| self.placer.shape.minimum().len() > 1).collect::<Vec<_>>();
        tighter
            .into_iter()
            .rev()
            .filter_map(best_at)
            .find(|search| search.cost().is_as_mild_as(&widest.cost()))
            .or(Some(widest))
    }

    /// A gang can use up what a side owes on its first nodes, where other victims would have sufficed for all of it.
    fn search<'s>(&'s self, judge: &Judge<'s>, among: Option<&[&'s Host]>) -> Option<Search<'s>> {
        let mut judge = judge.clone();
        let moving = judge.grounds == Grounds::Consolidation;
        let later = if self.placer.shape.minimum().len() > 1 { RETRIES } else { 0 };
        let preferences = (!moving)
            .then_some(Preference::Expendable)
            .into_iter()
            .chain(repeat(Preference::FewestGpus));
        for preference in preferences.take(1 + later) {
            match Search::new(self, judge.clone(), preference).run(among) {
                Ok(search) => return Some(search),
                Err(victims) if victims.is_empty() => return None,
                Err(_) if preference == Preference::Expendable => {}
                Err(victims) if victims.len() > MAX_VICTIMS_TO_RETRY => return None,
                Err(victims) => judge.exempt.push(victims[0]),
            }
        }
        None
    }

    /// Whether what was placed then has had the pool's minimum runtime.
    fn is_of_age(&self, placed_at: Time) -> bool {
        self.has_come(placed_at + self.placer.pool.rules.min_runtime)
    }

    /// Whether that time has come. If not, the case is tried again then.
    fn has_come(&self, time: Time) -> bool {
        if self.now < time {
            self.retry_at.set(Some(self.retry_at.get().map_or(time, |other| other.min(time))));
        }
        self.now >= time
    }
}
