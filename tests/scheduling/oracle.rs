//! Follows a simulation event by event, and checks what must always hold. It shares only the fair shares with the
//! scheduler, and those have a model of their own in `fair_share`.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{
    Event, Eviction, EvictionRule, Placement, PodNeeds, Resource, change::Kind,
};
use allot_domain::{
    Amounts, NodeId, PoolId, State, Time, Touched, UNLIMITED, WorkloadId,
    nodes::Node,
    organization::{PoolRules, pool_for},
    workloads::{Stage, Workload, gpu_bytes},
};
use allot_scheduler::{Engine, Standing};
use allot_simulator::{Scenario, Simulation};

/// No instant of a test's small cluster needs anything near this many.
const EVENTS_PER_INSTANT: usize = 5_000;

/// Also returns every event.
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
    /// Those for whom others were evicted, and those that were restarted, until they start.
    owed_a_start: BTreeSet<u64>,
}

fn kind(event: &Event) -> &Kind {
    event.change.as_ref().unwrap().kind.as_ref().unwrap()
}

impl Oracle {
    fn observe(&mut self, simulation: &Simulation, events: &[Event]) {
        if std::mem::replace(&mut self.now, simulation.now) != self.now {
            self.events_this_instant = 0;
        }
        self.events_this_instant += events.len();
        assert!(self.events_this_instant < EVENTS_PER_INSTANT, "the cluster does not settle");
        self.events.extend_from_slice(events);

        let scheduled = events.first().is_some_and(|event| {
            event.actor.unwrap().r#type() == allot_bus_schemas::ActorType::Scheduler
        });
        for (place, event) in events.iter().enumerate().filter(|_| scheduled) {
            if let Kind::RoomHeld(held) = kind(event)
                && held.evicts
            {
                self.check_plan(held.placement.as_ref().unwrap(), &events[place + 1..]);
            }
            self.state.apply(event, self.now, &mut Touched::default()).unwrap();
            if let Kind::WorkloadPlaced(placement) | Kind::WorkloadGrown(placement) = kind(event) {
                self.owed_a_start.remove(&placement.workload_id);
                self.check_placement(placement);
            }
        }
        self.state = simulation.state().clone();
        if simulation.is_settled {
            self.check_settled();
        }
    }

    /// Nothing is overcommitted: no node, no limit and no quota.
    fn check_placement(&self, placement: &Placement) {
        let workload = self.state.workload(WorkloadId(placement.workload_id)).unwrap();
        for pod in &placement.pods {
            let node = self.state.node(NodeId(pod.node_id)).unwrap();
            assert!(
                is_open(&self.state, node)
                    && node.pool.0 == placement.pool_id
                    && node.mismatch(workload.shape().pod(pod.index)).is_none()
            );
            assert!(!Free::of(&self.state, node).is_overdrawn(), "{} is overcommitted", node.name);
            assert_eq!(
                pod.gpus.iter().collect::<BTreeSet<_>>().len() as u32,
                workload.shape().pod(pod.index).gpu_devices
            );
        }
        let charge: Amounts = placement
            .pods
            .iter()
            .map(|pod| workload.shape().charge(pod.index, pod.gpu_charge.into()))
            .sum();
        let pool = PoolId(placement.pool_id);
        let standings = Standings::of(&self.state, pool, self.now);
        for queue in queues_of(&self.state, workload) {
            let (held, protected) = holdings(&self.state, pool, queue);
            let Standing { terms, protected_limit, .. } = standings.0[&queue];
            assert!(
                (held - charge).stays_within(&charge, &terms.limit),
                "{} breaks a limit",
                workload.name()
            );
            assert!(
                workload.shape().0.preemptible
                    || (protected - charge)
                        .stays_within(&charge, &protected_limit.min(terms.quota))
            );
        }
    }

