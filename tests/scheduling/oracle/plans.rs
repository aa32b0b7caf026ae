//! Checks a preemption plan: the rules must allow each victim, and the plan must need each one.
//!
//! In the log, a plan is a `RoomHeld` event for the preemptor, followed directly by an event for
//! each victim. The victims are judged in that order, each against what its queues (its project and
//! department) hold once the earlier victims have gone.

use std::collections::BTreeMap;

use allot_bus_schemas::{Event, Eviction, EvictionRule, Placement, Resource, change::Kind};
use allot_domain::{
    Amounts, NodeId, PoolId, State, Time, UNLIMITED, WorkloadId,
    organization::PoolRules,
    workloads::{Pod, Workload},
};
use allot_scheduler::{Engine, QueueFigures};

use super::{
    accounting::{FreeCapacity, Queues, charge_of, standings},
    kind_of,
};

/// The quota, share and holdings of each project and department, by its id.
type Standings = BTreeMap<u64, QueueFigures>;

pub struct Plan<'a> {
    /// The state before any of the plan's events.
    state: &'a State,
    now: Time,
    pub evictions: Vec<&'a Eviction>,
    preemptor: &'a Workload,
    /// Where the preemptor will run.
    placement: &'a Placement,
    /// The preemptor's project and department.
    queues: Queues,
    /// What the preemptor's minimum of pods is charged in the pool, before any GPU is chosen.
    request: Amounts,
    /// What the preemptor is charged for the GPUs that the plan chose.
    charge: Amounts,
    before: Standings,
}

/// A workload, and the pods that an eviction takes from it.
struct Victim<'a> {
    workload: &'a Workload,
    queues: Queues,
    pods: Vec<&'a Pod>,
}

impl<'a> Victim<'a> {
    fn of(state: &'a State, eviction: &Eviction) -> Self {
        let workload = state.workload(WorkloadId(eviction.workload_id)).unwrap();
        // An eviction that lists no pods takes them all.
        let pods = workload.pods.iter().filter(|pod| {
            pod.is_charged() && (eviction.pods.is_empty() || eviction.pods.contains(&pod.index))
        });
        Self { workload, queues: Queues::of(state, workload), pods: pods.collect() }
    }

    fn released(&self) -> Amounts {
        self.pods.iter().map(|pod| self.workload.charge_of(pod)).sum()
    }
}

impl<'a> Plan<'a> {
    /// Reads the plan from the placement in a `RoomHeld` event, and the events that follow it.
    pub fn new(
        state: &'a State,
        now: Time,
        placement: &'a Placement,
        following: &'a [Event],
    ) -> Self {
        let pool = PoolId(placement.pool_id);
        let preemptor = state.workload(WorkloadId(placement.workload_id)).unwrap();
        let evictions = following.iter().map_while(|event| match kind_of(event) {
            Kind::WorkloadEvicted(eviction) | Kind::WorkloadShrunk(eviction) => Some(eviction),
            _ => None,
        });
        Self {
            state,
            now,
            evictions: evictions.collect(),
            preemptor,
            placement,
            queues: Queues::of(state, preemptor),
            request: Engine::new(state.clone()).explainer(now).request_in(preemptor, pool),
            charge: charge_of(preemptor, placement),
            before: standings(state, pool, now),
        }
    }

    pub fn check(&self) {
        assert!(!self.evictions.is_empty());
        let mut standings = self.before.clone();
        for eviction in &self.evictions {
            assert_eq!(eviction.for_workload_id, self.placement.workload_id);
            let victim = Victim::of(self.state, eviction);
            self.check_is_allowed(eviction, &victim, &standings);
            for queue in victim.queues.both() {
                standings.get_mut(&queue).unwrap().held -= victim.released();
            }
        }

        self.check_totals(&standings);
        for eviction in &self.evictions {
            self.check_is_needed(eviction, &standings);
        }
    }

    /// Returns whether the request fits in the entitlement of the preemptor's project, which is how
    /// much the project may hold and still reclaim from others.
    fn is_entitled(&self) -> bool {
        let project = self.before[&self.queues.project];
        project.held.stays_within(&self.request, &project.entitlement)
    }

    /// Returns the most that a project without entitlement may hold after preempting by priority.
    /// The project may replace its running work, but may not hold more than before, except in
    /// resources where its quota is unlimited.
    fn swap_ceiling(&self) -> Amounts {
        let QueueFigures { held, terms, .. } = self.before[&self.queues.project];
        Amounts::from_fn(|resource| match terms.quota[resource] {
            UNLIMITED => UNLIMITED,
            _ => held[resource],
        })
    }

    /// Checks that the rule which the eviction names applies to its victim.
    fn check_is_allowed(&self, eviction: &Eviction, victim: &Victim, standings: &Standings) {
        let workload = victim.workload;
        assert!(workload.shape().0.preemptible);

        let is_whole = eviction.pods.is_empty();
        let placed_at = if is_whole {
            workload.placed_at
        } else {
            victim.pods.iter().map(|pod| pod.placed_at).max().unwrap()
        };
        let min_runtime = PoolRules::of(self.state, PoolId(self.placement.pool_id)).min_runtime;
        assert!(placed_at + min_runtime <= self.now);

        match eviction.rule() {
            EvictionRule::Priority => {
                assert!(victim.queues == self.queues);
                assert!(workload.shape().0.priority < self.preemptor.shape().0.priority);
            }
            EvictionRule::Guest => {
                assert!(workload.pods.iter().any(|pod| pod.guest_of == Some(self.preemptor.id())));
            }
            EvictionRule::Consolidation => assert!(self.is_entitled() && is_whole),
            rule => self.check_reclaim(rule, victim.queues, standings),
        }
    }

