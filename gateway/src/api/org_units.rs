//! Routes for departments and projects, which Run:ai calls organizational units.

use allot_bus_schemas::{
    Answer, ApplyProject, EntityType, Named, QueueView, Refusal, UpdateQuota, action::Kind,
};
use allot_compat_runai::org_units::{
    NodeTypes, OrgUnitFields, PoolNames, Resources, TimeLimits, apply_action, read_quotas,
    show_quotas,
};
use axum::http::{Method, StatusCode};
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    call::{Call, ClusterAnswer, Described, first, id_text, list_of},
    table::{ListRoute, Outcome, Table, UpdateMode},
};

const UNLIMITED: f64 = -1.0;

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
    /// The sum over all pools, or -1 if the quota in any of them is unlimited.
    total_gpu_quota: f64,
    allocated_gpus: f64,
    /// The value to send as `expectedVersion`.
    version: u64,
    /// Only in the reply to a change. The warnings name quotas that add up to more than their
    /// department or pool has, and limits that are below what is already allocated.
    warnings: Vec<String>,
}

/// A department or a project, as the bus shows it.
struct Unit {
    id: u64,
    cluster_id: u64,
    department_id: Option<u64>,
    version: u64,
    /// The action that would apply the unit again as it is. A department uses only some of a
    /// project's fields.
    settings: ApplyProject,
    queues: Vec<QueueView>,
}

pub fn add_routes(table: &mut Table) {
    add_routes_for(table, EntityType::Project, "projects", Kind::DeleteProject);
    add_routes_for(table, EntityType::Department, "departments", Kind::DeleteDepartment);
}

fn add_routes_for(
    table: &mut Table,
    kind: EntityType,
    plural: &'static str,
    delete_action: fn(Named) -> Kind,
) {
    let noun = plural.trim_end_matches('s');
    let all = format!("/org-unit/{plural}");
    let one = format!("{all}/{{id}}");

    table.list(ListRoute::new(&all, plural).under(plural), move |call| list(call, kind));
    table.add(Method::GET, &one, &format!("Get a {noun}"), move |call| async move {
        get(&call, kind, call.id).await
    });
    table
        .with_body(Method::POST, &all, &format!("Create a {noun}"), move |call, fields| {
            create(call, kind, fields)
        })
        .status(StatusCode::CREATED);
    table
        .with_body(Method::PUT, &one, &format!("Replace a {noun}'s fields"), move |call, fields| {
            replace(call, kind, fields)
        })
        .versioned();
    table.add(Method::DELETE, &one, &format!("Delete a {noun}"), move |call| {
        call.delete(kind, delete_action)
    });

    let quotas = format!("{one}/resources");
    for (method, verb, mode) in [
        (Method::PUT, "Replace", UpdateMode::Replace),
        (Method::PATCH, "Change", UpdateMode::Merge),
    ] {
        let handler = move |call, resources| set_quotas(call, kind, resources, mode);
        table.with_body(method, &quotas, &format!("{verb} a {noun}'s quotas"), handler).versioned();
    }
}

async fn list(call: Call, kind: EntityType) -> Outcome<Vec<OrgUnit>> {
    let mut units = Vec::new();
    for ClusterAnswer { cluster, answer } in call.list_everywhere(list_of(kind)).await? {
        let pools = pool_names(&call, &cluster.name).await?;
        units.extend(units_in(answer).into_iter().map(|unit| OrgUnit::new(unit, &pools)));
    }
    Ok(units)
}

async fn get(call: &Call, kind: EntityType, id: u64) -> Outcome<OrgUnit> {
    let Described { location, answer } = call.describe(kind, id).await?;
    let pools = pool_names(call, &location.cluster).await?;
    Ok(OrgUnit::new(first(units_in(answer))?, &pools))
}

async fn create(call: Call, kind: EntityType, mut fields: OrgUnitFields) -> Outcome<OrgUnit> {
    let (Some(name), Some(cluster_id)) = (fields.name.take(), fields.cluster_id.take()) else {
        return Err(Refusal::invalid("a new one needs a name and a clusterId; give both"));
    };
    let cluster = call.cluster_name(&cluster_id).await?;
    let mut settings = ApplyProject { name, create_only: true, ..ApplyProject::default() };
    if let Some(id) = &fields.parent_id {
        let department = call.locate_field(EntityType::Department, "parentId", id).await?;
        call.check_cluster(Some(&cluster_id), &department).await?;
        settings.department = department.name;
    }
    fields.apply_to(&mut settings, &pool_names(&call, &cluster).await?)?;
    apply(&call, kind, &cluster, settings, None).await
}

