//! Listing and describing objects, now or at any moment.

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{
    Answer, EntityType, List, Phase, Refusal, Sealed, Word, WorkloadName, WorkloadView, moment,
};
use allot_domain::{
    ClusterId, ProjectId, State, WorkloadId,
    access::{
        Grants, Holder, Noun, Permission, Place, RoleOf, Verb, check::find_holder, find_scope,
    },
    assets, id_in,
    secrets::{Vault, holders, reveal},
    workloads::Stage,
};
use allot_scheduler::{Engine, Explainer};
use tokio::task::block_in_place;

use super::{
    Sources, as_of, missing_then,
    paging::{Cursor, Page},
};
use crate::views;

impl Sources {
    pub(super) async fn list(
        &self,
        present: &State,
        grants: &Grants,
        cluster: ClusterId,
        list: &List,
        page: Page,
    ) -> Result<Answer, Refusal> {
        check_filters(list)?;
        if assets::noun_of(list.r#type()).is_some() {
            let then = self.state_for(present, list.at, page).await?;
            let answer = block_in_place(|| {
                super::assets::list(&then.state, grants, &self.vault(), cluster, list, page)
            });
            return answer.map_err(|refusal| {
                if list.at.is_some() { missing_then(refusal, &then.state) } else { refusal }
            });
        }
        let (mut answer, sealed) =
            self.list_with_engine(present, grants, cluster, list, page).await?;
        self.add_addresses(
            present.cluster_name(cluster.0),
            &mut answer.workloads,
            list.at.is_none(),
        );
        // It is shown all the same, with its values sealed, if they cannot be opened.
        if let Some((values, own)) = sealed
            .and_then(|sealed| self.vault().open(&sealed).ok())
            .zip(answer.workloads.first_mut())
        {
            let specs = holders([&mut own.spec, &mut own.master_spec, &mut own.leader_spec]);
            specs.for_each(|(holder, spec)| reveal(holder, spec, &values));
        }
        Ok(answer)
    }

    /// They are those of a gateway that is running now, so they are no part of the state.
    fn add_addresses(&self, cluster: &str, views: &mut [WorkloadView], with_traffic: bool) {
        let mut serving = views
            .iter_mut()
            .filter(|view| {
                view.spec.as_ref().is_some_and(|own| own.served_ports().next().is_some())
            })
            .peekable();
        let gateway = serving
            .peek()
            .and_then(|_| self.roster.components().into_iter().find(|own| own.url.is_some()));
        for view in serving {
            let has_port = view.spec.as_ref().is_some_and(|spec| spec.serving_port.is_some());
            view.traffic =
                (has_port && with_traffic).then(|| self.traffic().view(view.id, wall_clock()));
            gateway.iter().for_each(|gateway| views::add_urls(view, cluster, gateway));
        }
    }

    /// With the sealed values of a workload that its own creator has asked to have described.
    async fn list_with_engine(
        &self,
        present: &State,
        grants: &Grants,
        cluster: ClusterId,
        list: &List,
        page: Page,
    ) -> Result<(Answer, Option<Sealed>), Refusal> {
        let moment = list.at.and_then(|at| at.kind);
        let read = |engine: &mut Engine| -> Result<_, Refusal> {
            let now = match moment {
                Some(moment::Kind::Position(_)) => engine.state().head.time,
                Some(moment::Kind::Time(time)) => time.min(wall_clock()),
                None => wall_clock(),
            };
            let answer = answer(&engine.explainer(now), grants, cluster, list, page)?;
            if !answer.next_page.is_empty() {
                self.past.keep(engine.state().clone());
            }
            let described = answer.workloads.first().filter(|_| !list.name.is_empty());
            let workload =
                described.and_then(|view| engine.state().workloads.get(&WorkloadId(view.id)));
            let sealed = workload
                .filter(|own| own.creator == grants.actor)
                .and_then(|own| own.submitted.sealed.clone());
            Ok((answer, sealed))
        };
        if page.cursor.is_none() && moment.is_none() {
            return block_in_place(|| self.live.with_engine(read));
        }
        let frozen = self.state_for(present, list.at, page).await?;
        block_in_place(|| frozen.with_engine(read))
            .map_err(|refusal| missing_then(refusal, &frozen.state))
    }
}

