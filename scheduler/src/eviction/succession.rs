//! Whether a new inference replica could start in the place of an old one.

use allot_domain::{Amounts, workloads::Workload};

use crate::{
    index::{Cap, Horizon, Index, Pool},
    placement::{Draft, Placer},
};

/// Whether `waiting` fits in none of its pools now, but would fit if `running`, of the same project, left.
pub fn needs_place_of(index: &Index, waiting: &Workload, running: &Workload) -> bool {
    let pools = || waiting.pools().filter_map(|id| index.pools.get(&id));
    !pools().any(|pool| fits(pool, waiting, None))
        && pools().any(|pool| running.pool == Some(pool.id) && fits(pool, waiting, Some(running)))
}

fn fits(pool: &Pool, waiting: &Workload, leaving: Option<&Workload>) -> bool {
    let mut draft = Draft::new(Horizon::Later);
    let mut released = Amounts::ZERO;
    if let Some(leaving) = leaving {
        released = leaving.held();
        for pod in leaving.pods.iter().filter(|pod| pod.is_held()) {
            if let Some(host) = pool.hosts.get(&pod.node) {
                host.give_back(draft.room_mut(host), leaving.shape().pod(pod.index), &pod.gpus);
            }
        }
    }
    let placer = Placer::new(pool, waiting.shape(), waiting.project(), waiting.id());
    let Some(pods) = placer.place(&mut draft, &placer.minimum(), None) else { return false };
    let charge = placer.charge(&pods);
    pool.caps(waiting.project(), waiting.shape().0.preemptible).all(|(cap, queue)| {
        let (held, bound) = queue.against(cap);
        // Preemptible work does not count against the quota, so its leaving frees none.
        let is_counted =
            cap == Cap::Limit || leaving.is_some_and(|leaving| !leaving.shape().0.preemptible);
        let others = if is_counted { held - released } else { held };
        others.stays_within(&charge, &bound)
    })
}