    /// Checks that the preemptor may take capacity back from another project.
    fn check_reclaim(&self, rule: EvictionRule, victim: Queues, standings: &Standings) {
        let project = standings[&victim.project];
        let department = standings[&victim.department];

        // Within a department the two projects compete. Otherwise the two departments do.
        let is_same_department = victim.department == self.queues.department;
        let claimant_id =
            if is_same_department { self.queues.project } else { self.queues.department };
        let claimant = self.before[&claimant_id];
        let rival = if is_same_department { project } else { department };

        assert!(self.is_entitled());
        assert!(victim != self.queues);
        assert!(claimant.held.stays_within(&self.request, &claimant.entitlement));

        // A project within its quota is safe, unless its department has promised more than it has,
        // or the quota is unlimited.
        let siblings =
            self.state.projects.values().filter(|other| other.department_id == victim.department);
        let promised: Amounts = siblings.map(|other| self.before[&other.id].terms.quota).sum();
        let is_over_promised =
            promised.above(&self.before[&victim.department].terms.quota).is_some();
        let overdraws_unlimited_gpus = |queue: QueueFigures| {
            queue.terms.quota.gpu() == UNLIMITED && queue.held.gpu() > queue.entitlement.gpu()
        };
        let has_unlimited_cpu = |queue: QueueFigures| queue.terms.quota[Resource::Cpu] == UNLIMITED;
        let claims_within_quota = claimant.held.stays_within(&self.request, &claimant.terms.quota);
        let yields_cpu = !has_unlimited_cpu(claimant)
            && has_unlimited_cpu(rival)
            && has_unlimited_cpu(project)
            && claims_within_quota;
        assert!(
            project.held.above(&project.terms.quota).is_some()
                || is_over_promised
                || overdraws_unlimited_gpus(project)
                || overdraws_unlimited_gpus(department)
                || yields_cpu
        );

        if rule == EvictionRule::AboveFairShare {
            assert!(rival.held.above(&rival.entitlement).is_some() || yields_cpu);
        } else {
            assert!(rival.held.above(&rival.terms.quota).is_some() && claims_within_quota);
        }
    }

    /// Checks the bounds on the plan as a whole. `after` has the standings without the victims.
    fn check_totals(&self, after: &Standings) {
        let uses = |rule| self.evictions.iter().any(|eviction| eviction.rule() == rule);
        if self.is_entitled() {
            let project = self.before[&self.queues.project];
            assert!(project.held.stays_within(&self.charge, &project.entitlement));
        } else if uses(EvictionRule::Priority) {
            let project = after[&self.queues.project];
            assert!(project.held.stays_within(&self.charge, &self.swap_ceiling()));
        }

        // A plan that consolidates may not displace more GPUs than the preemptor asks for.
        if uses(EvictionRule::Consolidation) {
            let gpus_held = |standings: &Standings| -> u128 {
                self.state.departments.keys().map(|id| standings[&id.0].held.gpu()).sum()
            };
            assert!(gpus_held(&self.before) - gpus_held(after) <= self.request.gpu());
        }
    }

    /// Checks that sparing this victim would overcommit a node, or take a queue over its ceiling.
    fn check_is_needed(&self, eviction: &Eviction, after: &Standings) {
        let victim = Victim::of(self.state, eviction);
        let is_in_the_way =
            victim.pods.iter().any(|pod| self.overcommits_if_spared(eviction, pod.node));

        let mut shared_queues =
            self.queues.both().into_iter().filter(|queue| victim.queues.both().contains(queue));
        let exceeds_a_ceiling = shared_queues.any(|queue| {
            let mut ceiling = after[&queue].terms.limit;
            if queue == self.queues.project && !self.is_entitled() {
                ceiling = ceiling.min(self.swap_ceiling());
            }
            !(after[&queue].held + victim.released()).stays_within(&self.charge, &ceiling)
        });
        assert!(
            is_in_the_way || exceeds_a_ceiling,
            "{} was evicted needlessly for {}",
            victim.workload.name(),
            self.preemptor.name()
        );
    }

    /// Returns whether the node would be overcommitted if the plan left out this one victim.
    fn overcommits_if_spared(&self, spared: &Eviction, node_id: NodeId) -> bool {
        let node = self.state.node(node_id).unwrap();
        let mut free = FreeCapacity::after_pending_changes(self.state, node);
        free.take_placement(self.preemptor, self.placement);
        for eviction in &self.evictions {
            if eviction.workload_id == spared.workload_id {
                continue;
            }
            let victim = Victim::of(self.state, eviction);
            for pod in victim.pods.iter().filter(|pod| pod.node == node.id) {
                free.release(victim.workload.shape().pod(pod.index), &pod.gpus);
            }
        }
        free.is_overcommitted()
    }
}
