//! Departments and projects, with their quotas and scheduling rules.

mod resources;
mod scheduling;

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Answer, ApplyDepartment, ApplyProject, DepartmentView, EntityType, Location, ProjectView,
    Quota, Refusal, SchedulingRules, UpdateQuota, action::Kind,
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
    /// For `expectedVersion`.
    version: u64,
    /// Of a change: quotas that promise too much, and limits that are below what is held.
    warnings: Vec<String>,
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
        table.add(
            &format!("GET {path}/{{id}}"),
            &format!("Get a {noun}"),
            move |call| async move { get(&call, kind, call.id).await },
        );
        table
            .with_body(&format!("POST {path}"), &format!("Create a {noun}"), move |call, fields| {
                create(call, kind, fields)
            })
            .status(StatusCode::CREATED);
        table
            .with_body(
                &format!("PUT {path}/{{id}}"),
                &format!("Replace a {noun}'s fields"),
                move |call, fields| replace(call, kind, fields),
            )
            .versioned();
        table.add(&format!("DELETE {path}/{{id}}"), &format!("Delete a {noun}"), move |call| {
            call.delete(kind, delete)
        });
        for (method, verb, is_whole) in [("PUT", "Replace", true), ("PATCH", "Change", false)] {
            let handler = move |call, resources| set_resources(call, kind, resources, is_whole);
            table
                .with_body(
                    &format!("{method} {path}/{{id}}/resources"),
                    &format!("{verb} a {noun}'s quotas"),
                    handler,
                )
                .versioned();
        }
    }
}

fn units(pools: &PoolIds, answer: Answer) -> Vec<OrgUnit> {
    let unit = |[id, cluster_id, version]: [u64; 3],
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
            total_gpu_quota: gpus()
                .map(|own| own.quota)
                .try_fold(0.0, |sum, own| Some(sum + own?))
                .unwrap_or(-1.0),
            allocated_gpus: gpus().fold(0.0, |sum, own| sum + own.held),
            version,
            warnings: Vec::new(),
        }
    };
    let departments = answer.departments.into_iter().map(|own| {
        unit(
            [own.id, own.cluster_id, own.version],
            own.name,
            own.quota,
            &own.queues,
            own.scheduling_rules,
        )
    });
    let projects = answer.projects.into_iter().map(|own| OrgUnit {
        parent_id: Some(own.department_id.to_string()),
        parent_name: Some(own.department),
        default_node_pools: own.default_node_pools,
        ..unit(
            [own.id, own.cluster_id, own.version],
            own.name,
            own.quota,
            &own.queues,
            own.scheduling_rules,
        )
    });
    departments.chain(projects).collect()
}

async fn get(call: &Call, kind: EntityType, id: u64) -> Outcome<OrgUnit> {
    let (found, answer) = call.describe(kind, id).await?;
    only(units(&PoolIds::of(call, &found.cluster).await?, answer))
}

/// Run:ai's fields are numbers, where Allot keeps the text that was written.
fn keep_spelling<T: PartialEq>(
    new: &mut Option<String>,
    old: &Option<String>,
    parse: fn(&str) -> Outcome<T>,
) {
    let value = |text: &Option<String>| parse(text.as_ref()?).ok();
    if value(new).is_some() && value(new) == value(old) {
        new.clone_from(old);
    }
}

/// A department has only some of a project's fields.
pub fn queue_action(kind: EntityType, own: ApplyProject) -> Outcome<Kind> {
    if kind == EntityType::Project {
        return Ok(Kind::ApplyProject(own));
    }
    if !own.department.is_empty() || !own.default_node_pools.is_empty() {
        return Err(Refusal::invalid(
            "a department has no parentId and no defaultNodePools; leave them out",
        ));
    }
    let ApplyProject { name, quota, create_only, scheduling_rules, .. } = own;
    Ok(Kind::ApplyDepartment(ApplyDepartment { name, quota, create_only, scheduling_rules }))
}

/// A department or a project, as it would be applied again.
struct Current {
    found: Location,
    manifest: ApplyProject,
    version: u64,
}

