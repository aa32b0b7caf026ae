//! The ledger behind the consumption report: who held what in a period, and how long they waited.
//!
//! A ledger is opened with the state at the start of the period, follows each commit, and is closed
//! at the end. What a project holds in a pool is constant between two changes, so time is booked
//! lazily: just before each change, for all the time since the previous one. Every input comes from
//! the log and the arithmetic is in integers, so the same period always gives the same totals.

use std::collections::{BTreeMap, HashMap};

use allot_domain::{
    Amounts, DepartmentId, PoolId, ProjectId, State, Time, Touched, WorkloadId,
    organization::Terms,
    workloads::{Stage, Workload},
};

/// The ids under which usage is booked. The department is the project's at the time of use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder {
    pub department: u64,
    pub project: u64,
    pub user: u64,
    pub pool: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    /// The amounts held, multiplied by the milliseconds for which they were held.
    pub held: Amounts,
    /// The part of the GPUs in `held` that was within the project's quota.
    pub within_quota: u128,
    /// The time that workloads spent waiting during the period.
    pub waiting_ms: u128,
    pub starts: u64,
    /// The full length of the waits before the starts that `starts` counts, including any part
    /// before the period.
    pub waited_ms: u128,
    pub preemptions: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct QueueId {
    project: ProjectId,
    pool: PoolId,
}

impl QueueId {
    fn holder(self, department: u64, user: u64) -> Holder {
        Holder { department, project: self.project.0, user, pool: self.pool.0 }
    }
}

/// What the ledger last saw of a workload.
#[derive(Clone, Copy)]
struct TrackedWorkload {
    queue_id: QueueId,
    user: u64,
    held: Amounts,
    is_waiting: bool,
    placed_at: Time,
    /// The total of its waits that have ended.
    waited_ms: i64,
    preemptions: u32,
}

/// A project's use of one pool, which has been constant since `booked_until`.
#[derive(Default)]
struct Queue {
    booked_until: Time,
    department: u64,
    gpu_quota: u128,
    users: BTreeMap<u64, UserLoad>,
}

#[derive(Default)]
struct UserLoad {
    held: Amounts,
    waiting_workloads: u128,
}

#[derive(Default)]
pub struct Ledger {
    pub totals: BTreeMap<Holder, Totals>,
    /// The name of each id in a [`Holder`]. The present state lacks the names of deleted objects.
    pub names: HashMap<u64, String>,
    /// The id of each project's cluster.
    pub clusters: HashMap<u64, u64>,
    workloads: BTreeMap<WorkloadId, TrackedWorkload>,
    queues: BTreeMap<QueueId, Queue>,
}

impl Ledger {
    /// Starts a period at `since`. `state` must be the state at that time.
    pub fn open(state: &State, since: Time) -> Self {
        let mut ledger = Self::default();
        for workload in state.workloads.values() {
            ledger.track(state, workload, since);
        }
        ledger
    }

    /// Takes in one commit, given the state after it.
    pub fn follow(&mut self, state: &State, touched: &Touched) {
        let time = state.head.time;
        for id in &touched.workloads {
            let old = self.untrack(*id, time);
            if let Some(workload) = state.workloads.get(id) {
                let new = self.track(state, workload, time);
                self.count_starts_and_preemptions(old, new);
            }
        }
        if touched.organization {
            for queue_id in self.queue_ids() {
                self.refresh_queue(state, queue_id, time);
            }
        }
    }

    pub fn close(&mut self, until: Time) {
        for queue_id in self.queue_ids() {
            self.book_until(queue_id, until);
        }
    }

    fn queue_ids(&self) -> Vec<QueueId> {
        self.queues.keys().copied().collect()
    }