    /// Only those whom the rules allow are victims, and none whom the plan could spare.
    fn check_plan(&mut self, room: &Placement, following: &[Event]) {
        let (state, pool) = (&self.state, PoolId(room.pool_id));
        let taker = state.workload(WorkloadId(room.workload_id)).unwrap();
        let evictions: Vec<&Eviction> = (following.iter().map(kind))
            .map_while(|kind| {
                if let Kind::WorkloadEvicted(e) | Kind::WorkloadShrunk(e) = kind {
                    Some(e)
                } else {
                    None
                }
            })
            .collect();
        assert!(
            !evictions.is_empty()
                && evictions.iter().all(|eviction| eviction.for_workload_id == room.workload_id)
        );
        self.owed_a_start.insert(room.workload_id);

        let before = Standings::of(state, pool, self.now).0;
        let request = Engine::new(state.clone()).explainer(self.now).request_in(taker, pool);
        let own = queues_of(state, taker);
        let entitled = before[&own[0]].held.stays_within(&request, &before[&own[0]].entitlement);
        let mut standings = before.clone();
        let leaving = |eviction: &Eviction| {
            let victim = state.workload(WorkloadId(eviction.workload_id)).unwrap();
            let pods = victim.pods.iter().filter(|pod| {
                pod.is_held() && (eviction.pods.is_empty() || eviction.pods.contains(&pod.index))
            });
            (victim, pods.collect::<Vec<_>>())
        };
        for eviction in &evictions {
            let (victim, pods) = leaving(eviction);
            let theirs = queues_of(state, victim);
            assert!(victim.shape().0.preemptible);
            let placed_at = if eviction.pods.is_empty() {
                victim.placed_at
            } else {
                pods.iter().map(|pod| pod.placed_at).max().unwrap()
            };
            assert!(placed_at + PoolRules::of(state, pool).min_runtime <= self.now);
            let level = usize::from(theirs[1] != own[1]);
            let (taker_side, side, project) =
                (before[&own[level]], standings[&theirs[level]], standings[&theirs[0]]);
            match eviction.rule() {
                EvictionRule::Priority => {
                    assert!(theirs == own && victim.shape().0.priority < taker.shape().0.priority)
                }
                EvictionRule::Guest => {
                    assert!(victim.pods.iter().any(|pod| pod.guest_of == Some(taker.id())))
                }
                EvictionRule::Consolidation => {
                    assert!(
                        entitled
                            && eviction.pods.is_empty()
                            && self.owed_a_start.insert(eviction.workload_id)
                    )
                }
                rule => {
                    assert!(
                        entitled
                            && theirs != own
                            && taker_side.held.stays_within(&request, &taker_side.entitlement)
                    );
                    let promised: Amounts = state
                        .projects
                        .values()
                        .filter(|p| p.department_id == theirs[1])
                        .map(|p| before[&p.id].terms.quota)
                        .sum();
                    let department = standings[&theirs[1]];
                    let overdraws = |queue: Standing| {
                        queue.terms.quota.gpu() == UNLIMITED
                            && queue.held.gpu() > queue.entitlement.gpu()
                    };
                    let yields_cpu = taker_side.terms.quota[Resource::Cpu] != UNLIMITED
                        && [side, project]
                            .iter()
                            .all(|queue| queue.terms.quota[Resource::Cpu] == UNLIMITED)
                        && taker_side.held.stays_within(&request, &taker_side.terms.quota);
                    assert!(
                        project.held.above(&project.terms.quota).is_some()
                            || promised.above(&before[&theirs[1]].terms.quota).is_some()
                            || overdraws(project)
                            || overdraws(department)
                            || yields_cpu
                    );
                    match rule {
                        EvictionRule::AboveFairShare => {
                            assert!(side.held.above(&side.entitlement).is_some() || yields_cpu)
                        }
                        _ => assert!(
                            side.held.above(&side.terms.quota).is_some()
                                && taker_side.held.stays_within(&request, &taker_side.terms.quota)
                        ),
                    }
                }
            }
            let released: Amounts = pods.iter().map(|pod| victim.charge_of(pod)).sum();
            theirs.iter().for_each(|queue| standings.get_mut(queue).unwrap().held -= released);
        }

        let charge: Amounts = room
            .pods
            .iter()
            .map(|pod| taker.shape().charge(pod.index, pod.gpu_charge.into()))
            .sum();
        assert!(
            !entitled || before[&own[0]].held.stays_within(&charge, &before[&own[0]].entitlement)
        );
        let by_rule = |rule| evictions.iter().any(|eviction| eviction.rule() == rule);
        let Standing { held, terms, .. } = before[&own[0]];
        let swap_ceiling =
            Amounts::from_fn(|r| if terms.quota[r] == UNLIMITED { UNLIMITED } else { held[r] });
        assert!(
            entitled
                || !by_rule(EvictionRule::Priority)
                || standings[&own[0]].held.stays_within(&charge, &swap_ceiling)
        );
        let total = |standings: &BTreeMap<u64, Standing>| {
            state.departments.keys().map(|id| standings[&id.0].held.gpu()).sum::<u128>()
        };
        assert!(
            !by_rule(EvictionRule::Consolidation)
                || total(&before) - total(&standings) <= request.gpu()
        );

        for eviction in &evictions {
            let (victim, pods) = leaving(eviction);
            let in_the_way = pods.iter().any(|own_pod| {
                let node = state.node(own_pod.node).unwrap();
                let mut free = Free::later(state, node);
                room.pods
                    .iter()
                    .filter(|pod| pod.node_id == node.id.0)
                    .for_each(|pod| free.adjust(node, taker.shape().pod(pod.index), &pod.gpus, -1));
                for (other, pods) in evictions
                    .iter()
                    .filter(|other| other.workload_id != eviction.workload_id)
                    .map(|other| leaving(other))
                {
                    pods.iter().filter(|pod| pod.node == node.id).for_each(|pod| {
                        free.adjust(node, other.shape().pod(pod.index), &pod.gpus, 1)
                    });
                }
                free.is_overdrawn()
            });
            let holds: Amounts = pods.iter().map(|pod| victim.charge_of(pod)).sum();
            let over_ceiling =
                own.iter().filter(|queue| queues_of(state, victim).contains(queue)).any(|queue| {
                    let limit = standings[queue].terms.limit;
                    let ceiling =
                        if entitled || *queue != own[0] { limit } else { limit.min(swap_ceiling) };
                    !(standings[queue].held + holds).stays_within(&charge, &ceiling)
                });
            assert!(
                in_the_way || over_ceiling,
                "{} was evicted needlessly for {}",
                victim.name(),
                taker.name()
            );
        }
    }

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
                workload.pools().for_each(|pool| self.check_does_not_fit(workload, pool));
            }
        }
        // Shares that follow past use are looked at only on a tick or a change, where a fresh index looks at once.
        if state.pools.keys().all(|pool| PoolRules::of(state, *pool).time_fairness.is_none()) {
            assert_eq!(
                Engine::new(state.clone()).schedule(self.now, usize::MAX).unwrap(),
                [],
                "an index built afresh decides more"
            );
        }
    }

    /// No GPU idles while something that may run fits it. This counts equal pods only, which needs no search.
    fn check_does_not_fit(&self, workload: &Workload, pool: PoolId) {
        let (state, shape) = (&self.state, workload.shape());
        let [(pod, count)] = shape.counts(shape.0.min_replicas).collect::<Vec<_>>()[..] else {
            return;
        };
        let reserved = |node: &Node| {
            state
                .workloads
                .values()
                .filter_map(|other| other.reservation.as_ref())
                .any(|r| r.node_ids.contains(&node.id.0))
        };
        let guests_welcome = shape.0.preemptible && PoolRules::of(state, pool).min_runtime == 0;
        let usable = state.nodes.values().filter(|node| {
            node.pool == pool
                && is_open(state, node)
                && node.mismatch(pod).is_none()
                && (guests_welcome || !reserved(node))
        });
        if usable.map(|node| Free::of(state, node).slots(node, pod, count)).sum::<u64>() < count
            || !shape.0.required_level.is_empty()
        {
            return;
        }
        // A slice in bytes is charged at most a whole GPU.
        let portion = if pod.gpu_portion == 0 { 1_000_000 } else { pod.gpu_portion };
        let charge = shape.charge(0, (pod.gpu_devices * portion).into()).times(count);
        let standings = Standings::of(state, pool, self.now).0;
        let capped = queues_of(state, workload).into_iter().any(|queue| {
            let ((held, protected), terms) =
                (holdings(state, pool, queue), standings[&queue].terms);
            !held.stays_within(&charge, &terms.limit)
                || (!shape.0.preemptible
                    && !protected.stays_within(&charge, &standings[&queue].protected_limit))
        });
        assert!(capped, "{} waits although it fits", workload.name());
    }
}

