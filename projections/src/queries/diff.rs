//! Lists the objects that were added, removed or changed between two moments.

use std::{collections::BTreeSet, sync::Arc};

use allot_bus_schemas::{
    Answer, Diff, Difference, DifferenceKind, EntityType, Refusal, Word, units::format_time,
};
use allot_domain::{
    ClusterId, DepartmentId, NodeId, PoolId, ProjectId, State, SubjectId, TopologyId, WorkloadId,
    access::{Grants, Noun, settings},
    list_first_names,
    nodes::Node,
    workloads::Workload,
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
    views::{self, non_zero},
};

/// Stands for the account, which has no id of its own. It is also used as the cluster id of objects
/// that belong to the whole account, such as users.
const ACCOUNT: u64 = 0;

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
        // The cursor has both log positions, so that later pages compare the same two states.
        let (from, to) = match page.cursor {
            Some(cursor) => (
                Cutoff::at(cursor.part, &present.head)?,
                Cutoff::at(cursor.position, &present.head)?,
            ),
            None => (Cutoff::new(Some(from), &present.head)?, Cutoff::new(diff.to, &present.head)?),
        };
        let before = &self.past.state_at(from, present).await?.state;
        let after = &self.past.state_at(to, present).await?.state;

        let mut answer = as_of(&after.head);
        let first_id = page.start().id;
        let next = block_in_place(|| {
            let ids: BTreeSet<u64> =
                object_ids(before).chain(object_ids(after)).filter(|id| *id >= first_id).collect();
            let differences = ids
                .into_iter()
                .filter_map(|id| Some((id, compare(before, after, grants, cluster, id)?)));
            page.fill(&mut answer.differences, differences)
        });
        if let Some(id) = next {
            let cursor = Cursor { position: after.head.position, id, part: before.head.position };
            answer.next_page = cursor.token();
        }
        Ok(answer)
    }
}

fn object_ids(state: &State) -> impl Iterator<Item = u64> {
    std::iter::once(ACCOUNT)
        // Clusters, assets, users, roles and the like each have a stamp, which says who created
        // them and when.
        .chain(state.stamps.keys().copied())
        .chain(state.departments.keys().map(|id| id.0))
        .chain(state.projects.keys().map(|id| id.0))
        .chain(state.pools.keys().map(|id| id.0))
        .chain(state.topologies.keys().map(|id| id.0))
        .chain(state.nodes.keys().map(|id| id.0))
        .chain(state.workloads.keys().map(|id| id.0))
}

/// Returns `None` if the object is unchanged, is in another cluster, or is hidden from the caller.
fn compare(
    before: &State,
    after: &State,
    grants: &Grants,
    cluster: ClusterId,
    id: u64,
) -> Option<Difference> {
    // Most objects are workloads, and two states may share one that has not changed.
    if let Some(old) = before.workloads.get(&WorkloadId(id))
        && let Some(new) = after.workloads.get(&WorkloadId(id))
        && Arc::ptr_eq(old, new)
    {
        return None;
    }
    let is_in_scope = |facts: &Facts| facts.cluster == ACCOUNT || facts.cluster == cluster.0;
    let old = Facts::of(before, id).filter(is_in_scope);
    let new = Facts::of(after, id).filter(is_in_scope);

    let last_state_with_it = if new.is_some() { after } else { before };
    let is_visible = if id == ACCOUNT {
        grants.reads(Noun::Settings, last_state_with_it, ACCOUNT)
    } else {
        grants.sees(last_state_with_it, id)
    };
    if !is_visible {
        return None;
    }

    let flatten = |facts: &Option<Facts>| match facts {
        Some(facts) => facts::flatten(&facts.fields),
        None => facts::Fields::new(),
    };
    let fields = facts::differences(&flatten(&old), &flatten(&new));
    let (change, facts) = match (old, new) {
        (None, None) => return None,
        (Some(_), Some(_)) if fields.is_empty() => return None,
        (Some(_), Some(new)) => (DifferenceKind::Changed, new),
        (None, Some(new)) => (DifferenceKind::Added, new),
        (Some(old), None) => (DifferenceKind::Removed, old),
    };
    Some(Difference {
        change: change.into(),
        entity_type: facts.kind.into(),
        entity_name: facts.name,
        entity_id: id,
        project: facts.project,
        fields,
    })
}

/// What is compared of an object. Derived figures, such as fair shares, would only be noise.
struct Facts {
    kind: EntityType,
    cluster: u64,
    name: String,
    project: Option<String>,
    fields: Value,
}

impl Facts {
    fn new(kind: EntityType, cluster: u64, name: &str, fields: Value) -> Self {
        Self { kind, cluster, name: name.to_owned(), project: None, fields }
    }

    /// Ids are unique across all kinds of object, so at most one kind has this id.
    fn of(state: &State, id: u64) -> Option<Self> {
        if let Some(workload) = state.workloads.get(&WorkloadId(id)) {
            return Some(Self::of_workload(state, workload));
        }
        if let Some(node) = state.nodes.get(&NodeId(id)) {
            return Some(Self::of_node(state, node));
        }
        Self::of_organization_object(state, id).or_else(|| Self::of_access_object(state, id))
    }

