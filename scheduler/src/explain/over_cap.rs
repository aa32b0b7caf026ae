//! Explaining a workload that a limit or a quota keeps waiting.

use std::collections::BTreeMap;

use allot_domain::{Amounts, ProjectId, UNLIMITED, WorkloadId, format_amount};

use super::{
    Explainer,
    message::{Explanation, Message},
};
use crate::index::{Cap, CapViolation, Pool};

impl Explainer<'_> {
    pub(super) fn explain_over_cap(
        &self,
        pool: &Pool,
        violation: CapViolation,
        request: &Amounts,
    ) -> Explanation {
        let resource = violation.resource;
        let queue = self.name_queue(violation.queue);
        let pool_name = self.state.pool_name(pool.id);
        let requested = format_amount(resource, request[resource]);
        let max = format_amount(resource, violation.max);
        let shortfall = format_amount(resource, violation.held + request[resource] - violation.max);
        let or_wait = match violation.held {
            0 => String::new(),
            _ => format!(", or wait until {queue} has freed that much"),
        };
        let has_unlimited_quota = self
            .standing(pool.id, violation.queue)
            .is_some_and(|standing| standing.terms.quota[resource] == UNLIMITED);

        let mut explanation = match violation.cap {
            Cap::Limit => Explanation::new(
                "over-limit",
                format!(
                    "it asks for {requested}, and the limit of {queue} in pool {pool_name} is {max}"
                ),
                format!("raise the limit by {shortfall}{or_wait}"),
            ),
            Cap::Quota if has_unlimited_quota => Explanation::new(
                "over-quota",
                format!(
                    "it is non-preemptible and asks for {requested}, and the unlimited quota of \
                     {queue} in pool {pool_name} covers only the {max} that other quotas leave"
                ),
                format!(
                    "submit it as preemptible so that it can borrow, or give {queue} a quota with \
                     a number"
                ),
            ),
            Cap::Quota => Explanation::new(
                "over-quota",
                format!(
                    "it is non-preemptible and asks for {requested}, and the quota of {queue} in \
                     pool {pool_name} is {max}"
                ),
                format!(
                    "submit it as preemptible so that it can borrow, or raise the quota by \
                     {shortfall}{or_wait}"
                ),
            ),
        };
        if violation.held > 0 {
            explanation.message.append(self.describe_cap_usage(pool, violation));
        }
        explanation
    }

    /// Says how much of the cap (the limit or the quota) is in use, and by which workloads.
    fn describe_cap_usage(&self, pool: &Pool, violation: CapViolation) -> Message {
        let work = match violation.cap {
            Cap::Limit => "other work",
            Cap::Quota => "other non-preemptible work",
        };
        let held = format_amount(violation.resource, violation.held);
        let mut message = Message::from(format!(", of which {work} holds {held}"));

        let counts_against_cap = |id: &WorkloadId| {
            self.index.allocation_of(*id).is_some_and(|allocation| {
                allocation.pool == pool.id
                    && allocation.held[violation.resource] > 0
                    && (violation.cap == Cap::Limit || !allocation.is_preemptible)
            })
        };
        let mut workloads = Vec::new();
        for (id, project) in &pool.projects {
            if (project.id == violation.queue || project.department.0 == violation.queue)
                && let Some(allocated) = self.allocated_workloads().get(id)
            {
                workloads.extend(allocated.iter().copied().filter(counts_against_cap));
            }
        }
        if !workloads.is_empty() {
            message.push(" (");
            message.push_workloads(&workloads);
            message.push(")");
        }
        message
    }

    fn allocated_workloads(&self) -> &BTreeMap<ProjectId, Vec<WorkloadId>> {
        self.allocated.get_or_init(|| {
            let mut by_project: BTreeMap<_, Vec<_>> = BTreeMap::new();
            for (id, entry) in &self.index.entries {
                if entry.allocation.is_some() {
                    by_project.entry(entry.project).or_default().push(*id);
                }
            }
            by_project
        })
    }
}