fn check_gang_is_whole(state: &State, workload: &Workload) {
    let shape = workload.shape();
    if workload.stage == Stage::Supervising {
        assert!(workload.pods.is_empty() && workload.room.is_none());
        return assert_eq!(
            workload.has_live_pods(),
            state.members(workload).any(|member| member.has_live_pods())
        );
    }
    if workload.stage != Stage::Placed {
        return assert!(!workload.has_live_pods() && workload.room.is_none());
    }
    let replicas: BTreeSet<_> =
        workload.pods.iter().filter_map(|pod| shape.replica_of(pod.index)).collect();
    assert!((shape.0.min_replicas..=shape.0.max_replicas).contains(&(replicas.len() as u32)));
    assert_eq!(
        workload.pods.len() as u32,
        shape.pods_with(replicas.len() as u32),
        "a replica is partial"
    );
    if !shape.0.required_level.is_empty() {
        let domains: BTreeSet<_> = workload
            .pods
            .iter()
            .map(|pod| state.node(pod.node).unwrap().label(&shape.0.required_level).unwrap())
            .collect();
        assert_eq!(domains.len(), 1);
    }
}

fn is_open(state: &State, node: &Node) -> bool {
    node.ready && !node.cordoned && pool_for(state, node) == node.pool
}

/// Its project and its department.
fn queues_of(state: &State, workload: &Workload) -> [u64; 2] {
    [workload.project().0, state.projects[&workload.project()].department_id]
}

