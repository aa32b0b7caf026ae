//! Whether a new inference replica can start only if an old one stops first.

use allot_domain::workloads::Workload;

use crate::{
    index::{Cap, Horizon, Index, Pool},
    placement::{Overlay, Placer},
};

/// Whether `waiting` fits in none of its pools, but would fit if `running` stopped. Both are in the
/// same project.
pub fn needs_capacity_of(index: &Index, waiting: &Workload, running: &Workload) -> bool {
    let pools = || waiting.pools().filter_map(|id| index.pools.get(&id));
    if pools().any(|pool| fits(pool, waiting, None)) {
        return false;
    }
    pools().any(|pool| running.pool == Some(pool.id) && fits(pool, waiting, Some(running)))
}

/// Whether `waiting` fits on the pool's nodes and within its quotas and limits, once `leaving` has
/// gone.
fn fits(pool: &Pool, waiting: &Workload, leaving: Option<&Workload>) -> bool {
    let mut overlay = Overlay::new(Horizon::Later);
    if let Some(leaving) = leaving {
        overlay.remove_workload(pool, leaving);
    }
    let placer = Placer::new(pool, waiting.shape(), waiting.project(), waiting.id());
    let Some(pods) = placer.place(&mut overlay, &placer.min_pods(), None) else { return false };

    let charge = placer.charge(&pods);
    pool.caps(waiting.project(), waiting.shape()).all(|usage| match leaving {
        // Preemptible work does not count against a quota, so it frees none when it leaves.
        Some(leaving) if usage.cap == Cap::Limit || !leaving.shape().0.preemptible => {
            usage.without(leaving.held()).allows(&charge)
        }
        _ => usage.allows(&charge),
    })
}
