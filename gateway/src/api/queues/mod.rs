//! Departments and projects, with their quotas and scheduling rules.

mod resources;
mod scheduling;

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Answer, ApplyDepartment, ApplyProject, EntityType, Location, Quota, Refusal, SchedulingRules, UpdateQuota,
    action::Kind,
};
use axum::http::StatusCode;
pub use resources::PoolIds;
use resources::Resources;
use scheduling::{NodeTypes, TimeLimits};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    call::{Call, list_of, only},
    table::{Outcome, Table},
};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct OrgUnitFields {
    /// It and the next two are only for a new one.
    name: Option<String>,
    cluster_id: Option<String>,
    /// A project's department.
    parent_id: Option<String>,
    #[serde(default)]
    resources: Vec<Resources>,
    /// Of a project.
    default_node_pools: Option<Vec<String>>,
    scheduling_rules: Option<TimeLimits>,
    node_types: Option<NodeTypes>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct OrgUnit {
    id: String,
    name: String,
    cluster_id: String,
    /// A project's department.
    parent_id: Option<String>,
    parent_name: Option<String>,
    resources: Vec<Resources>,
    default_node_pools: Vec<String>,
    scheduling_rules: TimeLimits,
    node_types: NodeTypes,
    /// Over all pools.
    total_gpu_quota: f64,
    allocated_gpus: f64,
}

pub fn add(table: &mut Table) {
    for (kind, key, delete) in [
        (EntityType::Project, "projects", Kind::DeleteProject as fn(_) -> _),
        (EntityType::Department, "departments", Kind::DeleteDepartment),
    ] {
        let (path, noun) = (format!("/org-unit/{key}"), key.trim_end_matches('s'));
        table.list(&path, key, (key, &[]), move |call| async move {
            let mut all = Vec::new();
            for (cluster, answer) in call.list_everywhere(list_of(kind)).await? {
                all.extend(units(&PoolIds::of(&call, &cluster.name).await?, answer));
            }
            Ok(all)
        });
        table.add(&format!("GET {path}/{{id}}"), &format!("Get a {noun}"), move |call| async move {
            get(&call, kind, call.id).await
        });
        table
            .with_body(&format!("POST {path}"), &format!("Create a {noun}"), move |call, fields| {
                create(call, kind, fields)
            })
            .status(StatusCode::CREATED);
        table.with_body(&format!("PUT {path}/{{id}}"), &format!("Replace a {noun}'s fields"), move |call, fields| {
            replace(call, kind, fields)
        });
        table.add(&format!("DELETE {path}/{{id}}"), &format!("Delete a {noun}"), move |call| call.delete(kind, delete));
        for (method, verb, is_whole) in [("PUT", "Replace", true), ("PATCH", "Change", false)] {
            let handler = move |call, resources| set_resources(call, kind, resources, is_whole);
            table.with_body(
                &format!("{method} {path}/{{id}}/resources"),
                &format!("{verb} a {noun}'s quotas"),
                handler,
            );
        }
    }
}

fn units(pools: &PoolIds, answer: Answer) -> Vec<OrgUnit> {
    let unit = |[id, cluster_id]: [u64; 2],
                name,
                quota,
                queues: &[allot_bus_schemas::QueueView],
                rules: Option<SchedulingRules>| {
        let (gpus, (scheduling_rules, node_types)) =
            (|| queues.iter().filter_map(|own| own.gpu), scheduling::show(rules));
        OrgUnit {
            id: id.to_string(),
            name,
            cluster_id: cluster_id.to_string(),
            parent_id: None,
            parent_name: None,
            resources: pools.show(quota),
            default_node_pools: Vec::new(),
            scheduling_rules,
            node_types,
            total_gpu_quota: gpus().map(|own| own.quota).try_fold(0.0, |sum, own| Some(sum + own?)).unwrap_or(-1.0),
            allocated_gpus: gpus().fold(0.0, |sum, own| sum + own.held),
        }
    };
    let departments = answer
        .departments
        .into_iter()
        .map(|own| unit([own.id, own.cluster_id], own.name, own.quota, &own.queues, own.scheduling_rules));
    let projects = answer.projects.into_iter().map(|own| OrgUnit {
        parent_id: Some(own.department_id.to_string()),
        parent_name: Some(own.department),
        default_node_pools: own.default_node_pools,
        ..unit([own.id, own.cluster_id], own.name, own.quota, &own.queues, own.scheduling_rules)
    });
    departments.chain(projects).collect()
}

async fn get(call: &Call, kind: EntityType, id: u64) -> Outcome<OrgUnit> {
    let (found, answer) = call.describe(kind, id).await?;
    only(units(&PoolIds::of(call, &found.cluster).await?, answer))
}

/// A department has only some of a project's fields.
pub fn queue_action(kind: EntityType, own: ApplyProject) -> Outcome<Kind> {
    if kind == EntityType::Project {
        return Ok(Kind::ApplyProject(own));
    }
    if !own.department.is_empty() || !own.default_node_pools.is_empty() {
        return Err(Refusal::invalid("a department has no parentId and no defaultNodePools; leave them out"));
    }
    let ApplyProject { name, quota, create_only, scheduling_rules, .. } = own;
    Ok(Kind::ApplyDepartment(ApplyDepartment { name, quota, create_only, scheduling_rules }))
}

/// As it would be applied again.
async fn current(call: &Call, kind: EntityType) -> Outcome<(Location, ApplyProject)> {
    let (found, answer) = call.describe(kind, call.id).await?;
    let departments = answer.departments.into_iter().map(|own| ApplyProject {
        name: own.name,
        quota: own.quota,
        scheduling_rules: own.scheduling_rules,
        ..ApplyProject::default()
    });
    let projects = answer.projects.into_iter().map(|own| ApplyProject {
        name: own.name,
        department: own.department,
        quota: own.quota,
        default_node_pools: own.default_node_pools,
        allow: own.allow,
        scheduling_rules: own.scheduling_rules,
        create_only: false,
    });
    only(departments.chain(projects)).map(|own| (found, own))
}

impl OrgUnitFields {
    /// Its name and parent are not read here.
    pub fn lay_over(self, old: ApplyProject, pools: &PoolIds) -> Outcome<ApplyProject> {
        Ok(ApplyProject {
            quota: pools.read(self.resources)?,
            default_node_pools: self.default_node_pools.unwrap_or_default(),
            scheduling_rules: scheduling::read(old.scheduling_rules.clone(), self.scheduling_rules, self.node_types),
            ..old
        })
    }
}

async fn apply(
    call: &Call,
    kind: EntityType,
    cluster: &str,
    old: ApplyProject,
    fields: OrgUnitFields,
) -> Outcome<OrgUnit> {
    let own = fields.lay_over(old, &PoolIds::of(call, cluster).await?)?;
    get(call, kind, call.send(cluster, queue_action(kind, own)?).await?.id).await
}

async fn create(call: Call, kind: EntityType, mut fields: OrgUnitFields) -> Outcome<OrgUnit> {
    let missing = || Refusal::invalid("a new one needs a name and a clusterId; give both");
    let (name, cluster_id) = fields.name.take().zip(fields.cluster_id.take()).ok_or_else(missing)?;
    let cluster = call.locate_stated(EntityType::Cluster, "clusterId", &cluster_id).await?.name;
    let mut own = ApplyProject { name, create_only: true, ..ApplyProject::default() };
    if let Some(id) = &fields.parent_id {
        let parent = call.locate_stated(EntityType::Department, "parentId", id).await?;
        call.check_cluster(Some(&cluster_id), &parent).await?;
        own.department = parent.name;
    }
    apply(&call, kind, &cluster, own, fields).await
}

async fn replace(call: Call, kind: EntityType, fields: OrgUnitFields) -> Outcome<OrgUnit> {
    if fields.name.is_some() || fields.cluster_id.is_some() || fields.parent_id.is_some() {
        return Err(Refusal::invalid("its name, cluster and parent cannot be changed here; leave them out"));
    }
    let (found, old) = current(&call, kind).await?;
    apply(&call, kind, &found.cluster, old, fields).await
}

async fn set_resources(
    call: Call,
    kind: EntityType,
    resources: Vec<Resources>,
    is_whole: bool,
) -> Outcome<Vec<Resources>> {
    let (found, old) = current(&call, kind).await?;
    let quota: BTreeMap<String, Quota> = PoolIds::of(&call, &found.cluster).await?.read(resources)?;
    let update = |(node_pool, quota)| {
        Kind::UpdateQuota(UpdateQuota { r#type: kind.into(), name: found.name.clone(), node_pool, quota: Some(quota) })
    };
    let actions = if is_whole {
        vec![queue_action(kind, ApplyProject { quota, ..old })?]
    } else {
        quota.into_iter().map(update).collect()
    };
    call.send_all(&found.cluster, actions).await?;
    Ok(get(&call, kind, call.id).await?.resources)
}
