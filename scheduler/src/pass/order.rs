//! The order in which the waiting workloads of one pool are served.
//!
//! The order has three levels. Within a project, workloads go by priority and then by submission.
//! The projects of a department are compared by their [`Precedence`], given the workload that each
//! would run next. The departments are compared in the same way, each with the next workload of its
//! first project. Starting a workload changes what its queues (its project and its department)
//! hold, so they are then moved to their new places in the order, which takes logarithmic time.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use allot_domain::{Amounts, DepartmentId, ProjectId, WorkloadId, organization::priority_value};

use crate::index::{Group, GroupId, Pool, Queue};

/// The first ready workload of a group, which is a project's waiting workloads with identical
/// requests. Within a project, the lowest value is served first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupHead {
    priority: Reverse<u32>,
    pub workload: WorkloadId,
    pub group: GroupId,
}

impl GroupHead {
    pub fn of(id: GroupId, group: &Group) -> Option<Self> {
        let workload = *group.ready.first()?;
        Some(Self { priority: Reverse(group.needs.priority), workload, group: id })
    }
}

/// Where a queue would stand if it got its next request. Earlier variants are served first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Entitlement {
    WithinQuota,
    WithinShare,
    Borrowing,
}

/// Orders a queue among its siblings. The fields are compared in order, and the lowest goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Precedence {
    entitlement: Entitlement,
    rank: Reverse<u32>,
    dominant_share: u128,
    /// Ids grow with time, so a tie goes to the older workload.
    next_workload: WorkloadId,
}

impl Precedence {
    pub fn of(queue: &Queue, request: &Amounts, next_workload: WorkloadId) -> Self {
        // An unlimited quota counts only up to the queue's fair share.
        let is_within_quota = queue.held.stays_within(request, &queue.terms.quota)
            && (!queue.has_unlimited_gpus() || queue.is_entitled_to(request));
        let entitlement = if is_within_quota {
            Entitlement::WithinQuota
        } else if queue.is_entitled_to(request) {
            Entitlement::WithinShare
        } else {
            Entitlement::Borrowing
        };
        Self {
            entitlement,
            rank: Reverse(priority_value(queue.terms.rank)),
            dominant_share: queue.dominant_share(),
            next_workload,
        }
    }
}

/// Sibling queues that have a workload waiting, sorted by precedence.
#[derive(Default)]
struct Siblings<Id> {
    sorted: BTreeSet<(Precedence, Id)>,
    precedences: BTreeMap<Id, Precedence>,
}

impl<Id: Copy + Ord> Siblings<Id> {
    /// Moves a queue to its new position, or removes it if it has no precedence.
    fn set(&mut self, id: Id, precedence: Option<Precedence>) {
        if let Some(old) = self.precedences.remove(&id) {
            self.sorted.remove(&(old, id));
        }
        if let Some(precedence) = precedence {
            self.precedences.insert(id, precedence);
            self.sorted.insert((precedence, id));
        }
    }
}

/// The groups that have yet to be served in one pool, during one round.
#[derive(Default)]
pub struct PoolOrder {
    /// The heads of each project's groups, with what each requests in this pool.
    heads: BTreeMap<ProjectId, BTreeMap<GroupHead, Amounts>>,
    projects: BTreeMap<DepartmentId, Siblings<ProjectId>>,
    departments: Siblings<DepartmentId>,
}

impl PoolOrder {
    /// The caller must call [`Self::reorder`] for the project afterwards.
    pub fn insert(&mut self, project: ProjectId, head: GroupHead, request: Amounts) {
        self.heads.entry(project).or_default().insert(head, request);
    }

    /// The caller must call [`Self::reorder`] for the project afterwards.
    pub fn remove(&mut self, project: ProjectId, head: GroupHead) {
        self.heads.entry(project).or_default().remove(&head);
    }

    /// Returns the workload to serve next, with the precedence of its department.
    pub fn first(&self) -> Option<(Precedence, GroupHead)> {
        let (precedence, department) = self.departments.sorted.first()?;
        let (head, _) = self.first_in_department(*department)?;
        Some((*precedence, *head))
    }

    fn first_in_department(&self, department: DepartmentId) -> Option<(&GroupHead, &Amounts)> {
        let (_, project) = self.projects.get(&department)?.sorted.first()?;
        self.first_in_project(*project)
    }

    fn first_in_project(&self, project: ProjectId) -> Option<(&GroupHead, &Amounts)> {
        self.heads.get(&project)?.first_key_value()
    }

    /// Moves a project and its department to their new places, after the project's group heads or
    /// its totals have changed.
    pub fn reorder(&mut self, pool: &Pool, project: ProjectId) {
        let Some(queues) = pool.queues(project) else { return };
        let department = queues.project.department;

        let precedence = self
            .first_in_project(project)
            .map(|(head, request)| Precedence::of(queues.project, request, head.workload));
        self.projects.entry(department).or_default().set(project, precedence);

        let precedence = self
            .first_in_department(department)
            .map(|(head, request)| Precedence::of(queues.department, request, head.workload));
        self.departments.set(department, precedence);
    }

    pub fn reorder_all(&mut self, pool: &Pool) {
        let projects: Vec<_> = self.heads.keys().copied().collect();
        for project in projects {
            self.reorder(pool, project);
        }
    }
}
