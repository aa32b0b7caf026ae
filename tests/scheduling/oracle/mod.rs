//! Follows a simulation event by event, and checks the rules that must hold in every scenario.
//!
//! The oracle keeps a copy of the state, and applies the scheduler's events to it one at a time.
//! It checks each preemption plan just before the plan takes effect, each placement just after,
//! and the whole cluster whenever the scheduler has nothing left to do.
//!
//! It counts free capacity itself, so that a mistake in the scheduler's index cannot hide. It
//! takes the fair shares from the scheduler, and `fair_share.rs` checks those against a model.

mod accounting;
mod plans;

use std::collections::BTreeSet;

use allot_bus_schemas::{ActorType, Event, EvictionRule, Placement, change::Kind};
use allot_domain::{
    NodeId, PoolId, State, Time, Touched, WorkloadId,
    nodes::Node,
    organization::{PoolRules, pool_for},
    workloads::{Stage, Workload},
};
use allot_scheduler::Engine;
use allot_simulator::{Scenario, Simulation};

use self::{
    accounting::{FreeCapacity, Holdings, Queues, WHOLE_GPU, charge_of, standings},
    plans::Plan,
};

/// A test's small cluster needs far fewer events than this at one instant, so reaching it means
/// that the scheduler is going round in circles.
const MAX_EVENTS_PER_INSTANT: usize = 5_000;

/// Plays a scenario, and panics if it breaks a rule. Returns the ended simulation and all its
/// events.
pub fn play(scenario: Scenario) -> (Simulation, Vec<Event>) {
    let mut oracle = Oracle::default();
    let simulation =
        Simulation::play(scenario, |simulation, events| oracle.observe(simulation, events))
            .unwrap();
    (simulation, oracle.events)
}

#[derive(Default)]
struct Oracle {
    state: State,
    now: Time,
    events: Vec<Event>,
    events_this_instant: usize,
    /// The workloads that must start before the scheduler rests: those for which others were
    /// evicted, and those that consolidation restarted.
    owed_a_start: BTreeSet<u64>,
}

pub fn kind_of(event: &Event) -> &Kind {
    event.change.as_ref().unwrap().kind.as_ref().unwrap()
}

