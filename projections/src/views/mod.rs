//! How the state is shown: by name rather than by id, and in people's units.

mod access;
mod nodes;
mod organization;
mod reasons;
mod workloads;

use std::ops::RangeInclusive;

pub(crate) use access::{identity, permits, predefined_role, rules_seen};
use allot_bus_schemas::units::{GPU, to_decimal};
use allot_domain::{Amounts, ClusterId, State, access::Grants};
use allot_scheduler::Explainer;
pub use organization::{by_pool_name, department_name, pool_names};
pub(crate) use reasons::reason;
pub use workloads::workload;
pub(crate) use workloads::{add_urls, exit_code, last_eviction, pods, workload_without_pods};

/// Lists the objects that a caller may see, in a cluster or the account, within a range of ids.
///
/// Each method yields views in order of id, each with its id, so that the list can be paged.
pub(crate) struct Objects<'a> {
    pub explainer: &'a Explainer<'a>,
    pub grants: &'a Grants,
    pub cluster: ClusterId,
    pub ids: RangeInclusive<u64>,
}

impl Objects<'_> {
    fn state(&self) -> &State {
        self.explainer.state()
    }

    fn sees(&self, id: u64) -> bool {
        self.grants.sees(self.state(), id)
    }

    /// Returns `self.ids` as a range of typed ids.
    fn range<Id>(&self, typed: fn(u64) -> Id) -> RangeInclusive<Id> {
        typed(*self.ids.start())..=typed(*self.ids.end())
    }
}

pub(crate) fn gpus(amounts: Amounts) -> f64 {
    to_decimal(amounts.gpu(), GPU)
}

/// Events and the state use empty text for a value that is unset, and views leave it out.
pub(crate) fn non_empty(text: String) -> Option<String> {
    if text.is_empty() { None } else { Some(text) }
}

/// Events and the state use zero for an id or a number that is unset, and views leave it out.
pub(crate) fn non_zero<T: Default + PartialEq>(number: T) -> Option<T> {
    if number == T::default() { None } else { Some(number) }
}
