//! Why a workload waits, and how each queue stands. All of it is worked out on request, and none is in the log.

mod estimate;
mod requests;

use std::{cell::RefCell, collections::BTreeMap};

use allot_bus_schemas::{Needs, Reason, Resource, units};
use allot_domain::{
    Amounts, DepartmentId, NodeId, PoolId, ProjectId, State, Time, UNLIMITED, format_amount,
    organization::Terms,
    workloads::{Shape, Stage, Workload},
};
use requests::{describe, unplaceable};

use crate::{
    index::{Barrier, Cap, Capped, Choice, Group, GroupId, Horizon, Host, Index, Pool, Queue},
    pass::{Pause, pause_of},
    placement::{Draft, Placer},
};

pub struct Explainer<'a> {
    state: &'a State,
    index: &'a Index,
    now: Time,
    /// Equal requests wait for the same reason, which keeps a long list quick.
    reasons: RefCell<BTreeMap<GroupId, Reason>>,
}

/// A department's or project's figures in one pool.
#[derive(Clone, Copy)]
pub struct Standing {
    pub terms: Terms,
    /// It is never more than the pool has.
    pub share: Amounts,
    /// How much it may hold and still make room. Where quotas promise more than the pool has, it is above the share.
    pub entitlement: Amounts,
    /// The most that its non-preemptible work may hold.
    pub protected_limit: Amounts,
    pub held: Amounts,
    pub waiting: Amounts,
}

impl<'a> Explainer<'a> {
    pub(crate) fn new(state: &'a State, index: &'a Index, now: Time) -> Self {
        Self { state, index, now, reasons: RefCell::default() }
    }