impl Oracle {
    fn observe(&mut self, simulation: &Simulation, events: &[Event]) {
        if self.now != simulation.now {
            self.now = simulation.now;
            self.events_this_instant = 0;
        }
        self.events_this_instant += events.len();
        assert!(self.events_this_instant < MAX_EVENTS_PER_INSTANT, "the cluster does not settle");
        self.events.extend_from_slice(events);

        let actor = events.first().map(|event| event.actor.unwrap().r#type());
        if actor == Some(ActorType::Scheduler) {
            self.check_scheduling_pass(events);
        }
        self.state = simulation.state().clone();
        if simulation.is_settled {
            self.check_settled();
        }
    }

    fn check_scheduling_pass(&mut self, events: &[Event]) {
        for (index, event) in events.iter().enumerate() {
            if let Kind::RoomHeld(held) = kind_of(event)
                && held.evicts
            {
                self.check_plan(held.placement.as_ref().unwrap(), &events[index + 1..]);
            }
            self.state.apply(event, self.now, &mut Touched::default()).unwrap();
            if let Kind::WorkloadPlaced(placement) | Kind::WorkloadGrown(placement) = kind_of(event)
            {
                self.owed_a_start.remove(&placement.workload_id);
                self.check_placement(placement);
            }
        }
    }

    /// Checks that a placement, once applied, overcommits no node, no limit and no quota.
    fn check_placement(&self, placement: &Placement) {
        let state = &self.state;
        let workload = state.workload(WorkloadId(placement.workload_id)).unwrap();
        for pod in &placement.pods {
            let node = state.node(NodeId(pod.node_id)).unwrap();
            let needs = workload.shape().pod(pod.index);
            assert!(is_schedulable(state, node));
            assert_eq!(node.pool.0, placement.pool_id);
            assert!(node.mismatch(needs).is_none());
            let free = FreeCapacity::of(state, node);
            assert!(!free.is_overcommitted(), "{} is overcommitted", node.name);
            let distinct_gpus: BTreeSet<_> = pod.gpus.iter().collect();
            assert_eq!(distinct_gpus.len() as u32, needs.gpu_devices);
        }

        let charge = charge_of(workload, placement);
        let pool = PoolId(placement.pool_id);
        let standings = standings(state, pool, self.now);
        for queue in Queues::of(state, workload).both() {
            let held = Holdings::of(state, pool, queue);
            let standing = standings[&queue];
            assert!(
                (held.total - charge).stays_within(&charge, &standing.terms.limit),
                "{} breaks a limit",
                workload.name()
            );
            if !workload.shape().0.preemptible {
                let limit = standing.protected_limit.min(standing.terms.quota);
                assert!((held.non_preemptible - charge).stays_within(&charge, &limit));
            }
        }
    }

    /// Checks a preemption plan, and notes which workloads it promises to start.
    fn check_plan(&mut self, placement: &Placement, following: &[Event]) {
        let plan = Plan::new(&self.state, self.now, placement, following);
        plan.check();
        self.owed_a_start.insert(placement.workload_id);
        for eviction in &plan.evictions {
            if eviction.rule() == EvictionRule::Consolidation {
                assert!(self.owed_a_start.insert(eviction.workload_id));
            }
        }
    }

    /// Checks what must hold whenever the scheduler has nothing left to do.
    fn check_settled(&self) {
        let state = &self.state;
        assert!(
            self.owed_a_start.is_empty(),
            "{:?} evicted others or were restarted, and did not start",
            self.owed_a_start
        );
        for workload in state.workloads.values() {
            check_gang_is_whole(state, workload);
            if workload.stage == Stage::Waiting {
                for pool in workload.pools() {
                    self.check_does_not_fit(workload, pool);
                }
            }
        }

        // A new engine must find nothing to do either. Time-based fair share is exempt: a running
        // engine updates those shares only on a tick or a change, but a new one does so at once.
        if state.pools.keys().all(|pool| PoolRules::of(state, *pool).time_fairness.is_none()) {
            assert_eq!(
                Engine::new(state.clone()).schedule(self.now, usize::MAX).unwrap(),
                [],
                "an index built afresh decides more"
            );
        }
    }

    /// Checks that no GPU idles while this waiting workload fits it and may run. Only workloads
    /// whose pods are all alike are checked, because counting how many equal pods fit needs no
    /// search.
    fn check_does_not_fit(&self, workload: &Workload, pool: PoolId) {
        let state = &self.state;
        let shape = workload.shape();
        let roles: Vec<_> = shape.counts(shape.0.min_replicas).collect();
        let [(pod, count)] = roles[..] else {
            return;
        };

        let may_backfill = shape.0.preemptible && PoolRules::of(state, pool).min_runtime == 0;
        let usable_nodes = state.nodes.values().filter(|node| {
            node.pool == pool
                && is_schedulable(state, node)
                && node.mismatch(pod).is_none()
                && (may_backfill || !is_reserved(state, node))
        });
        let fitting_pods: u64 =
            usable_nodes.map(|node| FreeCapacity::of(state, node).count_fitting(pod, count)).sum();
        if fitting_pods < count || !shape.0.required_level.is_empty() {
            return;
        }

        // It fits, so only a limit can explain why it waits. A request for GPU memory has no
        // portion, and is charged at most a whole GPU.
        let portion = if pod.gpu_portion == 0 { WHOLE_GPU } else { pod.gpu_portion };
        let charge = shape.charge(0, (pod.gpu_devices * portion).into()).times(count);
        let standings = standings(state, pool, self.now);
        let is_capped = Queues::of(state, workload).both().into_iter().any(|queue| {
            let held = Holdings::of(state, pool, queue);
            let standing = standings[&queue];
            !held.total.stays_within(&charge, &standing.terms.limit)
                || (!shape.0.preemptible
                    && !held.non_preemptible.stays_within(&charge, &standing.protected_limit))
        });
        assert!(is_capped, "{} waits although it fits", workload.name());
    }
}

/// Checks that a workload has either no live pods, or an allowed number of complete replicas.
fn check_gang_is_whole(state: &State, workload: &Workload) {
    let shape = workload.shape();
    if workload.stage == Stage::Supervising {
        // The pods of a sweep or a service belong to its members.
        assert!(workload.pods.is_empty() && workload.held_placement.is_none());
        let has_live_member = state.members(workload).any(|member| member.has_live_pods());
        assert_eq!(workload.has_live_pods(), has_live_member);
        return;
    }
    if workload.stage != Stage::Placed {
        assert!(!workload.has_live_pods() && workload.held_placement.is_none());
        return;
    }

    let replicas: BTreeSet<_> =
        workload.pods.iter().filter_map(|pod| shape.replica_of(pod.index)).collect();
    let replica_count = replicas.len() as u32;
    assert!((shape.0.min_replicas..=shape.0.max_replicas).contains(&replica_count));
    assert_eq!(workload.pods.len() as u32, shape.pods_with(replica_count), "a replica is partial");

    let level = &shape.0.required_level;
    if !level.is_empty() {
        let nodes = workload.pods.iter().map(|pod| state.node(pod.node).unwrap());
        let domains: BTreeSet<_> = nodes.map(|node| node.label(level).unwrap()).collect();
        assert_eq!(domains.len(), 1);
    }
}

fn is_schedulable(state: &State, node: &Node) -> bool {
    node.ready && !node.cordoned && pool_for(state, node) == node.pool
}

fn is_reserved(state: &State, node: &Node) -> bool {
    let mut reservations =
        state.workloads.values().filter_map(|workload| workload.reservation.as_ref());
    reservations.any(|reservation| reservation.node_ids.contains(&node.id.0))
}
