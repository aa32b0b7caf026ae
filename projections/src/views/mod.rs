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

/// The objects within a range of ids that the caller may see, of one cluster or of the account. Each comes with its id, in order.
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

    fn range<Id>(&self, id: fn(u64) -> Id) -> RangeInclusive<Id> {
        id(*self.ids.start())..=id(*self.ids.end())
    }
}

pub(crate) fn gpus(amounts: Amounts) -> f64 {
    to_decimal(amounts.gpu(), GPU)
}
