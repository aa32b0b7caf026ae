//! Consolidation: defragmenting a pool by restarting preemptible work on other nodes.
//!
//! Consolidation helps when the pool has enough free in total, but not on the same nodes. It is an
//! ordinary search for victims, followed by a new placement for each victim. The plan is used only
//! if every victim gets a placement, so no workload loses its capacity, only the progress since its
//! last checkpoint.

use std::{cmp::Reverse, collections::BTreeSet};

use allot_bus_schemas::{Placement, PodNeeds, units::GPU};
use allot_domain::{
    Amounts, NodeId, WorkloadId,
    workloads::{Pod, Workload, is_fraction},
};

use super::{Mode, Plan, Preemptor, candidate::Candidate, policy::Policy, search::Search};
use crate::{
    index::{Horizon, Host, Resident},
    placement::Placer,
};

/// How many searches are tried. Each leaves alone the victim that the previous search could not
/// place elsewhere.
const MAX_ATTEMPTS: usize = 8;

/// A search looks at one node for each pod, and at most this many more. That leaves a few to choose
/// from in every attempt.
const MAX_SPARE_NODES: usize = 32;

/// A restart costs a job its progress since the last checkpoint, and few jobs go longer than this
/// without saving one.
const MIN_RESTART_INTERVAL_MS: i64 = 3_600_000;

impl Preemptor<'_> {
    /// Whether consolidation has left the workload alone for long enough to restart it again.
    pub(super) fn may_consolidate(&self, workload: &Workload) -> bool {
        workload.consolidated_at.is_none_or(|last| self.is_due(last + MIN_RESTART_INTERVAL_MS))
    }

    /// The caller must have asked [`might_consolidate`] first.
    pub fn plan_consolidation(&self) -> Option<Plan> {
        let pool = self.placer.pool;
        let prospects =
            self.prospects(&self.nodes_to_consolidate(), |resident| self.might_move(resident))?;
        let hosts = pool.hosts_of(prospects.nodes.iter().copied());
        let projects: BTreeSet<_> =
            hosts.flat_map(|host| &host.residents).map(|resident| resident.project).collect();
        let projects = projects.iter().filter_map(|id| pool.projects.get(id));

        let mut policy = Policy::among(self, Mode::Consolidation, projects)?;
        for _ in 0..MAX_ATTEMPTS {
            let mut search = self.best_search(&policy, &prospects)?;
            match search.relocate_victims() {
                Ok(relocations) => return Some(Plan { relocations, ..search.into_plan() }),
                Err(workload) => policy.exempt.push(workload),
            }
        }
        None
    }

    /// Whether the pod is small enough to be restarted, and there might be a place for it.
    pub(super) fn might_move(&self, resident: &Resident) -> bool {
        u128::from(resident.gpu_charge) <= self.request.gpu()
            && self.gaps.is_none_or(|gaps| gaps.might_take(resident))
    }

    /// Returns the nodes on which moving pods away might free enough for one of the workload's.
    ///
    /// A large pool can have many. Only those with the most GPU free are returned then, since they
    /// need the fewest restarts.
    fn nodes_to_consolidate(&self) -> BTreeSet<NodeId> {
        let placer = self.placer;
        let pool = placer.pool;
        let smallest_pod = placer.roles().map(|role| whole_gpus_of(role.needs)).min();
        let hosts: Vec<_> =
            match self.gaps.and_then(|gaps| gaps.nodes_that_might_yield(smallest_pod?)) {
                Some(nodes) => pool.hosts_of(nodes).collect(),
                None => pool.hosts.values().collect(),
            };
        self.effort.add_slot_counts(hosts.len());

        let gains_slots = |host: &&Host| {
            placer.roles().any(|role| {
                let slots = placer
                    .slots_after_evicting(host, role.needs, |resident| self.might_move(resident));
                slots > 0 && slots > placer.slots(host, role.needs, Horizon::Later)
            })
        };
        let mut hosts: Vec<_> = hosts.into_iter().filter(gains_slots).collect();
        // The list is cut only if the workload may go anywhere in the pool (depth 0). If it must
        // stay in one topology domain, the nodes with the most GPU free may be in different ones.
        if placer.required_depth() == Some(0) {
            hosts.sort_by_cached_key(|host| Reverse(host.free_gpu(host.free(Horizon::Later))));
            hosts.truncate(MAX_SPARE_NODES + placer.shape.minimum().len());
        }
        hosts.into_iter().map(Host::id).collect()
    }
}

