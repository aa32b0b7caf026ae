//! Lists objects, or describes one by its name, now or at any past moment.

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{Answer, EntityType, List, Refusal, Sealed, Word, WorkloadView, moment};
use allot_domain::{
    ClusterId, State, WorkloadId,
    access::{Grants, Holder, Place, RoleOf, check::find_holder, find_scope},
    assets, id_in,
    secrets::{Vault, holders, reveal},
};
use allot_scheduler::{Engine, Explainer};
use tokio::task::block_in_place;

use super::{
    Sources, as_of, missing_then,
    paging::{Cursor, Page, next_page_token},
    workload_list::WorkloadList,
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
        let cluster_name = present.cluster_name(cluster.0);
        self.add_urls(cluster_name, &mut answer.workloads);
        if list.at.is_none() {
            self.add_traffic(&mut answer.workloads);
        }
        // If the sealed values cannot be decrypted, the workload is shown without revealing them.
        if let Some(sealed) = sealed
            && let Ok(values) = self.vault().open(&sealed)
            && let Some(view) = answer.workloads.first_mut()
        {
            let specs = holders([&mut view.spec, &mut view.master_spec, &mut view.leader_spec]);
            for (field, spec) in specs {
                reveal(field, spec, &values);
            }
        }
        Ok(answer)
    }

    /// URLs depend on the gateway that is running now, so they are not part of the state.
    fn add_urls(&self, cluster: &str, views: &mut [WorkloadView]) {
        let serves_a_port = |view: &WorkloadView| {
            view.spec.as_ref().is_some_and(|spec| spec.served_ports().next().is_some())
        };
        if !views.iter().any(serves_a_port) {
            return;
        }
        let components = self.roster.components();
        let Some(gateway) = components.iter().find(|component| component.url.is_some()) else {
            return;
        };
        for view in views.iter_mut().filter(|view| serves_a_port(view)) {
            views::add_urls(view, cluster, gateway);
        }
    }

    fn add_traffic(&self, views: &mut [WorkloadView]) {
        for view in views {
            if view.spec.as_ref().is_some_and(|spec| spec.serving_port.is_some()) {
                view.traffic = Some(self.traffic().view(view.id, wall_clock()));
            }
        }
    }

    /// Returns the answer, and, if the caller is describing their own workload, its sealed
    /// (encrypted) values.
    ///
    /// Those are decrypted afterwards, so that the scheduler engine is not locked while the control
    /// service is asked to decrypt them.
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
            let mut sealed = None;
            if !list.name.is_empty()
                && let Some(view) = answer.workloads.first()
                && let Some(workload) = engine.state().workloads.get(&WorkloadId(view.id))
                && workload.creator == grants.actor
            {
                sealed = workload.submitted.sealed.clone();
            }
            Ok((answer, sealed))
        };
        if page.cursor.is_none() && moment.is_none() {
            return block_in_place(|| self.live.with_engine(read));
        }
        let frozen = self.state_for(present, list.at, page).await?;
        let outcome = block_in_place(|| frozen.with_engine(read));
        // The engine is as large as the state, and was needed only for this list's pages.
        if page.cursor.is_some()
            && outcome.as_ref().is_ok_and(|(answer, _)| answer.next_page.is_empty())
        {
            frozen.drop_engine();
        }
        outcome.map_err(|refusal| missing_then(refusal, &frozen.state))
    }
}

fn check_filters(list: &List) -> Result<(), Refusal> {
    use EntityType::{AccessKey, AccessRule, Department, Policy, Project, Workload};
    let kind = list.r#type();
    let is_asset = assets::noun_of(kind).is_some();
    let unsupported = if !list.project.is_empty() && kind != Workload {
        "project"
    } else if list.phase != 0 && kind != Workload {
        "phase"
    } else if !list.subject.is_empty() && !matches!(kind, Workload | AccessKey | AccessRule) {
        "subject"
    } else if !list.scope.is_empty() && !is_asset && kind != AccessRule {
        "scope"
    } else if list.effective && kind != Policy {
        "effective"
    } else if !list.named.is_empty() && kind != Workload {
        "named"
    } else if list.window.is_some() && kind != Workload {
        "window"
    } else if list.skip_idle_queues && !matches!(kind, Project | Department) {
        "skipIdleQueues"
    } else {
        return Ok(());
    };
    let problem = format!("a list of type {} has no such filter; leave it out", kind.word());
    Err(Refusal::invalid(problem).within(unsupported))
}

fn answer(
    explainer: &Explainer<'_>,
    grants: &Grants,
    cluster: ClusterId,
    list: &List,
    mut page: Page,
) -> Result<Answer, Refusal> {
    let state = explainer.state();
    let kind = list.r#type();
    let mut answer = as_of(&state.head);
    if kind == EntityType::Workload {
        let next =
            WorkloadList { explainer, grants, cluster, list }.fill(&mut page, &mut answer)?;
        answer.next_page = next.map(Cursor::token).unwrap_or_default();
        return Ok(answer);
    }
    // A predefined role has no id to be found by.
    if kind == EntityType::Role
        && let Ok(role @ RoleOf::Predefined(_)) = RoleOf::named(state, &list.name)
    {
        return Ok(Answer { roles: vec![views::predefined_role(role)], ..answer });
    }

    let holder = if list.subject.is_empty() {
        None
    } else {
        Some(find_holder(state, grants, &list.subject)?)
    };
    let user = match &holder {
        Some(Holder::Member(id)) => Some(id.0),
        // A group has no access keys, and no user has the id 0.
        Some(_) => Some(0),
        None => None,
    };
    let ids = if list.name.is_empty() {
        page.start().id..=u64::MAX
    } else {
        let id = find(state, grants, cluster, kind, &list.name, user)?;
        id..=id
    };
    let objects = views::Objects { explainer, grants, cluster, ids };
    let next = match kind {
        EntityType::Project => {
            page.fill(&mut answer.projects, objects.projects(list.skip_idle_queues))
        }
        EntityType::Department => {
            page.fill(&mut answer.departments, objects.departments(list.skip_idle_queues))
        }
        EntityType::Node => page.fill(&mut answer.nodes, objects.nodes()),
        EntityType::NodePool => page.fill(&mut answer.node_pools, objects.pools()),
        EntityType::Topology => page.fill(&mut answer.topologies, objects.topologies()),
        EntityType::Cluster => page.fill(&mut answer.clusters, objects.clusters()),
        EntityType::User => page.fill(&mut answer.users, objects.users()),
        EntityType::ServiceAccount => {
            page.fill(&mut answer.service_accounts, objects.service_accounts())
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
    answer.next_page = next_page_token(answer.position, next);
    Ok(answer)
}

/// Finds the id of the named object. For an access key, `user` is its owner, which defaults to the
/// caller.
fn find(
    state: &State,
    grants: &Grants,
    cluster: ClusterId,
    kind: EntityType,
    name: &str,
    user: Option<u64>,
) -> Result<u64, Refusal> {
    let if_visible =
        |exists: bool, id| if exists && grants.sees(state, id) { Some(id) } else { None };
    match kind {
        // These two have no names, and go by their ids.
        EntityType::AccessRule => {
            id_in(kind, name, |id| if_visible(state.access.rules.contains_key(&id), id))
        }
        EntityType::JoinToken => {
            id_in(kind, name, |id| if_visible(state.access.join_tokens.contains_key(&id), id))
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
