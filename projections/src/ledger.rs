//! Who has held what, and waited for how long, over a period. It is a fold of the log in whole numbers, so it is exact.

use std::collections::{BTreeMap, HashMap};

use allot_domain::{
    Amounts, DepartmentId, PoolId, ProjectId, State, Time, Touched, WorkloadId,
    organization::Terms,
    workloads::{Stage, Workload},
};

/// By ids. The department is the one that the project was in at the time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder {
    pub department: u64,
    pub project: u64,
    pub user: u64,
    pub pool: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    /// Times milliseconds, as is `within_quota`, which is of GPUs.
    pub held: Amounts,
    pub within_quota: u128,
    pub waiting_ms: u128,
    pub starts: u64,
    /// The whole waits that the starts ended.
    pub waited_ms: u128,
    pub preemptions: u64,
}

/// A workload as it last was.
#[derive(Clone, Copy)]
struct Stake {
    queue: (ProjectId, PoolId),
    user: u64,
    held: Amounts,
    is_waiting: bool,
    placed_at: Time,
    /// Its earlier waits.
    waited: i64,
    preemptions: u32,
}

/// A project in a pool. Nothing in it has changed since `since`.
#[derive(Default)]
struct Queue {
    since: Time,
    department: u64,
    quota: u128,
    /// What each holds, and how many of their workloads wait.
    users: BTreeMap<u64, (Amounts, u128)>,
}

#[derive(Default)]
pub struct Ledger {
    pub totals: BTreeMap<Holder, Totals>,
    /// Of the holders' ids, some of which may be gone by now.
    pub names: HashMap<u64, String>,
    /// Of the projects.
    pub clusters: HashMap<u64, u64>,
    stakes: BTreeMap<WorkloadId, Stake>,
    queues: BTreeMap<(ProjectId, PoolId), Queue>,
}

impl Ledger {
    /// `state` is as it was at that time.
    pub fn open(state: &State, since: Time) -> Self {
        let mut ledger = Self::default();
        state.workloads.values().for_each(|workload| _ = ledger.enter(state, workload, since));
        ledger
    }

    /// After each commit.
    pub fn follow(&mut self, state: &State, touched: &Touched) {
        let time = state.head.time;
        for id in &touched.workloads {
            let old = self.stakes.remove(id);
            if let Some(old) = old {
                let (held, waiting) =
                    self.settled(old.queue, time).users.entry(old.user).or_default();
                (*held, *waiting) = (*held - old.held, *waiting - u128::from(old.is_waiting));
            }
            let Some(workload) = state.workloads.get(id) else { continue };
            let (placed_at, waited, preemptions) =
                old.map_or((0, 0, 0), |old| (old.placed_at, old.waited, old.preemptions));
            let new = self.enter(state, workload, time);
            if new.placed_at != placed_at {
                let totals = self.totals_of(&new);
                totals.starts += 1;
                totals.waited_ms += u128::from((workload.waited - waited).unsigned_abs());
            }
            if new.preemptions > preemptions {
                self.totals_of(&old.unwrap_or(new)).preemptions +=
                    u64::from(new.preemptions - preemptions);
            }
        }
        if touched.organization {
            self.queues
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|queue| self.renew(state, queue, time));
        }
    }

    pub fn close(&mut self, until: Time) {
        self.queues
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|queue| _ = self.settled(queue, until));
    }

    /// One that waits counts in the first pool that it asks for.
    fn enter(&mut self, state: &State, workload: &Workload, time: Time) -> Stake {
        let is_waiting = workload.stage == Stage::Waiting;
        let pool = workload
            .pool
            .filter(|_| !is_waiting)
            .or_else(|| workload.pools().next())
            .unwrap_or_default();
        let Workload { placed_at, waited, preemptions, .. } = *workload;
        let (queue, user, held) =
            ((workload.project(), pool), workload.creator.id, workload.held());
        if !self.queues.contains_key(&queue) {
            self.renew(state, queue, time);
        }
        self.names.entry(user).or_insert_with(|| workload.creator_name.to_string());
        let own = self.settled(queue, time).users.entry(user).or_default();
        *own = (own.0 + held, own.1 + u128::from(is_waiting));
        let stake = Stake { queue, user, held, is_waiting, placed_at, waited, preemptions };
        self.stakes.insert(workload.id(), stake);
        stake
    }

    /// Takes the project's quota and department from the state.
    fn renew(&mut self, state: &State, (id, pool): (ProjectId, PoolId), time: Time) {
        let Some(project) = state.projects.get(&id) else { return };
        let queue = self.settled((id, pool), time);
        (queue.department, queue.quota) =
            (project.department_id, Terms::of_project(project, pool).quota.gpu());
        let department = state.departments.get(&DepartmentId(project.department_id));
        self.names.extend(department.map(|own| (project.department_id, own.name.clone())));
        self.names.extend(
            state.pools.contains_key(&pool).then(|| (pool.0, state.pool_name(pool).to_owned())),
        );
        self.names.insert(id.0, project.name.clone());
        self.clusters.insert(id.0, project.cluster_id);
    }

    /// Books the time since its last change. A project's users share its quota in proportion to what they hold.
    fn settled(&mut self, (project, pool): (ProjectId, PoolId), time: Time) -> &mut Queue {
        let queue = self.queues.entry((project, pool)).or_default();
        let ms = u128::from((time - std::mem::replace(&mut queue.since, time)).unsigned_abs());
        if ms == 0 {
            return queue;
        }
        queue.users.retain(|_, own| *own != (Amounts::ZERO, 0));
        let all: u128 = queue.users.values().map(|(held, _)| held.gpu()).sum();
        for (user, (held, waiting)) in &queue.users {
            let holder = Holder {
                department: queue.department,
                project: project.0,
                user: *user,
                pool: pool.0,
            };
            let totals = self.totals.entry(holder).or_default();
            totals.held += held.times(ms);
            totals.within_quota +=
                (held.gpu() * ms * all.min(queue.quota)).checked_div(all).unwrap_or(0);
            totals.waiting_ms += waiting * ms;
        }
        queue
    }

    fn totals_of(&mut self, stake: &Stake) -> &mut Totals {
        let (department, (project, pool)) =
            (self.queues.get(&stake.queue).map_or(0, |own| own.department), stake.queue);
        self.totals
            .entry(Holder { department, project: project.0, user: stake.user, pool: pool.0 })
            .or_default()
    }
}

impl Totals {
    pub fn add(&mut self, more: &Self) {
        self.held += more.held;
        self.within_quota += more.within_quota;
        self.waiting_ms += more.waiting_ms;
        self.starts += more.starts;
        self.waited_ms += more.waited_ms;
        self.preemptions += more.preemptions;
    }
}
