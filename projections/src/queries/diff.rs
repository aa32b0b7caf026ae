//! What changed between two moments.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use allot_bus_schemas::{Answer, Diff, Difference, DifferenceKind, EntityType, FieldDifference, Refusal, Word};
use allot_domain::{ClusterId, DepartmentId, NodeId, PoolId, ProjectId, State, TopologyId, WorkloadId, name_some};
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::{
    Sources, as_of,
    paging::{Cursor, Page},
};
use crate::{past::Cutoff, views};

impl Sources {
    pub(super) async fn diff(
        &self,
        present: &State,
        cluster: ClusterId,
        diff: Diff,
        mut page: Page,
    ) -> Result<Answer, Refusal> {
        let from =
            diff.from.ok_or_else(|| Refusal::invalid("it is missing; give a position or a time").within("from"))?;
        let (from, to) = match page.cursor {
            Some(cursor) => (Cutoff::at(cursor.part, &present.head)?, Cutoff::at(cursor.position, &present.head)?),
            None => (Cutoff::new(Some(from), &present.head)?, Cutoff::new(diff.to, &present.head)?),
        };
        let before = self.past.state_at(from, present).await?;
        let after = self.past.state_at(to, present).await?;
        let (before, after) = (&before.state, &after.state);

        let mut answer = as_of(&after.head);
        let next = block_in_place(|| {
            let ids: BTreeSet<u64> = ids(before).chain(ids(after)).filter(|id| *id >= page.start().id).collect();
            let differences = ids.into_iter().filter_map(|id| Some((id, compare(before, after, cluster, id)?)));
            page.fill(&mut answer.differences, differences)
        });
        let cursor = |id| Cursor { position: after.head.position, id, part: before.head.position };
        answer.next_page = next.map(|id| cursor(id).token()).unwrap_or_default();
        Ok(answer)
    }
}

fn ids(state: &State) -> impl Iterator<Item = u64> {
    (state.clusters.keys().map(|id| id.0))
        .chain(state.departments.keys().map(|id| id.0))
        .chain(state.projects.keys().map(|id| id.0))
        .chain(state.pools.keys().map(|id| id.0))
        .chain(state.topologies.keys().map(|id| id.0))
        .chain(state.nodes.keys().map(|id| id.0))
        .chain(state.workloads.keys().map(|id| id.0))
}

fn compare(before: &State, after: &State, cluster: ClusterId, id: u64) -> Option<Difference> {
    let workloads = before.workloads.get(&WorkloadId(id)).zip(after.workloads.get(&WorkloadId(id)));
    if workloads.is_some_and(|(old, new)| Arc::ptr_eq(old, new)) {
        return None;
    }
    let [old, new] = [before, after].map(|state| Facts::of(state, id).filter(|facts| facts.cluster == cluster.0));
    let (change, facts) = match (&old, &new) {
        (Some(_), Some(new)) => (DifferenceKind::Changed, new),
        (None, Some(new)) => (DifferenceKind::Added, new),
        (old, None) => (DifferenceKind::Removed, old.as_ref()?),
    };
    let [mut was, mut is] = [&old, &new].map(|facts| {
        let mut flat = BTreeMap::new();
        facts.iter().for_each(|facts| flatten(String::new(), &facts.fields, &mut flat));
        flat
    });
    let names: BTreeSet<String> = was.keys().chain(is.keys()).cloned().collect();
    let fields =
        names.into_iter().map(|field| FieldDifference { before: was.remove(&field), after: is.remove(&field), field });
    let fields: Vec<_> = fields.filter(|field| field.before != field.after).collect();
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
    cluster: u64,
    name: String,
    project: Option<String>,
    fields: Value,
}

impl Facts {
    fn of(state: &State, id: u64) -> Option<Self> {
        let facts = |kind, cluster, name: &str, fields| {
            Some(Self { kind, cluster, name: name.to_owned(), project: None, fields })
        };
        if let Some(workload) = state.workloads.get(&WorkloadId(id)) {
            let nodes: BTreeSet<_> =
                workload.pods.iter().filter(|pod| pod.is_held()).map(|pod| &pod.node_name).collect();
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
            facts(EntityType::Workload, workload.cluster.0, workload.name(), fields)
                .map(|facts| Self { project, ..facts })
        } else if let Some(node) = state.nodes.get(&NodeId(id)) {
            let taints: Vec<_> =
                node.taints.iter().map(|t| format!("{}={}:{}", t.key, t.value, t.effect().word())).collect();
            let fields = json!({
                "ready": node.ready,
                "cordoned": node.cordoned,
                "pool": state.pool_name(node.pool),
                "gpus": node.inventory.gpus.len(),
                "labels": node.labels,
                "taints": taints,
            });
            facts(EntityType::Node, node.cluster.0, &node.name, fields)
        } else if let Some(project) = state.projects.get(&ProjectId(id)) {
            let fields = json!({
                "department": views::department_name(state, project.department_id),
                "defaultNodePools": views::pool_names(state, &project.default_pool_ids),
                "quota": views::by_pool_name(state, &project.quota),
            });
            facts(EntityType::Project, project.cluster_id, &project.name, fields)
        } else if let Some(department) = state.departments.get(&DepartmentId(id)) {
            let fields = json!({"quota": views::by_pool_name(state, &department.quota)});
            facts(EntityType::Department, department.cluster_id, &department.name, fields)
        } else if let Some(pool) = state.pools.get(&PoolId(id)) {
            facts(EntityType::NodePool, pool.cluster_id, state.pool_name(PoolId(id)), json!(pool.settings))
        } else if let Some(topology) = state.topologies.get(&TopologyId(id)) {
            facts(EntityType::Topology, topology.cluster_id, &topology.name, json!({"levels": topology.levels}))
        } else {
            let cluster = state.clusters.get(&ClusterId(id))?;
            facts(EntityType::Cluster, id, &cluster.name, json!({"settings": cluster.settings}))
        }
    }
}

fn flatten(path: String, value: &Value, into: &mut BTreeMap<String, String>) {
    let text = |value: &Value| match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    };
    match value {
        Value::Null => {}
        Value::Object(fields) => {
            for (name, value) in fields {
                flatten(if path.is_empty() { name.clone() } else { format!("{path}.{name}") }, value, into);
            }
        }
        Value::Array(items) if items.is_empty() => {}
        Value::Array(items) => drop(into.insert(path, items.iter().map(text).collect::<Vec<_>>().join(", "))),
        scalar => drop(into.insert(path, text(scalar))),
    }
}
