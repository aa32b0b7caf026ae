//! Creating, changing and deleting departments and projects. Both are called queues, because each
//! has a quota and the scheduler shares a pool between them in the same way.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    ActionResult, AllowInProject, ApplyDepartment, ApplyProject, DEFAULT, Department, EntityType,
    Outcome, Project, Quota, Refusal, UpdateQuota, Word, change::Kind,
};
use prost::Message;

use super::{Terms, check_rules, deleted, find_pools, quota_checks};
use crate::{
    Amounts, ClusterId, Corrupt, DepartmentId, ProjectId, State, Transaction, WorkloadId,
    access::{Grants, rules},
    names::{check_count, check_name, list_first_names},
    outcome::{result, save},
    workloads::read_allowed,
};

/// The most departments in one cluster.
const MAX_DEPARTMENTS: usize = 1_000;

/// The most projects in one cluster.
const MAX_PROJECTS: usize = 10_000;

pub(crate) fn apply_department(
    tx: &mut Transaction,
    cluster: ClusterId,
    apply: &ApplyDepartment,
) -> Result<ActionResult, Refusal> {
    let department = Department {
        id: id_for(&tx.state, EntityType::Department, cluster, &apply.name, apply.create_only)?,
        name: apply.name.clone(),
        cluster_id: cluster.0,
        quota: quotas_by_pool_id(&tx.state, cluster, &apply.quota)?,
        scheduling_rules: apply.scheduling_rules.clone(),
    };
    check_rules(department.scheduling_rules.as_ref(), None)?;
    save_department(tx, department)
}

pub(crate) fn apply_project(
    tx: &mut Transaction,
    cluster: ClusterId,
    apply: &ApplyProject,
) -> Result<ActionResult, Refusal> {
    let state = &tx.state;
    let project = Project {
        id: id_for(state, EntityType::Project, cluster, &apply.name, apply.create_only)?,
        name: apply.name.clone(),
        cluster_id: cluster.0,
        department_id: state
            .find(EntityType::Department, cluster.0, &apply.department)
            .map_err(|refusal| refusal.within("department"))?,
        quota: quotas_by_pool_id(state, cluster, &apply.quota)?,
        default_pool_ids: find_pools(state, cluster, &apply.default_node_pools)
            .map_err(|refusal| refusal.within("defaultNodePools"))?,
        allow: read_allowed(&apply.allow)?,
        scheduling_rules: apply.scheduling_rules.clone(),
    };
    // Unchanged rules are not checked again. The department may have tightened its rules since, and
    // that should not block other changes to the project. The tighter rule applies in any case.
    let old = state.projects.get(&ProjectId(project.id));
    if old.is_none_or(|old| old.scheduling_rules != project.scheduling_rules) {
        let department = state.departments.get(&DepartmentId(project.department_id));
        check_rules(
            project.scheduling_rules.as_ref(),
            department.and_then(|department| department.scheduling_rules.as_ref()),
        )?;
    }
    save_project(tx, project)
}

/// Adds privileges to those that a project's workloads may use, or removes some.
pub(crate) fn allow_in_project(
    tx: &mut Transaction,
    cluster: ClusterId,
    change: &AllowInProject,
) -> Result<ActionResult, Refusal> {
    let id = tx.state.find(EntityType::Project, cluster.0, &change.name)?;
    let mut project = copy_project(&tx.state, id)?;
    let removed = read_allowed(&change.remove)?;
    if let Some(absent) = removed.iter().find(|privilege| !project.allow.contains(privilege)) {
        let name = &project.name;
        return Err(Refusal::not_found(format!(
            "project {name} has no {absent}; `allot project describe {name}` lists what it has"
        )));
    }
    project.allow.retain(|privilege| !removed.contains(privilege));
    project.allow.extend_from_slice(&change.add);
    project.allow = read_allowed(&project.allow)?;
    let mut result = save_project(tx, project)?;
    if !removed.is_empty() {
        result.notes.push("workloads that were already submitted keep their privileges".into());
    }
    Ok(result)
}

/// Changes the specified fields of a queue's quota in one pool, and keeps the other fields.
pub(crate) fn update_quota(
    tx: &mut Transaction,
    cluster: ClusterId,
    update: &UpdateQuota,
) -> Result<ActionResult, Refusal> {
    let kind = update.r#type();
    if !matches!(kind, EntityType::Department | EntityType::Project) {
        let problem = "only a department or a project has a quota; name one of those";
        return Err(Refusal::invalid(problem).within("type"));
    }
    let id = tx.state.find(kind, cluster.0, &update.name)?;
    let pool_id = tx.state.find(EntityType::NodePool, cluster.0, &update.node_pool)?;
    if kind == EntityType::Project {
        let mut project = copy_project(&tx.state, id)?;
        merge_quota(project.quota.entry(pool_id).or_default(), update)?;
        save_project(tx, project)
    } else {
        let mut department = copy_department(&tx.state, id)?;
        merge_quota(department.quota.entry(pool_id).or_default(), update)?;
        save_department(tx, department)
    }
}

fn merge_quota(quota: &mut Quota, update: &UpdateQuota) -> Result<(), Refusal> {
    if let Some(changes) = &update.quota {
        // Protobuf's merge replaces the fields that are set and keeps the others, at every depth.
        let encoded = changes.encode_to_vec();
        quota.merge(encoded.as_slice()).map_err(|error| Refusal::invalid(error.to_string()))?;
    }
    Terms::read(Some(quota), Amounts::ZERO).map_err(|refusal| refusal.within("quota"))?;
    Ok(())
}

