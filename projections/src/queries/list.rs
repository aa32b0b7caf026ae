//! Listing and describing objects, now or at any moment.

use allot_bus_schemas::{Answer, EntityType, ErrorCode, List, Phase, Refusal, Word, WorkloadName, moment};
use allot_domain::{ClusterId, ProjectId, State, WorkloadId};
use allot_scheduler::{Engine, Explainer};
use tokio::task::block_in_place;

use super::{
    Sources, as_of,
    paging::{Cursor, Page},
};
use crate::{past::Cutoff, views, wall_clock};

impl Sources {
    pub(super) async fn list(
        &self,
        present: &State,
        cluster: ClusterId,
        list: &List,
        page: Page,
    ) -> Result<Answer, Refusal> {
        let moment = list.at.and_then(|at| at.kind);
        let read = |engine: &mut Engine| -> Result<Answer, Refusal> {
            let now = match moment {
                Some(moment::Kind::Position(_)) => engine.state().head.time,
                Some(moment::Kind::Time(time)) => time.min(wall_clock()),
                None => wall_clock(),
            };
            let answer = answer(&engine.explainer(now), cluster, list, page)?;
            if !answer.next_page.is_empty() {
                self.past.keep(engine.state().clone());
            }
            Ok(answer)
        };
        let cutoff = match page.cursor {
            Some(cursor) => Cutoff::at(cursor.position, &present.head)?,
            None if moment.is_some() => Cutoff::new(list.at, &present.head)?,
            None => return block_in_place(|| self.live.with_engine(read)),
        };
        let frozen = self.past.state_at(cutoff, present).await?;
        block_in_place(|| frozen.with_engine(read)).map_err(|refusal| match refusal.code() {
            ErrorCode::NotFound => {
                let cause = refusal.message.split(';').next().unwrap_or_default();
                let position = frozen.state.head.position;
                Refusal::not_found(format!(
                    "at position {position} {cause}; `allot history` shows when it came and went"
                ))
            }
            _ => refusal,
        })
    }
}

fn answer(explainer: &Explainer<'_>, cluster: ClusterId, list: &List, mut page: Page) -> Result<Answer, Refusal> {
    let (state, kind) = (explainer.state(), list.r#type());
    let mut answer = as_of(&state.head);
    if kind == EntityType::Workload {
        let next = list_workloads(explainer, cluster, list, &mut page, &mut answer)?;
        answer.next_page = next.map(Cursor::token).unwrap_or_default();
        return Ok(answer);
    }
    if !list.project.is_empty() || list.phase != 0 {
        return Err(Refusal::invalid("only workloads have a project or a phase; leave those out"));
    }
    if matches!(kind, EntityType::Account | EntityType::Login | EntityType::Unspecified) {
        let listable = "workload, project, department, node, node-pool, topology or cluster";
        return Err(Refusal::invalid(format!("{:?} cannot be listed; ask for {listable}", kind.word())).within("type"));
    }

    let ids = match list.name.as_str() {
        "" => page.start().id..=u64::MAX,
        name => state.find(kind, if kind == EntityType::Cluster { 0 } else { cluster.0 }, name).map(|id| id..=id)?,
    };
    let objects = views::Objects { explainer, cluster, ids };
    let next = match kind {
        EntityType::Project => page.fill(&mut answer.projects, objects.projects()),
        EntityType::Department => page.fill(&mut answer.departments, objects.departments()),
        EntityType::Node => page.fill(&mut answer.nodes, objects.nodes()),
        EntityType::NodePool => page.fill(&mut answer.node_pools, objects.pools()),
        EntityType::Topology => page.fill(&mut answer.topologies, objects.topologies()),
        _ => page.fill(&mut answer.clusters, objects.clusters()),
    };
    answer.next_page = next.map(|id| Cursor { position: answer.position, id, part: 0 }.token()).unwrap_or_default();
    Ok(answer)
}

fn list_workloads(
    explainer: &Explainer<'_>,
    cluster: ClusterId,
    list: &List,
    page: &mut Page,
    answer: &mut Answer,
) -> Result<Option<Cursor>, Refusal> {
    let (state, start) = (explainer.state(), page.start());
    let described = !list.name.is_empty();
    let project = match list.project.as_str() {
        "" => None,
        name => Some(ProjectId(state.find(EntityType::Project, cluster.0, name)?)),
    };
    let ids = if described {
        let id = state
            .find_workload(cluster, &WorkloadName { project: list.project.clone(), name: list.name.clone() })?
            .id();
        id..=id
    } else {
        WorkloadId(start.id)..=WorkloadId(u64::MAX)
    };

    let wanted = state.workloads.range(ids).map(|(_, workload)| workload).filter(|workload| {
        workload.cluster == cluster
            && project.is_none_or(|project| workload.project() == project)
            && (list.phase() == Phase::Unspecified || workload.phase() == list.phase())
    });
    for workload in wanted {
        let id = workload.id().0;
        let first_pod = if id == start.id { start.part } else { 0 };
        let cursor = |part| Some(Cursor { position: state.head.position, id, part });
        if page.is_full() {
            return Ok(cursor(0));
        }
        let mut view = page.take(views::workload_without_pods(explainer, workload));
        view.place_in_queue = described.then(|| explainer.place_in_queue(workload)).flatten();
        let mut pods = (0..).zip(views::pods(workload)).skip(first_pod as usize);
        // The first goes in regardless, so that even a huge spec leaves room for progress.
        view.pods.extend(pods.next().map(|(_, pod)| page.take(pod)));
        let next = page.fill(&mut view.pods, pods);
        answer.workloads.push(view);
        if let Some(part) = next {
            return Ok(cursor(part));
        }
    }
    Ok(None)
}