fn check_filters(list: &List) -> Result<(), Refusal> {
    use EntityType::{AccessKey, AccessRule, Workload};
    for (field, stated, types) in [
        ("project", !list.project.is_empty(), [Workload].as_slice()),
        ("phase", list.phase != 0, &[Workload]),
        ("subject", !list.subject.is_empty(), &[Workload, AccessKey, AccessRule]),
        (
            "scope",
            !list.scope.is_empty() && assets::noun_of(list.r#type()).is_none(),
            &[AccessRule],
        ),
        ("effective", list.effective, &[EntityType::Policy]),
    ] {
        if stated && !types.contains(&list.r#type()) {
            return Err(Refusal::invalid(format!(
                "a list of type {} has no such filter; leave it out",
                list.r#type().word()
            ))
            .within(field));
        }
    }
    Ok(())
}

fn answer(
    explainer: &Explainer<'_>,
    grants: &Grants,
    cluster: ClusterId,
    list: &List,
    mut page: Page,
) -> Result<Answer, Refusal> {
    let (state, kind) = (explainer.state(), list.r#type());
    let mut answer = as_of(&state.head);
    if kind == EntityType::Workload {
        let next = list_workloads(explainer, grants, cluster, list, &mut page, &mut answer)?;
        answer.next_page = next.map(Cursor::token).unwrap_or_default();
        return Ok(answer);
    }
    if let (EntityType::Role, Ok(role @ RoleOf::Predefined(_))) =
        (kind, RoleOf::named(state, &list.name))
    {
        return Ok(Answer { roles: vec![views::predefined_role(role)], ..answer });
    }

    let holder = (!list.subject.is_empty())
        .then(|| find_holder(state, grants, &list.subject))
        .transpose()?;
    let user = holder.as_ref().map(|holder| if let Holder::Member(id) = holder { id.0 } else { 0 });
    let ids = match list.name.as_str() {
        "" => page.start().id..=u64::MAX,
        name => find(state, grants, cluster, kind, name, user).map(|id| id..=id)?,
    };
    let objects = views::Objects { explainer, grants, cluster, ids };
    let next = match kind {
        EntityType::Project => page.fill(&mut answer.projects, objects.projects()),
        EntityType::Department => page.fill(&mut answer.departments, objects.departments()),
        EntityType::Node => page.fill(&mut answer.nodes, objects.nodes()),
        EntityType::NodePool => page.fill(&mut answer.node_pools, objects.pools()),
        EntityType::Topology => page.fill(&mut answer.topologies, objects.topologies()),
        EntityType::Cluster => page.fill(&mut answer.clusters, objects.clusters()),
        EntityType::User => page.fill(&mut answer.users, objects.members(true)),
        EntityType::ServiceAccount => {
            page.fill(&mut answer.service_accounts, objects.members(false))
        }
        EntityType::AccessKey => page.fill(&mut answer.access_keys, objects.keys(user)),
        EntityType::Role => page.fill(&mut answer.roles, objects.roles()),
        EntityType::AccessRule => {
            let within = if list.scope.is_empty() {
                Place::ACCOUNT
            } else {
                find_scope(state, grants, cluster, &list.scope)?
            };
            page.fill(&mut answer.access_rules, objects.rules(holder, within))
        }
        EntityType::IdentityProvider => {
            page.fill(&mut answer.identity_providers, objects.providers())
        }
        EntityType::JoinToken => page.fill(&mut answer.join_tokens, objects.join_tokens()),
        _ => None,
    };
    answer.next_page = next
        .map(|id| Cursor { position: answer.position, id, part: 0 }.token())
        .unwrap_or_default();
    Ok(answer)
}

/// `user` is whose access key it is, if not the caller's.
fn find(
    state: &State,
    grants: &Grants,
    cluster: ClusterId,
    kind: EntityType,
    name: &str,
    user: Option<u64>,
) -> Result<u64, Refusal> {
    let seen = |exists: bool, id| (exists && grants.sees(state, id)).then_some(id);
    match kind {
        EntityType::AccessRule => {
            id_in(kind, name, |id| seen(state.access.rules.contains_key(&id), id))
        }
        EntityType::JoinToken => {
            id_in(kind, name, |id| seen(state.access.join_tokens.contains_key(&id), id))
        }
        EntityType::AccessKey => grants.find(state, kind, user.unwrap_or(grants.actor.id), name),
        EntityType::User | EntityType::ServiceAccount => {
            grants.find(state, kind, 0, &name.to_lowercase())
        }
        EntityType::Cluster | EntityType::Role | EntityType::IdentityProvider => {
            grants.find(state, kind, 0, name)
        }
        // Whoever may list pools may see their names.
        EntityType::NodePool => state.find(kind, cluster.0, name),
        _ => grants.find(state, kind, cluster.0, name),
    }
}

fn list_workloads(
    explainer: &Explainer<'_>,
    grants: &Grants,
    cluster: ClusterId,
    list: &List,
    page: &mut Page,
    answer: &mut Answer,
) -> Result<Option<Cursor>, Refusal> {
    let (state, start) = (explainer.state(), page.start());
    let described = !list.name.is_empty();
    let project = if described || !list.project.is_empty() {
        let id = grants.find(state, EntityType::Project, cluster.0, &list.project)?;
        grants.require(Permission(Noun::Workloads, Verb::Read), grants.place(state, id))?;
        Some(ProjectId(id))
    } else {
        None
    };
    let ids = if described {
        let id = state
            .find_workload(
                cluster,
                &WorkloadName { project: list.project.clone(), name: list.name.clone() },
            )?
            .id();
        id..=id
    } else {
        WorkloadId(start.id)..=WorkloadId(u64::MAX)
    };

    let wanted = state.workloads.range(ids).map(|(_, workload)| workload).filter(|workload| {
        workload.cluster == cluster
            && workload.member_of.is_none()
            && project.is_none_or(|project| workload.project() == project)
            && (list.subject.is_empty()
                || workload.creator_name.eq_ignore_ascii_case(&list.subject))
            && grants.sees_workload(state, workload)
            && (list.phase() == Phase::Unspecified || workload.phase() == list.phase())
    });
    for workload in wanted {
        let id = workload.id().0;
        let first_pod = if id == start.id { start.part } else { 0 };
        let cursor = |part| Some(Cursor { position: state.head.position, id, part });
        if page.is_full() {
            return Ok(cursor(0));
        }
        let mut view = page.take(views::workload_without_pods(explainer, Some(grants), workload));
        let first_waiting = state
            .active_members(workload)
            .find(|own| own.stage == Stage::Waiting)
            .unwrap_or(workload);
        view.place_in_queue = described.then(|| explainer.place_in_queue(first_waiting)).flatten();
        view.estimated_start_at =
            described.then(|| explainer.estimate_start(first_waiting)).flatten();
        let mut pods = (0..).zip(views::pods(state, workload)).skip(first_pod as usize);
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
