//! Lists workloads, or describes one by its name.

use std::sync::Arc;

use allot_bus_schemas::{Answer, EntityType, List, Phase, Refusal, Window, WorkloadName};
use allot_domain::{
    ClusterId, ProjectId, WorkloadId,
    access::{Grants, Noun, Permission, Verb},
    workloads::{Stage, Workload},
};
use allot_scheduler::Explainer;

use super::paging::{Cursor, Page};
use crate::views;

pub(super) struct WorkloadList<'a> {
    pub explainer: &'a Explainer<'a>,
    pub grants: &'a Grants,
    pub cluster: ClusterId,
    pub list: &'a List,
}

impl<'a> WorkloadList<'a> {
    /// Adds a page of workloads to the answer, and returns where the next page starts.
    pub fn fill(&self, page: &mut Page, answer: &mut Answer) -> Result<Option<Cursor>, Refusal> {
        let state = self.explainer.state();
        let list = self.list;
        let project = self.project()?;
        let is_wanted = |workload: &&Arc<Workload>| self.is_wanted(project, workload);
        let start_id = page.start().id;

        let ids = if !list.name.is_empty() {
            let name = WorkloadName { project: list.project.clone(), name: list.name.clone() };
            let id = state.find_workload(self.cluster, &name)?.id();
            id..=id
        } else if list.window.is_some() {
            WorkloadId(0)..=WorkloadId(u64::MAX)
        } else {
            WorkloadId(start_id)..=WorkloadId(u64::MAX)
        };
        let wanted = state.workloads.range(ids).map(|(_, workload)| workload).filter(is_wanted);
        let Some(Window { offset, limit, newest_first }) = list.window else {
            return Ok(self.add_views(wanted, page, answer));
        };

        // Finding the workloads is cheap, but building their views is costly. So only those in the
        // requested window (an offset and a limit) get a view.
        let mut wanted: Vec<_> = wanted.collect();
        answer.total = wanted.len() as u64;
        if newest_first {
            wanted.reverse();
        }
        let limit = limit.map_or(usize::MAX, |limit| limit as usize);
        let in_window = wanted.into_iter().skip(offset as usize).take(limit);
        // The cursor's workload may be gone from the list, if the caller's access has changed.
        let is_before_cursor = |id| if newest_first { id > start_id } else { id < start_id };
        let is_later_page = page.cursor.is_some();
        let remaining =
            in_window.skip_while(|workload| is_later_page && is_before_cursor(workload.id().0));
        Ok(self.add_views(remaining, page, answer))
    }

    /// Returns the one project that the question is about, if it names one.
    fn project(&self) -> Result<Option<ProjectId>, Refusal> {
        let Self { grants, list, .. } = self;
        if list.name.is_empty() && list.project.is_empty() {
            return Ok(None);
        }
        let state = self.explainer.state();
        let id = grants.find(state, EntityType::Project, self.cluster.0, &list.project)?;
        grants.require(Permission(Noun::Workloads, Verb::Read), grants.place(state, id))?;
        Ok(Some(ProjectId(id)))
    }

    fn is_wanted(&self, project: Option<ProjectId>, workload: &Workload) -> bool {
        let list = self.list;
        let matches = |filter: &str, value: &str| value.eq_ignore_ascii_case(filter);
        workload.cluster == self.cluster
            && workload.member_of.is_none()
            && project.is_none_or(|project| workload.project() == project)
            && (list.named.is_empty() || matches(&list.named, workload.name()))
            && (list.subject.is_empty() || matches(&list.subject, &workload.creator_name))
            && self.grants.sees_workload(self.explainer.state(), workload)
            && (list.phase() == Phase::Unspecified || workload.phase() == list.phase())
    }

    /// A workload whose pods do not all fit is repeated on the next page with the rest of them.
    fn add_views(
        &self,
        workloads: impl Iterator<Item = &'a Arc<Workload>>,
        page: &mut Page,
        answer: &mut Answer,
    ) -> Option<Cursor> {
        let explainer = self.explainer;
        let state = explainer.state();
        let start = page.start();
        for workload in workloads {
            let id = workload.id().0;
            let first_pod = if id == start.id { start.part } else { 0 };
            let cursor = |part| Some(Cursor { position: state.head.position, id, part });
            if page.is_full() {
                return cursor(0);
            }
            let view = views::workload_without_pods(explainer, Some(self.grants), workload);
            let mut view = page.take(view);
            if !self.list.name.is_empty() {
                let first_waiting = state
                    .active_members(workload)
                    .find(|member| member.stage == Stage::Waiting)
                    .unwrap_or(workload);
                view.place_in_queue = explainer.place_in_queue(first_waiting);
                view.estimated_start_at = explainer.estimate_start(first_waiting);
            }
            let mut pods = (0..).zip(views::pods(state, workload)).skip(first_pod as usize);
            // One pod always goes in, so paging advances even if the spec alone fills the page.
            if let Some((_, pod)) = pods.next() {
                view.pods.push(page.take(pod));
            }
            let next = page.fill(&mut view.pods, pods);
            answer.workloads.push(view);
            if let Some(part) = next {
                return cursor(part);
            }
        }
        None
    }
}
