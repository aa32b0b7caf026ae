//! What changed between two moments.

use std::{collections::BTreeSet, sync::Arc};

use allot_bus_schemas::{
    Answer, Diff, Difference, DifferenceKind, EntityType, Refusal, Word, units::format_time,
};
use allot_domain::{
    ClusterId, DepartmentId, NodeId, PoolId, ProjectId, State, SubjectId, TopologyId, WorkloadId,
    access::{Grants, Noun, settings},
    name_some,
};
use allot_event_log::past::Cutoff;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::{
    Sources, as_of,
    paging::{Cursor, Page},
};
use crate::{
    facts::{self, Namer},
    views,
};

impl Sources {
    pub(super) async fn diff(
        &self,
        present: &State,
        grants: &Grants,
        cluster: ClusterId,
        diff: Diff,
        mut page: Page,
    ) -> Result<Answer, Refusal> {
        let from = diff.from.ok_or_else(|| {
            Refusal::invalid("it is missing; give a position or a time").within("from")
        })?;
        let (from, to) = match page.cursor {
            Some(cursor) => (
                Cutoff::at(cursor.part, &present.head)?,
                Cutoff::at(cursor.position, &present.head)?,
            ),
            None => (Cutoff::new(Some(from), &present.head)?, Cutoff::new(diff.to, &present.head)?),
        };
        let before = self.past.state_at(from, present).await?;
        let after = self.past.state_at(to, present).await?;
        let (before, after) = (&before.state, &after.state);

        let mut answer = as_of(&after.head);
        let next = block_in_place(|| {
            let ids: BTreeSet<u64> =
                ids(before).chain(ids(after)).filter(|id| *id >= page.start().id).collect();
            let differences = ids
                .into_iter()
                .filter_map(|id| Some((id, compare(before, after, grants, cluster, id)?)));
            page.fill(&mut answer.differences, differences)
        });
        let cursor = |id| Cursor { position: after.head.position, id, part: before.head.position };
        answer.next_page = next.map(|id| cursor(id).token()).unwrap_or_default();
        Ok(answer)
    }
}

fn ids(state: &State) -> impl Iterator<Item = u64> {
    // The account is 0, and clusters, assets and the objects of access are those with stamps.
    ([0].into_iter().chain(state.stamps.keys().copied()))
        .chain(state.departments.keys().map(|id| id.0))
        .chain(state.projects.keys().map(|id| id.0))
        .chain(state.pools.keys().map(|id| id.0))
        .chain(state.topologies.keys().map(|id| id.0))
        .chain(state.nodes.keys().map(|id| id.0))
        .chain(state.workloads.keys().map(|id| id.0))
}

fn compare(
    before: &State,
    after: &State,
    grants: &Grants,
    cluster: ClusterId,
    id: u64,
) -> Option<Difference> {
    let workloads = before.workloads.get(&WorkloadId(id)).zip(after.workloads.get(&WorkloadId(id)));
    if workloads.is_some_and(|(old, new)| Arc::ptr_eq(old, new)) {
        return None;
    }
    let [old, new] = [before, after]
        .map(|state| Facts::of(state, id).filter(|facts| [0, cluster.0].contains(&facts.cluster)));
    let latest = if new.is_some() { after } else { before };
    if !if id == 0 { grants.reads(Noun::Settings, latest, 0) } else { grants.sees(latest, id) } {
        return None;
    }
    let (change, facts) = match (&old, &new) {
        (Some(_), Some(new)) => (DifferenceKind::Changed, new),
        (None, Some(new)) => (DifferenceKind::Added, new),
        (old, None) => (DifferenceKind::Removed, old.as_ref()?),
    };
    let [was, is] = [&old, &new]
        .map(|facts| facts.as_ref().map(|facts| facts::flatten(&facts.fields)).unwrap_or_default());
    let fields = facts::differences(&was, &is);
    (change != DifferenceKind::Changed || !fields.is_empty()).then(|| Difference {
        change: change.into(),
        entity_type: facts.kind.into(),
        entity_name: facts.name.clone(),
        entity_id: id,
        project: facts.project.clone(),
        fields,
    })
}

/// What is compared of an object. Figures that follow from others, such as fair shares, would only be noise.
struct Facts {
    kind: EntityType,
    /// 0 for what belongs to the account.
    cluster: u64,
    name: String,
    project: Option<String>,
    fields: Value,
}