/// A quick test, which fails only if consolidation cannot make the workload fit.
pub fn might_consolidate(placer: Placer<'_>, request: &Amounts) -> bool {
    let pool = placer.pool;
    // Restarting frees nothing overall, so the pool must have enough free already. The free part of
    // each GPU is rounded down, by at most a millionth of a GPU.
    let max_rounding = pool.capacity.gpu() as u64 / GPU;
    let free = pool.free + Amounts::new(max_rounding, 0, 0);
    if !pool.rules.consolidation || request.above(&free).is_some() {
        return false;
    }
    let Some(gaps) = pool.gaps() else { return true };
    placer
        .roles()
        .all(|role| gaps.might_yield(whole_gpus_of(role.needs) * role.count as u64, role.count))
}

fn whole_gpus_of(pod: &PodNeeds) -> u64 {
    if is_fraction(pod) { 0 } else { pod.gpu_devices.into() }
}

impl Search<'_> {
    /// A quick test that rules out most of the candidates that could not start elsewhere. Only a
    /// whole workload can be restarted.
    pub(super) fn might_relocate(&self, candidate: &Candidate<'_>, host: &Host) -> bool {
        let by_free_gpu = &self.preemptor.placer.pool.by_free_gpu;
        // The added millionth makes up for rounding.
        let max_free_elsewhere = || by_free_gpu.max_free(Some(host.id())) + 1;
        let has_place = |pod: &&Pod| {
            let needs = candidate.workload.shape().pod(pod.index);
            self.preemptor.gaps.is_none_or(|gaps| gaps.might_take_pod(needs))
        };
        candidate.replica.is_none()
            && candidate.pods_on_node.iter().all(has_place)
            && candidate
                .pods_on_node
                .iter()
                .all(|pod| pod.gpus.len() == 1 || u64::from(pod.gpu_charge) <= max_free_elsewhere())
    }

    /// Finds a new placement for every victim, the largest first. The error is the first victim
    /// that cannot be placed.
    fn relocate_victims(&mut self) -> Result<Vec<Placement>, WorkloadId> {
        let mut victims: Vec<_> =
            self.victims.iter().map(|victim| victim.candidate.clone()).collect();
        victims.sort_by_key(|victim| Reverse(victim.releases.gpu()));
        let preemptors_charge = self.charge();
        victims
            .iter()
            .map(|victim| self.relocate(victim, preemptors_charge).ok_or(victim.workload.id()))
            .collect()
    }

    fn relocate(
        &mut self,
        victim: &Candidate<'_>,
        preemptors_charge: Amounts,
    ) -> Option<Placement> {
        let workload = victim.workload;
        if workload.spec().terminate_after_preemption() {
            return None;
        }
        let pool = self.preemptor.placer.pool;
        let shape = workload.shape();
        let placer = Placer::new(pool, shape, workload.project(), workload.id()).without_backfill();

        // An elastic workload restarts at its minimum, but it must be able to grow back.
        let all_pods: Vec<_> = (0..shape.pods_with(workload.replicas())).collect();
        let mut placed = placer.place(&mut self.overlay, &all_pods, None)?;

        // The victim may count for more against its quota on the new GPUs, or a limit may have been
        // lowered since it started.
        let charge = placer.charge(&placed);
        for usage in pool.caps(placer.project, shape) {
            let mut usage = usage.without(victim.releases);
            if self.policy.queues.both().iter().any(|queue| queue.id == usage.queue) {
                usage.held += preemptors_charge;
            }
            if !usage.allows(&charge) {
                return None;
            }
        }
        placed.truncate(shape.minimum().len());
        Some(placer.placement(placed))
    }
}