    pub fn state(&self) -> &'a State {
        self.state
    }

    pub fn now(&self) -> Time {
        self.now
    }

    /// `queue` is a department's or a project's id.
    pub fn standing(&self, pool: PoolId, queue: u64) -> Option<Standing> {
        let pool = self.index.pools.get(&pool)?;
        let queue =
            pool.projects.get(&ProjectId(queue)).or(pool.departments.get(&DepartmentId(queue)))?;
        Some(Standing {
            terms: queue.terms,
            share: queue.share.min(pool.capacity),
            entitlement: queue.share,
            protected_limit: queue.against(Cap::Quota).1,
            held: queue.held,
            waiting: queue.waiting,
        })
    }

    /// What the pool's ready nodes have, and what its queues hold.
    pub fn pool_totals(&self, pool: PoolId) -> (Amounts, Amounts) {
        let totals =
            |pool: &Pool| (pool.capacity, pool.departments.values().map(|queue| queue.held).sum());
        self.index.pools.get(&pool).map(totals).unwrap_or_default()
    }

    /// What its minimum of pods comes to in this pool.
    pub fn request_in(&self, workload: &Workload, pool: PoolId) -> Amounts {
        let group = self
            .index
            .entries
            .get(&workload.id())
            .and_then(|entry| self.index.groups.all.get(&entry.group?));
        let waiting =
            group.and_then(|group| group.choices.iter().find(|choice| choice.pool == pool));
        let shape = workload.shape();
        let estimate = || {
            self.index
                .pools
                .get(&pool)
                .map_or(Amounts::ZERO, |pool| pool.estimate(shape, shape.0.min_replicas))
        };
        waiting.map_or_else(estimate, |choice| choice.request)
    }

    pub fn reserved_by(&self, node: NodeId) -> Option<&'a Workload> {
        let host = self.index.pools.get(&self.state.nodes.get(&node)?.pool)?.hosts.get(&node)?;
        self.state.workloads.get(&host.reserved_by?).map(|holder| &**holder)
    }

    /// Among its project's waiting workloads that can ever run, from 1.
    pub fn place_in_queue(&self, workload: &Workload) -> Option<u64> {
        let own = self.index.groups.all.get(&self.index.entries.get(&workload.id())?.group?)?;
        own.open_choices().next()?;
        let rivals = self
            .index
            .groups
            .of_project(own.project)
            .filter(|group| group.open_choices().next().is_some());
        let ahead = rivals.map(|group| match group.needs.priority.cmp(&own.needs.priority) {
            std::cmp::Ordering::Greater => group.ready.len(),
            std::cmp::Ordering::Equal => group.ready.range(..workload.id()).count(),
            std::cmp::Ordering::Less => 0,
        });
        Some(ahead.sum::<usize>() as u64 + 1)
    }

    pub fn why_waiting(&self, workload: &Workload) -> Option<Reason> {
        if workload.stage != Stage::Waiting {
            return None;
        }
        let soon = "nothing is needed; that takes at most the grace period";
        if let Some(room) = &workload.room {
            let nodes = self.name_nodes(room.pods.iter().map(|pod| pod.node_id));
            return Some(reason(
                "waiting-for-eviction",
                format!("room is held for it on {nodes}, where pods are stopping"),
                soon,
            ));
        }
        if workload.has_live_pods() {
            return Some(reason(
                "waiting-for-eviction",
                "the pods of its last attempt are still stopping".into(),
                soon,
            ));
        }
        let id = self.index.entries.get(&workload.id())?.group?;
        let group = self.index.groups.all.get(&id)?;
        let mut reason = self
            .reasons
            .borrow_mut()
            .entry(id)
            .or_insert_with(|| self.explain_group(group))
            .clone();
        if let Some(reservation) = &workload.reservation {
            let nodes = self.name_nodes(reservation.node_ids.iter().copied());
            reason.message += &format!("; it has reserved {nodes}");
            reason.remedy =
                "wait: it starts when the work that was on its reserved nodes first has ended"
                    .into();
        }
        match pause_of(self.state, self.index, workload, self.now) {
            Some(Pause::Until(time)) => {
                let wait = units::format_duration(time - self.now);
                reason.message += &format!(
                    "; it was evicted after making room, so it makes none for another {wait}"
                );
            }
            Some(Pause::UntilNextInput) => {
                reason.message += "; it has made room once since the cluster last changed"
            }
            None => {}
        }
        Some(reason)
    }

    /// The most hopeful of its pools gives the code and the remedy.
    fn explain_group(&self, group: &Group) -> Reason {
        let mut choices: Vec<_> = group.choices.iter().collect();
        choices.sort_by_key(|choice| choice.barrier.map(|barrier| barrier == Barrier::NeverFits));
        let reasons = choices.into_iter().take(3).filter_map(|choice| {
            Some(self.explain(self.index.pools.get(&choice.pool)?, group, choice))
        });
        let joined = reasons.reduce(|first, next| Reason {
            message: format!("{}; also {}", first.message, next.message),
            ..first
        });
        joined.unwrap_or_else(|| {
            reason(
                "never-fits",
                "all of its pools have been deleted".into(),
                "delete it, and submit it again",
            )
        })
    }

    fn explain(&self, pool: &Pool, group: &Group, choice: &Choice) -> Reason {
        let placer = group.placer(pool, Default::default());
        match choice.barrier {
            Some(Barrier::NeverFits) => self.never_fits(placer),
            Some(Barrier::Capped(capped)) => self.capped(pool, capped, &choice.request),
            None => {
                match pool.capped(group.project, &choice.request, group.needs.preemptible, false) {
                    Some(capped) => self.capped(pool, capped, &choice.request),
                    None => self.no_room(placer, &choice.request),
                }
            }
        }
    }

    fn capped(&self, pool: &Pool, capped: Capped, request: &Amounts) -> Reason {
        let amount = |amount: u128| format_amount(capped.resource, amount);
        let (queue, name) = (self.name_queue(capped.queue), self.state.pool_name(pool.id));
        let (asks, held, bound) =
            (amount(request[capped.resource]), amount(capped.held), amount(capped.bound));
        let shortfall = amount(capped.held + request[capped.resource] - capped.bound);
        let or_wait = if capped.held > 0 {
            format!(", or wait until {queue} has freed that much")
        } else {
            String::new()
        };
        let beside = |work| {
            if capped.held > 0 { format!(", of which {work} holds {held}") } else { String::new() }
        };
        let is_unlimited = |standing: Standing| standing.terms.quota[capped.resource] == UNLIMITED;
        match capped.cap {
            Cap::Limit => reason(
                "over-limit",
                format!(
                    "it asks for {asks}, and the limit of {queue} in pool {name} is {bound}{}",
                    beside("other work")
                ),
                &format!("raise the limit by {shortfall}{or_wait}"),
            ),
            Cap::Quota if self.standing(pool.id, capped.queue).is_some_and(is_unlimited) => reason(
                "over-quota",
                format!(
                    "it is non-preemptible and asks for {asks}, and the unlimited quota of {queue} in pool {name} covers \
                     only the {bound} that other quotas leave{}",
                    beside("other non-preemptible work")
                ),
                &format!(
                    "submit it as preemptible so that it can borrow, or give {queue} a quota with a number"
                ),
            ),
            Cap::Quota => reason(
                "over-quota",
                format!(
                    "it is non-preemptible and asks for {asks}, and the quota of {queue} in pool {name} is {bound}{}",
                    beside("other non-preemptible work")
                ),
                &format!(
                    "submit it as preemptible so that it can borrow, or raise the quota by {shortfall}{or_wait}"
                ),
            ),
        }
    }

    fn never_fits(&self, placer: Placer<'_>) -> Reason {
        let name = self.state.pool_name(placer.pool.id);
        let level = &placer.shape.0.required_level;
        let pods = placer.shape.counts(placer.shape.0.min_replicas);
        let (cause, remedy) = if placer.pool.hosts.is_empty() {
            if self.index.misplaced.values().any(|pool| *pool == placer.pool.id) {
                (
                    format!("pool {name} has no nodes yet"),
                    "wait until its nodes are empty and move there, or drain them".into(),
                )
            } else {
                (
                    format!("pool {name} has no nodes"),
                    "add nodes to the pool, or name another".to_owned(),
                )
            }
        } else if placer.required_depth().is_none() {
            (
                format!("the topology of pool {name} has no level {level}"),
                "name one of its levels, or give it one".to_owned(),
            )
        } else if let Some(found) =
            pods.into_iter().find_map(|(pod, _)| unplaceable(placer, pod, name))
        {
            found
        } else {
            let place = if level.is_empty() {
                format!("pool {name}")
            } else {
                format!("any one {level} of pool {name}")
            };
            let wants = describe(placer.shape);
            (
                format!("it needs {wants}, more than {place} holds when empty"),
                "ask for fewer pods, or add nodes".to_owned(),
            )
        };
        reason("never-fits", cause, &remedy)
    }

    fn no_room(&self, placer: Placer<'_>, request: &Amounts) -> Reason {
        let (pool, wants) = (placer.pool, describe(placer.shape));
        let name = self.state.pool_name(pool.id);
        let fits = |placer: Placer<'_>, horizon| {
            placer.place(&mut Draft::new(horizon), &placer.minimum(), None).is_some()
        };
        if pool.hosts_with_stopping_pods > 0 && fits(placer, Horizon::Later) {
            let message =
                format!("pool {name} will have room for it once some stopping pods have gone");
            return reason(
                "waiting-for-eviction",
                message,
                "nothing is needed, unless work ahead of it takes that room",
            );
        }
        let level = &placer.shape.0.required_level;
        let anywhere = Needs { required_level: String::new(), ..placer.shape.0.clone() };
        if !level.is_empty()
            && fits(
                Placer::new(pool, Shape(&anywhere), placer.project, placer.workload),
                Horizon::Now,
            )
        {
            let message =
                format!("pool {name} has room for its {wants}, but not within one {level}");
            return reason(
                "topology",
                message,
                &format!("wait for a {level} to empty, or make that level preferred"),
            );
        }

        let resource = request.above(&pool.free).unwrap_or(if request.gpu() > 0 {
            Resource::Gpu
        } else {
            Resource::Cpu
        });
        let mut message = format!(
            "it needs {wants}, and pool {name} has {} free",
            format_amount(resource, pool.free[resource])
        );
        if resource == Resource::Gpu && pool.free.gpu() > 0 {
            message += &format!(
                ", at most {} on one node",
                format_amount(resource, pool.by_gpu.most_free(None))
            );
        }
        let count =
            |test: &dyn Fn(&Host) -> bool| pool.hosts.values().filter(|host| test(host)).count();
        let unsuited = |host: &Host| host.node.mismatch(placer.shape.pod(0)).is_some();
        for (nodes, what) in [
            (count(&|host| !host.open), "down, cordoned, unfit or changing pool"),
            (count(&|host| host.open && unsuited(host)), "ruled out by its constraints"),
            (count(&|host| host.reserved_by.is_some() && !placer.shape.0.preemptible), "reserved"),
        ] {
            if nodes > 0 {
                message += &format!(" ({nodes} of {} nodes {what})", pool.hosts.len());
            }
        }
        let among = |test: &dyn Fn(&Host) -> bool| {
            let hosts: Vec<_> =
                pool.hosts.values().filter(|host| !unsuited(host) && test(host)).collect();
            placer.place(&mut Draft::new(Horizon::Empty), &placer.minimum(), Some(&hosts)).is_some()
        };
        if placer.shape.counts(1).count() == 1 && !among(&|host| host.open) {
            return reason("no-room", message, "bring back or uncordon the nodes that it needs");
        }
        let unreserved = Needs { preemptible: true, ..placer.shape.0.clone() };
        if fits(
            Placer::new(pool, Shape(&unreserved), placer.project, placer.workload),
            Horizon::Now,
        ) {
            let message = format!(
                "{message}; the room that it could use is reserved for a workload that has waited longer"
            );
            return reason(
                "no-room",
                message,
                "wait until that has started, or submit it as preemptible so that it can be a guest",
            );
        }
        let (standing, remedy) = pool
            .queues(placer.project)
            .map(|queues| self.entitlement(pool, queues, request))
            .unwrap_or_default();
        reason("no-room", format!("{message}; {standing}"), &remedy)
    }

    fn entitlement(&self, pool: &Pool, queues: [&Queue; 2], request: &Amounts) -> (String, String) {
        // Its department's share matters only against other departments.
        let alone = pool
            .departments
            .values()
            .all(|other| other.id == queues[1].id || other.held == Amounts::ZERO);
        let beyond = queues
            .into_iter()
            .take(if alone { 1 } else { 2 })
            .find_map(|queue| Some((queue, queue.held.exceeded_with(request, &queue.share)?)));
        let (queue, resource) = beyond
            .unwrap_or((queues[0], if request.gpu() > 0 { Resource::Gpu } else { Resource::Cpu }));
        let amount = |amounts: &Amounts| format_amount(resource, amounts[resource]);
        let name = self.name_queue(queue.id);
        let holds = format!(
            "{name} holds {} of a fair share of {}",
            amount(&queue.held),
            amount(&queue.share.min(pool.capacity))
        );
        if beyond.is_some() {
            let remedy = format!(
                "wait for other work to end, give it a higher priority than its project's running work, or raise the quota of {name} to {}",
                amount(&(queue.held + *request))
            );
            return (format!("{holds}, so it may not take room from outside"), remedy);
        }
        let young = match pool.rules.min_runtime {
            0 => String::new(),
            time => format!(", or has run for less than {}", units::format_duration(time)),
        };
        let standing = format!(
            "{holds}, but the work in its way is non-preemptible, or is not borrowed{young}"
        );
        (standing, "wait for other work to end, or ask for less".to_owned())
    }

    fn name_queue(&self, id: u64) -> String {
        match self.state.departments.get(&DepartmentId(id)) {
            Some(department) => format!("department {}", department.name),
            None => format!("project {}", self.state.project_name(ProjectId(id))),
        }
    }

    fn name_nodes(&self, ids: impl Iterator<Item = u64>) -> String {
        let ids: std::collections::BTreeSet<_> = ids.collect();
        let names = ids
            .into_iter()
            .filter_map(|id| self.state.nodes.get(&NodeId(id)))
            .map(|node| &node.name);
        allot_domain::name_some(names).unwrap_or_default()
    }
}

fn reason(code: &str, message: String, remedy: &str) -> Reason {
    Reason { code: code.into(), message, remedy: remedy.into() }
}