impl Facts {
    fn of(state: &State, id: u64) -> Option<Self> {
        let (access, names) = (&state.access, &mut Named(state));
        let facts = |kind, cluster, name: &str, fields| {
            Some(Self { kind, cluster, name: name.to_owned(), project: None, fields })
        };
        if let Some(workload) = state.workloads.get(&WorkloadId(id)) {
            let nodes: BTreeSet<_> = workload
                .pods
                .iter()
                .filter(|pod| pod.is_held())
                .map(|pod| &pod.node_name)
                .collect();
            let counted = |count: u32| (count > 0).then_some(count);
            let fields = json!({
                "phase": workload.phase().word(),
                "nodes": name_some(nodes.into_iter()),
                "gpusHeld": Some(views::gpus(workload.held())).filter(|gpus| *gpus > 0.0),
                "preemptions": counted(workload.preemptions),
                "retries": counted(workload.retries),
                "exitCode": views::exit_code(workload),
            });
            let project = Some(state.project_name(workload.project()).to_owned());
            let part = workload
                .member_of
                .map(|own| format!(" ({} {})", workload.member_noun(), own.number));
            facts(
                EntityType::Workload,
                workload.cluster.0,
                &format!("{}{}", workload.name(), part.unwrap_or_default()),
                fields,
            )
            .map(|facts| Self { project, ..facts })
        } else if let Some(node) = state.nodes.get(&NodeId(id)) {
            let fields = json!({
                "ready": node.ready,
                "cordoned": node.cordoned,
                "pool": state.pool_name(node.pool),
                "gpus": node.inventory.gpus.len(),
                "gpusWithheld": Some(node.inventory.gpus.iter().filter(|gpu| gpu.withheld.is_some()).count()).filter(|count| *count > 0),
                "allow": node.inventory.allow,
                "labels": node.labels,
                "taints": facts::taints(&node.taints),
            });
            facts(EntityType::Node, node.cluster.0, &node.name, fields)
        } else if let Some(project) = state.projects.get(&ProjectId(id)) {
            let fields = facts::project(project, names);
            facts(EntityType::Project, project.cluster_id, &project.name, fields)
        } else if let Some(department) = state.departments.get(&DepartmentId(id)) {
            let fields = facts::department(department, names);
            facts(EntityType::Department, department.cluster_id, &department.name, fields)
        } else if let Some(pool) = state.pools.get(&PoolId(id)) {
            facts(
                EntityType::NodePool,
                pool.cluster_id,
                state.pool_name(PoolId(id)),
                json!(pool.settings),
            )
        } else if let Some(topology) = state.topologies.get(&TopologyId(id)) {
            facts(
                EntityType::Topology,
                topology.cluster_id,
                &topology.name,
                json!({"levels": topology.levels}),
            )
        } else if let Some(cluster) = state.clusters.get(&ClusterId(id)) {
            facts(EntityType::Cluster, 0, &cluster.name, json!({"settings": cluster.settings}))
        } else if let Some(asset) = state.assets.get(&id) {
            let mut fields = facts::asset(asset, names);
            fields["changedAt"] =
                json!(state.stamps.get(&id).map(|stamp| format_time(stamp.updated_at)));
            facts(
                asset.r#type(),
                state.place_or_account(asset.scope_id).cluster,
                &asset.name,
                fields,
            )
        } else if let Some(member) = access.members.get(&SubjectId(id)) {
            let mut fields = facts::subject(&member.subject, names);
            fields["claims"] = member.claims.as_ref().map(facts::claims).into();
            facts(
                if member.is_user { EntityType::User } else { EntityType::ServiceAccount },
                0,
                &member.name,
                fields,
            )
        } else if let Some(own) = access.keys.get(&id) {
            facts(EntityType::AccessKey, 0, &own.key.name, facts::key(&own.key, names))
        } else if let Some(role) = access.roles.get(&id) {
            facts(EntityType::Role, 0, &role.name, facts::role(role))
        } else if let Some(rule) = access.rules.get(&id) {
            facts(
                EntityType::AccessRule,
                0,
                &facts::holder_of(rule, names),
                facts::rule(rule, names),
            )
        } else if let Some(token) = access.join_tokens.get(&id) {
            facts(
                EntityType::JoinToken,
                token.cluster_id,
                &id.to_string(),
                facts::join_token(token),
            )
        } else if let Some(provider) = access.provider.as_ref().filter(|provider| provider.id == id)
        {
            facts(
                EntityType::IdentityProvider,
                0,
                &provider.settings.name,
                json!(provider.settings),
            )
        } else {
            facts(EntityType::Account, 0, "settings", json!(settings::effective(&access.settings)))
                .filter(|_| id == 0)
        }
    }
}

struct Named<'a>(&'a State);

impl Namer for Named<'_> {
    fn name(&mut self, id: u64) -> String {
        let Self(state) = self;
        let member = state.access.members.get(&SubjectId(id)).map(|member| &member.subject.name);
        let role = || state.access.roles.get(&id).map(|role| &role.name);
        let department =
            || state.departments.get(&DepartmentId(id)).map(|department| &department.name);
        let asset = || state.assets.get(&id).map(|asset| &asset.name);
        member
            .or_else(role)
            .or_else(department)
            .or_else(asset)
            .map_or(state.pool_name(PoolId(id)), String::as_str)
            .to_owned()
    }

    fn scope(&mut self, id: u64) -> String {
        self.0.write_scope(self.0.place_or_account(id), false)
    }
}
