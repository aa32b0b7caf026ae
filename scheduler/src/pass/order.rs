//! Whose turn it is in one pool: departments in order, then the projects of each, then each project's workloads.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use allot_domain::{Amounts, DepartmentId, ProjectId, WorkloadId, organization::priority_value};

use crate::index::{GroupId, Pool, Queue};

/// A group's first workload. Within a project the least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    pub priority: Reverse<u32>,
    pub workload: WorkloadId,
    pub group: GroupId,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    WithinQuota,
    WithinShare,
    Borrowing,
}

/// A queue's place among its siblings, given its next workload. The least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    claim: Claim,
    rank: Reverse<u32>,
    fullness: u128,
    workload: WorkloadId,
}

impl Turn {
    pub fn of(queue: &Queue, request: &Amounts, workload: WorkloadId) -> Self {
        // An unlimited quota is good only for the queue's fair share.
        let is_owed = !queue.has_unlimited_gpus() || queue.is_entitled_to(request);
        let claim = if is_owed && queue.held.stays_within(request, &queue.terms.quota) {
            Claim::WithinQuota
        } else if queue.is_entitled_to(request) {
            Claim::WithinShare
        } else {
            Claim::Borrowing
        };
        Self {
            claim,
            rank: Reverse(priority_value(queue.terms.rank)),
            fullness: queue.fullness(&queue.held),
            workload,
        }
    }
}

/// Siblings in order of their turns.
struct Siblings<Id> {
    order: BTreeSet<(Turn, Id)>,
    turns: BTreeMap<Id, Turn>,
}

impl<Id> Default for Siblings<Id> {
    fn default() -> Self {
        Self { order: BTreeSet::new(), turns: BTreeMap::new() }
    }
}

impl<Id: Copy + Ord> Siblings<Id> {
    fn set(&mut self, id: Id, turn: Option<Turn>) {
        if let Some(old) = self.turns.remove(&id) {
            self.order.remove(&(old, id));
        }
        if let Some(turn) = turn {
            self.turns.insert(id, turn);
            self.order.insert((turn, id));
        }
    }
}

#[derive(Default)]
pub struct Line {
    /// With what each asks of this pool.
    tickets: BTreeMap<ProjectId, BTreeMap<Ticket, Amounts>>,
    projects: BTreeMap<DepartmentId, Siblings<ProjectId>>,
    departments: Siblings<DepartmentId>,
}

impl Line {
    /// Call [`Self::reorder`] for the project afterwards.
    pub fn set(&mut self, project: ProjectId, ticket: Ticket, request: Option<Amounts>) {
        let tickets = self.tickets.entry(project).or_default();
        match request {
            Some(request) => tickets.insert(ticket, request),
            None => tickets.remove(&ticket),
        };
    }

    pub fn next(&self) -> Option<(Turn, Ticket)> {
        let (turn, department) = self.departments.order.first()?;
        Some((*turn, self.next_of(*department)?.0))
    }

    fn next_of(&self, department: DepartmentId) -> Option<(Ticket, &Amounts)> {
        let (_, project) = self.projects.get(&department)?.order.first()?;
        self.tickets.get(project)?.first_key_value().map(|(ticket, request)| (*ticket, request))
    }

    pub fn reorder(&mut self, pool: &Pool, project: ProjectId) {
        let Some([own, department]) = pool.queues(project) else { return };
        let next = self.tickets.get(&project).and_then(BTreeMap::first_key_value);
        let turn = next.map(|(ticket, request)| Turn::of(own, request, ticket.workload));
        self.projects.entry(own.department).or_default().set(project, turn);
        let turn = self
            .next_of(own.department)
            .map(|(ticket, request)| Turn::of(department, request, ticket.workload));
        self.departments.set(own.department, turn);
    }

    pub fn reorder_all(&mut self, pool: &Pool) {
        for project in self.tickets.keys().copied().collect::<Vec<_>>() {
            self.reorder(pool, project);
        }
    }
}