/// What running pods hold, and the part that is not preemptible.
fn holdings(state: &State, pool: PoolId, queue: u64) -> (Amounts, Amounts) {
    let own = || {
        state
            .workloads
            .values()
            .filter(|w| w.pool == Some(pool) && queues_of(state, w).contains(&queue))
    };
    (
        own().map(|workload| workload.held()).sum(),
        own().filter(|w| !w.shape().0.preemptible).map(|workload| workload.held()).sum(),
    )
}

struct Standings(BTreeMap<u64, Standing>);

impl Standings {
    fn of(state: &State, pool: PoolId, now: Time) -> Self {
        let mut engine = Engine::new(state.clone());
        let explainer = engine.explainer(now);
        let queues =
            state.projects.keys().map(|id| id.0).chain(state.departments.keys().map(|id| id.0));
        Self(queues.map(|queue| (queue, explainer.standing(pool, queue).unwrap())).collect())
    }
}

/// What is left of a node, by the name of the resource or the number of the GPU, and what its pool keeps of each GPU.
struct Free(BTreeMap<String, i128>, u64);

impl Free {
    fn of(state: &State, node: &Node) -> Self {
        let inventory = &node.inventory;
        let kept = PoolRules::of(state, node.pool).kept_for_swap().reserved_gpu_bytes;
        let gpus =
            inventory.gpus.iter().map(|gpu| (gpu.number.to_string(), gpu.memory_bytes - kept));
        let others = [
            ("cpu".to_owned(), inventory.cpu_millicores),
            ("memory".to_owned(), inventory.memory_bytes),
        ];
        let mut free = Self(
            gpus.chain(others)
                .chain(inventory.extended_resources.clone())
                .map(|(name, amount)| (name, amount.into()))
                .collect(),
            kept,
        );
        state.pods_on(node).for_each(|(workload, pod)| {
            free.adjust(node, workload.shape().pod(pod.index), &pod.gpus, -1)
        });
        free
    }

    /// Once stopping pods have gone, and held room is taken up.
    fn later(state: &State, node: &Node) -> Self {
        let mut free = Self::of(state, node);
        state.pods_on(node).filter(|(_, pod)| pod.stopping).for_each(|(workload, pod)| {
            free.adjust(node, workload.shape().pod(pod.index), &pod.gpus, 1)
        });
        for (workload, room) in state
            .workloads
            .values()
            .filter_map(|workload| Some((workload, workload.room.as_ref()?)))
        {
            room.pods
                .iter()
                .filter(|pod| pod.node_id == node.id.0)
                .for_each(|pod| free.adjust(node, workload.shape().pod(pod.index), &pod.gpus, -1));
        }
        free
    }

    fn adjust(&mut self, node: &Node, pod: &PodNeeds, gpus: &[u32], sign: i128) {
        let gpus = gpus.iter().map(|gpu| {
            (
                gpu.to_string(),
                gpu_bytes(pod, node.inventory.gpus[*gpu as usize].memory_bytes - self.1),
            )
        });
        let others =
            [("cpu".to_owned(), pod.cpu_millicores), ("memory".to_owned(), pod.memory_bytes)];
        for (name, amount) in
            gpus.chain(others).chain(pod.extended_resources.clone()).collect::<Vec<_>>()
        {
            *self.0.entry(name).or_default() += sign * i128::from(amount);
        }
    }

    fn is_overdrawn(&self) -> bool {
        self.0.values().any(|free| *free < 0)
    }

    /// A number of these pods that surely fit together: one at most if each takes slices of several GPUs.
    fn slots(mut self, node: &Node, pod: &PodNeeds, most: u64) -> u64 {
        let most = if pod.gpu_devices > 1 && pod.gpu_portion < 1_000_000 { 1 } else { most };
        let one_more = |_: &u64| {
            let fitting = node.inventory.gpus.iter().filter(|gpu| {
                self.0[&gpu.number.to_string()] >= gpu_bytes(pod, gpu.memory_bytes - self.1).into()
            });
            let gpus: Vec<_> =
                fitting.map(|gpu| gpu.number).take(pod.gpu_devices as usize).collect();
            self.adjust(node, pod, &gpus, -1);
            gpus.len() == pod.gpu_devices as usize && !self.is_overdrawn()
        };
        (0..most).take_while(one_more).count() as u64
    }
}