    fn of_workload(state: &State, workload: &Workload) -> Self {
        let held_pods = workload.pods.iter().filter(|pod| pod.is_charged());
        let nodes: BTreeSet<_> = held_pods.map(|pod| &pod.node_name).collect();
        let fields = json!({
            "phase": workload.phase().word(),
            "nodes": list_first_names(nodes.into_iter()),
            "gpusHeld": non_zero(views::gpus(workload.held())),
            "preemptions": non_zero(workload.preemptions),
            "retries": non_zero(workload.retries),
            "exitCode": views::exit_code(workload),
        });
        let mut name = workload.name().to_owned();
        if let Some(membership) = workload.member_of {
            name += &format!(" ({} {})", workload.member_noun(), membership.number);
        }
        let project = Some(state.project_name(workload.project()).to_owned());
        Self { kind: EntityType::Workload, cluster: workload.cluster.0, name, project, fields }
    }

    fn of_node(state: &State, node: &Node) -> Self {
        let withheld = node.inventory.gpus.iter().filter(|gpu| gpu.withheld.is_some());
        let fields = json!({
            "ready": node.ready,
            "cordoned": node.cordoned,
            "pool": state.pool_name(node.pool),
            "gpus": node.inventory.gpus.len(),
            "gpusWithheld": non_zero(withheld.count()),
            "allow": node.inventory.allow,
            "labels": node.labels,
            "taints": facts::taints(&node.taints),
        });
        Self::new(EntityType::Node, node.cluster.0, &node.name, fields)
    }

    fn of_organization_object(state: &State, id: u64) -> Option<Self> {
        let names = &mut StateNames(state);
        let facts = if let Some(project) = state.projects.get(&ProjectId(id)) {
            let fields = facts::project(project, names);
            Self::new(EntityType::Project, project.cluster_id, &project.name, fields)
        } else if let Some(department) = state.departments.get(&DepartmentId(id)) {
            let fields = facts::department(department, names);
            Self::new(EntityType::Department, department.cluster_id, &department.name, fields)
        } else if let Some(pool) = state.pools.get(&PoolId(id)) {
            let name = state.pool_name(PoolId(id));
            Self::new(EntityType::NodePool, pool.cluster_id, name, json!(pool.settings))
        } else if let Some(topology) = state.topologies.get(&TopologyId(id)) {
            let fields = json!({"levels": topology.levels});
            Self::new(EntityType::Topology, topology.cluster_id, &topology.name, fields)
        } else if let Some(cluster) = state.clusters.get(&ClusterId(id)) {
            let fields = json!({"settings": cluster.settings});
            Self::new(EntityType::Cluster, ACCOUNT, &cluster.name, fields)
        } else if let Some(asset) = state.assets.get(&id) {
            let mut fields = facts::asset(asset, names);
            // Encrypted values are not compared, so only the time shows that one of them has
            // changed.
            let changed_at = state.stamps.get(&id).map(|stamp| format_time(stamp.updated_at));
            fields["changedAt"] = json!(changed_at);
            let cluster = state.place_or_account(asset.scope_id).cluster;
            Self::new(asset.r#type(), cluster, &asset.name, fields)
        } else {
            return None;
        };
        Some(facts)
    }

    fn of_access_object(state: &State, id: u64) -> Option<Self> {
        let access = &state.access;
        let names = &mut StateNames(state);
        let facts = if let Some(member) = access.members.get(&SubjectId(id)) {
            let mut fields = facts::subject(&member.subject, names);
            fields["claims"] = member.claims.as_ref().map(facts::claims).into();
            let kind = if member.is_user { EntityType::User } else { EntityType::ServiceAccount };
            Self::new(kind, ACCOUNT, &member.name, fields)
        } else if let Some(stored) = access.keys.get(&id) {
            let fields = facts::key(&stored.key, names);
            Self::new(EntityType::AccessKey, ACCOUNT, &stored.key.name, fields)
        } else if let Some(role) = access.roles.get(&id) {
            Self::new(EntityType::Role, ACCOUNT, &role.name, facts::role(role))
        } else if let Some(rule) = access.rules.get(&id) {
            let holder = facts::holder_of(rule, names);
            Self::new(EntityType::AccessRule, ACCOUNT, &holder, facts::rule(rule, names))
        } else if let Some(token) = access.join_tokens.get(&id) {
            let fields = facts::join_token(token);
            Self::new(EntityType::JoinToken, token.cluster_id, &id.to_string(), fields)
        } else if let Some(provider) = &access.provider
            && provider.id == id
        {
            let fields = json!(provider.settings);
            Self::new(EntityType::IdentityProvider, ACCOUNT, &provider.settings.name, fields)
        } else if id == ACCOUNT {
            let fields = json!(settings::effective(&access.settings));
            Self::new(EntityType::Account, ACCOUNT, "settings", fields)
        } else {
            return None;
        };
        Some(facts)
    }
}

/// Looks up names in a state, for the kinds of object that the compared fields refer to.
struct StateNames<'a>(&'a State);

impl Namer for StateNames<'_> {
    fn name(&mut self, id: u64) -> String {
        let Self(state) = self;
        if let Some(member) = state.access.members.get(&SubjectId(id)) {
            member.subject.name.clone()
        } else if let Some(role) = state.access.roles.get(&id) {
            role.name.clone()
        } else if let Some(department) = state.departments.get(&DepartmentId(id)) {
            department.name.clone()
        } else if let Some(asset) = state.assets.get(&id) {
            asset.name.clone()
        } else {
            state.pool_name(PoolId(id)).to_owned()
        }
    }

    fn scope(&mut self, id: u64) -> String {
        self.0.write_scope(self.0.place_or_account(id), false)
    }
}