fn copy_project(state: &State, id: u64) -> Result<Project, Corrupt> {
    let project = state.projects.get(&ProjectId(id)).ok_or(Corrupt::Missing("project", id))?;
    Ok(Project::clone(project))
}

fn copy_department(state: &State, id: u64) -> Result<Department, Corrupt> {
    let department = state.departments.get(&DepartmentId(id));
    Ok(Department::clone(department.ok_or(Corrupt::Missing("department", id))?))
}

pub(crate) fn delete_department(
    tx: &mut Transaction,
    cluster: ClusterId,
    name: &str,
) -> Result<ActionResult, Refusal> {
    check_name(name)?;
    let id = DepartmentId(tx.state.find(EntityType::Department, cluster.0, name)?);
    if name == DEFAULT {
        return Err(Refusal::conflict(
            "the department `default` cannot be deleted, because projects that name no department \
             go in it",
        ));
    }
    let projects = tx.state.projects.values().filter(|project| project.department_id == id.0);
    if let Some(projects) = list_first_names(projects.map(|project| &project.name)) {
        return Err(Refusal::conflict(format!(
            "department {name} still has {projects}; move or delete its projects first"
        )));
    }
    let notes = rules::leave_scope(tx, id.0)?;
    tx.emit(Kind::DepartmentDeleted(id.into()))?;
    Ok(deleted("Department", name, id.0, notes))
}

pub(crate) fn delete_project(
    tx: &mut Transaction,
    grants: &Grants,
    cluster: ClusterId,
    name: &str,
) -> Result<ActionResult, Refusal> {
    check_name(name)?;
    let state = &tx.state;
    let id = ProjectId(state.find(EntityType::Project, cluster.0, name)?);
    let workloads = || {
        let workload_ids = state.names.children(EntityType::Workload, id.0);
        workload_ids.filter_map(|id| state.workloads.get(&WorkloadId(id)))
    };
    let unfinished = workloads().filter(|workload| !workload.is_over());
    if let Some(names) = grants.name_workloads(state, unfinished) {
        return Err(Refusal::conflict(format!(
            "project {name} has unfinished workloads ({names}); let them finish, or `allot \
             workload delete` them"
        )));
    }
    let mut notes = Vec::new();
    if let Some(names) = grants.name_workloads(state, workloads()) {
        notes.push(format!("its finished workloads ({names}) are now only in the history"));
    }
    notes.extend(rules::leave_scope(tx, id.0)?);
    tx.emit(Kind::ProjectDeleted(id.into()))?;
    Ok(deleted("Project", name, id.0, notes))
}

fn save_department(tx: &mut Transaction, department: Department) -> Result<ActionResult, Refusal> {
    let before = tx.state.clone();
    let id = DepartmentId(department.id);
    let name = department.name.clone();
    let old = before.departments.get(&id).map(|old| &**old);
    let outcome = save(tx, old, department, Kind::DepartmentCreated, Kind::DepartmentUpdated)?;
    let mut result = result("Department", &name, id.0, outcome);
    if outcome != Outcome::Unchanged {
        result.notes = quota_checks::check(&before, tx, id, None)?;
    }
    Ok(result)
}

fn save_project(tx: &mut Transaction, project: Project) -> Result<ActionResult, Refusal> {
    let before = tx.state.clone();
    let id = ProjectId(project.id);
    let name = project.name.clone();
    let department = DepartmentId(project.department_id);
    let old = before.projects.get(&id).map(|old| &**old);
    let outcome = save(tx, old, project, Kind::ProjectCreated, Kind::ProjectUpdated)?;
    let mut result = result("Project", &name, id.0, outcome);
    if outcome != Outcome::Unchanged {
        result.notes = quota_checks::check(&before, tx, department, Some(id))?;
    }
    Ok(result)
}

/// Returns the id of the queue with this name, or the id for a new one if the cluster is below its
/// maximum number of queues of that kind.
fn id_for(
    state: &State,
    kind: EntityType,
    cluster: ClusterId,
    name: &str,
    create_only: bool,
) -> Result<u64, Refusal> {
    check_name(name)?;
    let noun = kind.word();
    if let Some(id) = state.names.get(kind, cluster.0, name) {
        if create_only {
            return Err(Refusal::conflict(format!(
                "{noun} {name} exists; choose another name, or `allot {noun} update` it"
            )));
        }
        return Ok(id);
    }
    let (in_all_clusters, max) = match kind {
        EntityType::Project => (state.projects.len(), MAX_PROJECTS),
        _ => (state.departments.len(), MAX_DEPARTMENTS),
    };
    // Counting one cluster's queues takes linear time, so it is skipped while the total is small.
    if in_all_clusters >= max {
        let in_cluster = state.names.children(kind, cluster.0).count();
        check_count(in_cluster + 1, max, &format!("{noun}s in one cluster"))?;
    }
    Ok(state.next_id())
}

/// Checks quotas that are keyed by pool name, and returns them keyed by pool id.
fn quotas_by_pool_id(
    state: &State,
    cluster: ClusterId,
    quotas: &BTreeMap<String, Quota>,
) -> Result<BTreeMap<u64, Quota>, Refusal> {
    let mut by_id = BTreeMap::new();
    for (pool, quota) in quotas {
        let locate = |refusal: Refusal| refusal.within(pool).within("quota");
        Terms::read(Some(quota), Amounts::ZERO).map_err(locate)?;
        let pool_id = state.find(EntityType::NodePool, cluster.0, pool).map_err(locate)?;
        by_id.insert(pool_id, quota.clone());
    }
    Ok(by_id)
}