    /// Adds the workload to its queue. A waiting one counts in the first pool that it asks for.
    fn track(&mut self, state: &State, workload: &Workload, time: Time) -> TrackedWorkload {
        let is_waiting = workload.stage == Stage::Waiting;
        let pool = match workload.pool {
            Some(pool) if !is_waiting => pool,
            _ => workload.pools().next().unwrap_or_default(),
        };
        let tracked = TrackedWorkload {
            queue_id: QueueId { project: workload.project(), pool },
            user: workload.creator.id,
            held: workload.held(),
            is_waiting,
            placed_at: workload.placed_at,
            waited_ms: workload.waited_ms,
            preemptions: workload.preemptions,
        };
        if !self.queues.contains_key(&tracked.queue_id) {
            self.refresh_queue(state, tracked.queue_id, time);
        }
        self.names.entry(tracked.user).or_insert_with(|| workload.creator_name.to_string());
        let load = self.book_until(tracked.queue_id, time).users.entry(tracked.user).or_default();
        load.held += tracked.held;
        load.waiting_workloads += u128::from(is_waiting);
        self.workloads.insert(workload.id(), tracked);
        tracked
    }

    fn untrack(&mut self, id: WorkloadId, time: Time) -> Option<TrackedWorkload> {
        let tracked = self.workloads.remove(&id)?;
        let load = self.book_until(tracked.queue_id, time).users.entry(tracked.user).or_default();
        load.held -= tracked.held;
        load.waiting_workloads -= u128::from(tracked.is_waiting);
        Some(tracked)
    }

    /// `old` is `None` for a workload that the commit submitted.
    fn count_starts_and_preemptions(&mut self, old: Option<TrackedWorkload>, new: TrackedWorkload) {
        let old =
            old.unwrap_or(TrackedWorkload { placed_at: 0, waited_ms: 0, preemptions: 0, ..new });
        if new.placed_at != old.placed_at {
            let totals = self.totals_of(&new);
            totals.starts += 1;
            totals.waited_ms += u128::from((new.waited_ms - old.waited_ms).unsigned_abs());
        }
        if new.preemptions > old.preemptions {
            // A preemption counts in the pool where the workload ran, not where it waits next.
            self.totals_of(&old).preemptions += u64::from(new.preemptions - old.preemptions);
        }
    }

    /// Takes the project's quota, department and names from the state.
    fn refresh_queue(&mut self, state: &State, id: QueueId, time: Time) {
        let Some(project) = state.projects.get(&id.project) else { return };
        let queue = self.book_until(id, time);
        queue.department = project.department_id;
        queue.gpu_quota = Terms::of_project(project, id.pool).quota.gpu();
        if let Some(department) = state.departments.get(&DepartmentId(project.department_id)) {
            self.names.insert(project.department_id, department.name.clone());
        }
        if state.pools.contains_key(&id.pool) {
            self.names.insert(id.pool.0, state.pool_name(id.pool).to_owned());
        }
        self.names.insert(id.project.0, project.name.clone());
        self.clusters.insert(id.project.0, project.cluster_id);
    }

    /// Books the queue's usage up to `time`, and returns the queue, which is then safe to change.
    fn book_until(&mut self, id: QueueId, time: Time) -> &mut Queue {
        let queue = self.queues.entry(id).or_default();
        let elapsed_ms = u128::from((time - queue.booked_until).unsigned_abs());
        queue.booked_until = time;
        if elapsed_ms == 0 {
            return queue;
        }
        queue.users.retain(|_, load| load.held != Amounts::ZERO || load.waiting_workloads != 0);
        let gpus_held: u128 = queue.users.values().map(|load| load.held.gpu()).sum();
        let gpus_within_quota = gpus_held.min(queue.gpu_quota);
        for (user, load) in &queue.users {
            let totals = self.totals.entry(id.holder(queue.department, *user)).or_default();
            totals.held += load.held.times(elapsed_ms);
            // A project's users share its quota in proportion to what they hold.
            let gpu_ms = load.held.gpu() * elapsed_ms;
            totals.within_quota += (gpu_ms * gpus_within_quota).checked_div(gpus_held).unwrap_or(0);
            totals.waiting_ms += load.waiting_workloads * elapsed_ms;
        }
        queue
    }

    fn totals_of(&mut self, workload: &TrackedWorkload) -> &mut Totals {
        let department = self.queues.get(&workload.queue_id).map_or(0, |queue| queue.department);
        self.totals.entry(workload.queue_id.holder(department, workload.user)).or_default()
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