async fn current(call: &Call, kind: EntityType) -> Outcome<Current> {
    let (found, answer) = call.describe(kind, call.id).await?;
    let departments = answer.departments.into_iter().map(|view| {
        let DepartmentView { name, quota, scheduling_rules, version, .. } = view;
        (ApplyProject { name, quota, scheduling_rules, ..ApplyProject::default() }, version)
    });
    let projects = answer.projects.into_iter().map(|view| {
        let ProjectView {
            name,
            department,
            quota,
            default_node_pools,
            allow,
            scheduling_rules,
            version,
            ..
        } = view;
        let create_only = false;
        (
            ApplyProject {
                name,
                department,
                quota,
                default_node_pools,
                allow,
                scheduling_rules,
                create_only,
            },
            version,
        )
    });
    only(departments.chain(projects)).map(|(manifest, version)| Current {
        found,
        manifest,
        version,
    })
}

impl OrgUnitFields {
    /// Its name and parent are not read here.
    pub fn lay_over(self, old: ApplyProject, pools: &PoolIds) -> Outcome<ApplyProject> {
        Ok(ApplyProject {
            quota: pools.read(self.resources, &old.quota)?,
            default_node_pools: self.default_node_pools.unwrap_or_default(),
            scheduling_rules: scheduling::read(
                old.scheduling_rules.clone(),
                self.scheduling_rules,
                self.node_types,
            ),
            ..old
        })
    }
}

async fn apply(
    call: &Call,
    kind: EntityType,
    cluster: &str,
    old: ApplyProject,
    version: Option<u64>,
    fields: OrgUnitFields,
) -> Outcome<OrgUnit> {
    let new = fields.lay_over(old, &PoolIds::of(call, cluster).await?)?;
    let done = only(call.send_change(cluster, vec![queue_action(kind, new)?], version).await?)?;
    Ok(OrgUnit { warnings: done.notes, ..get(call, kind, done.id).await? })
}

async fn create(call: Call, kind: EntityType, mut fields: OrgUnitFields) -> Outcome<OrgUnit> {
    let missing = || Refusal::invalid("a new one needs a name and a clusterId; give both");
    let (name, cluster_id) =
        fields.name.take().zip(fields.cluster_id.take()).ok_or_else(missing)?;
    let cluster = call.locate_stated(EntityType::Cluster, "clusterId", &cluster_id).await?.name;
    let mut own = ApplyProject { name, create_only: true, ..ApplyProject::default() };
    if let Some(id) = &fields.parent_id {
        let parent = call.locate_stated(EntityType::Department, "parentId", id).await?;
        call.check_cluster(Some(&cluster_id), &parent).await?;
        own.department = parent.name;
    }
    apply(&call, kind, &cluster, own, None, fields).await
}

async fn replace(call: Call, kind: EntityType, fields: OrgUnitFields) -> Outcome<OrgUnit> {
    if fields.name.is_some() || fields.cluster_id.is_some() || fields.parent_id.is_some() {
        return Err(Refusal::invalid(
            "its name, cluster and parent cannot be changed here; leave them out",
        ));
    }
    let Current { found, manifest, version } = current(&call, kind).await?;
    apply(&call, kind, &found.cluster, manifest, Some(version), fields).await
}

async fn set_resources(
    call: Call,
    kind: EntityType,
    resources: Vec<Resources>,
    is_whole: bool,
) -> Outcome<Vec<Resources>> {
    let Current { found, manifest, version } = current(&call, kind).await?;
    let quota: BTreeMap<String, Quota> =
        PoolIds::of(&call, &found.cluster).await?.read(resources, &manifest.quota)?;
    let update = |(node_pool, quota)| {
        Kind::UpdateQuota(UpdateQuota {
            r#type: kind.into(),
            name: found.name.clone(),
            node_pool,
            quota: Some(quota),
        })
    };
    let done = if is_whole {
        call.send_change(
            &found.cluster,
            vec![queue_action(kind, ApplyProject { quota, ..manifest })?],
            Some(version),
        )
        .await?
    } else {
        call.send_change(&found.cluster, quota.into_iter().map(update).collect(), None).await?
    };
    let mut resources = get(&call, kind, call.id).await?.resources;
    if let Some(first) = resources.first_mut() {
        first.warnings = done.into_iter().flat_map(|result| result.notes).collect();
    }
    Ok(resources)
}