async fn replace(call: Call, kind: EntityType, fields: OrgUnitFields) -> Outcome<OrgUnit> {
    if fields.name.is_some() || fields.cluster_id.is_some() || fields.parent_id.is_some() {
        return Err(Refusal::invalid(
            "its name, cluster and parent cannot be changed here; leave them out",
        ));
    }
    let Described { location, answer } = call.describe(kind, call.id).await?;
    let Unit { mut settings, version, .. } = first(units_in(answer))?;
    fields.apply_to(&mut settings, &pool_names(&call, &location.cluster).await?)?;
    apply(&call, kind, &location.cluster, settings, Some(version)).await
}

async fn apply(
    call: &Call,
    kind: EntityType,
    cluster: &str,
    settings: ApplyProject,
    read_version: Option<u64>,
) -> Outcome<OrgUnit> {
    let action = apply_action(kind, settings)?;
    let result = first(call.send_change(cluster, vec![action], read_version).await?)?;
    Ok(OrgUnit { warnings: result.notes, ..get(call, kind, result.id).await? })
}

async fn set_quotas(
    call: Call,
    kind: EntityType,
    resources: Vec<Resources>,
    mode: UpdateMode,
) -> Outcome<Vec<Resources>> {
    let Described { location, answer } = call.describe(kind, call.id).await?;
    let Unit { settings, version, .. } = first(units_in(answer))?;
    let pools = pool_names(&call, &location.cluster).await?;
    let quotas = read_quotas(resources, &settings.quota, &pools)?;

    let results = match mode {
        UpdateMode::Replace => {
            let action = apply_action(kind, ApplyProject { quota: quotas, ..settings })?;
            call.send_change(&location.cluster, vec![action], Some(version)).await?
        }
        // These actions change only what they specify, so they can apply to any version.
        UpdateMode::Merge => {
            let mut actions = Vec::new();
            for (node_pool, quota) in quotas {
                actions.push(Kind::UpdateQuota(UpdateQuota {
                    r#type: kind.into(),
                    name: location.name.clone(),
                    node_pool,
                    quota: Some(quota),
                }));
            }
            call.send_change(&location.cluster, actions, None).await?
        }
    };

    // The reply is a bare array, so the warnings have no better place than its first entry.
    let mut resources = get(&call, kind, call.id).await?.resources;
    if let Some(entry) = resources.first_mut() {
        entry.warnings = results.into_iter().flat_map(|result| result.notes).collect();
    }
    Ok(resources)
}

async fn pool_names(call: &Call, cluster: &str) -> Outcome<PoolNames> {
    let pools = call.list(cluster, list_of(EntityType::NodePool)).await?.node_pools;
    Ok(pools.into_iter().map(|pool| (pool.id.to_string(), pool.name)).collect())
}

fn units_in(answer: Answer) -> Vec<Unit> {
    let departments = answer.departments.into_iter().map(|view| Unit {
        id: view.id,
        cluster_id: view.cluster_id,
        department_id: None,
        version: view.version,
        settings: ApplyProject {
            name: view.name,
            quota: view.quota,
            scheduling_rules: view.scheduling_rules,
            ..ApplyProject::default()
        },
        queues: view.queues,
    });
    let projects = answer.projects.into_iter().map(|view| Unit {
        id: view.id,
        cluster_id: view.cluster_id,
        department_id: Some(view.department_id),
        version: view.version,
        settings: ApplyProject {
            name: view.name,
            department: view.department,
            quota: view.quota,
            default_node_pools: view.default_node_pools,
            allow: view.allow,
            scheduling_rules: view.scheduling_rules,
            create_only: false,
        },
        queues: view.queues,
    });
    departments.chain(projects).collect()
}

impl OrgUnit {
    fn new(unit: Unit, pools: &PoolNames) -> Self {
        let mut total_gpu_quota = Some(0.0);
        let mut allocated_gpus = 0.0;
        for gpu in unit.queues.iter().filter_map(|queue| queue.gpu) {
            // `None` is an unlimited quota, which makes the total unlimited too.
            total_gpu_quota = total_gpu_quota.and_then(|total| Some(total + gpu.quota?));
            allocated_gpus += gpu.held;
        }
        let settings = unit.settings;
        let rules = settings.scheduling_rules.unwrap_or_default();
        Self {
            id: unit.id.to_string(),
            name: settings.name,
            cluster_id: unit.cluster_id.to_string(),
            parent_id: id_text(unit.department_id),
            parent_name: if unit.department_id.is_some() {
                Some(settings.department)
            } else {
                None
            },
            resources: show_quotas(settings.quota, pools),
            default_node_pools: settings.default_node_pools,
            scheduling_rules: TimeLimits::of(&rules),
            node_types: NodeTypes::of(&rules),
            total_gpu_quota: total_gpu_quota.unwrap_or(UNLIMITED),
            allocated_gpus,
            version: unit.version,
            warnings: Vec::new(),
        }
    }
}
