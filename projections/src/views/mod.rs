//! How the state is shown: by name rather than by id, and in people's units.

mod nodes;
mod organization;
mod workloads;

use std::ops::RangeInclusive;

use allot_bus_schemas::units::{GPU, to_decimal};
use allot_domain::{Amounts, ClusterId};
use allot_scheduler::Explainer;
pub use organization::{by_pool_name, department_name, pool_names};
pub use workloads::workload;
pub(crate) use workloads::{exit_code, last_eviction, pods, workload_without_pods};

/// A cluster's objects within a range of ids. Each comes with its id, in order.
pub(crate) struct Objects<'a> {
    pub explainer: &'a Explainer<'a>,
    pub cluster: ClusterId,
    pub ids: RangeInclusive<u64>,
}

impl Objects<'_> {
    fn range<Id>(&self, id: fn(u64) -> Id) -> RangeInclusive<Id> {
        id(*self.ids.start())..=id(*self.ids.end())
    }
}

pub(crate) fn gpus(amounts: Amounts) -> f64 {
    to_decimal(amounts.gpu(), GPU)
}
