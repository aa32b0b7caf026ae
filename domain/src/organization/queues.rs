//! Creating, changing and deleting departments and projects.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    ActionResult, AllowInProject, ApplyDepartment, ApplyProject, DEFAULT, Department, EntityType,
    Outcome, Project, Quota, Refusal, UpdateQuota, Word, change::Kind,
};
use prost::Message;

use super::{Terms, check_rules, deleted, find_pools, name_some, promises, save};
use crate::{
    Amounts, ClusterId, DepartmentId, ProjectId, State, Transaction, WorkloadId,
    access::{Grants, rules},
    names::{check_count, check_name},
    outcome::result,
    workloads::read_allowed,
};

const MAX_DEPARTMENTS: usize = 1_000;
const MAX_PROJECTS: usize = 10_000;

pub(crate) fn apply_department(
    tx: &mut Transaction,
    cluster: ClusterId,
    apply: &ApplyDepartment,
) -> Result<ActionResult, Refusal> {
    let id = id_for(&tx.state, EntityType::Department, cluster, &apply.name, apply.create_only)?;
    let quota = by_pool_id(&tx.state, cluster, &apply.quota)?;
    let scheduling_rules = apply.scheduling_rules.clone();
    check_rules(scheduling_rules.as_ref(), None)?;
    save_department(
        tx,
        Department { id, name: apply.name.clone(), cluster_id: cluster.0, quota, scheduling_rules },
    )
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
        quota: by_pool_id(state, cluster, &apply.quota)?,
        default_pool_ids: find_pools(state, cluster, &apply.default_node_pools)
            .map_err(|refusal| refusal.within("defaultNodePools"))?,
        allow: read_allowed(&apply.allow)?,
        scheduling_rules: apply.scheduling_rules.clone(),
    };
    // Rules that the department has tightened since do not stand in the way of other changes. The tighter ones hold.
    if state
        .projects
        .get(&ProjectId(project.id))
        .is_none_or(|old| old.scheduling_rules != project.scheduling_rules)
    {
        let department = state.departments.get(&DepartmentId(project.department_id));
        check_rules(
            project.scheduling_rules.as_ref(),
            department.and_then(|own| own.scheduling_rules.as_ref()),
        )?;
    }
    save_project(tx, project)
}

pub(crate) fn allow_in_project(
    tx: &mut Transaction,
    cluster: ClusterId,
    change: &AllowInProject,
) -> Result<ActionResult, Refusal> {
    let id = ProjectId(tx.state.find(EntityType::Project, cluster.0, &change.name)?);
    let mut project =
        tx.state.projects.get(&id).map(|project| Project::clone(project)).unwrap_or_default();
    let removed = read_allowed(&change.remove)?;
    if let Some(absent) = removed.iter().find(|privilege| !project.allow.contains(privilege)) {
        let name = &project.name;
        return Err(Refusal::not_found(format!(
            "project {name} has no {absent}; `allot project describe {name}` lists what it has"
        )));
    }
    project.allow.retain(|privilege| !removed.contains(privilege));
    project.allow = read_allowed(&[project.allow, change.add.clone()].concat())?;
    let mut result = save_project(tx, project)?;
    result.notes.extend(
        (!removed.is_empty())
            .then(|| "workloads that have been submitted keep what they were allowed".into()),
    );
    Ok(result)
}

pub(crate) fn update_quota(
    tx: &mut Transaction,
    cluster: ClusterId,
    update: &UpdateQuota,
) -> Result<ActionResult, Refusal> {
    if !matches!(update.r#type(), EntityType::Department | EntityType::Project) {
        return Err(Refusal::invalid(
            "only a department or a project has a quota; name one of those",
        )
        .within("type"));
    }
    let id = tx.state.find(update.r#type(), cluster.0, &update.name)?;
    let pool = tx.state.find(EntityType::NodePool, cluster.0, &update.node_pool)?;
    let merge = |quotas: &mut BTreeMap<u64, Quota>| {
        // Protobuf's own merge does just this: fields that are set replace, and the others stay.
        let quota = quotas.entry(pool).or_default();
        let changes = update.quota.as_ref().map(Message::encode_to_vec).unwrap_or_default();
        quota.merge(changes.as_slice()).map_err(|error| Refusal::invalid(error.to_string()))?;
        Terms::read(Some(quota), Amounts::ZERO).map_err(|refusal| refusal.within("quota"))
    };
    if let Some(mut project) =
        tx.state.projects.get(&ProjectId(id)).map(|project| Project::clone(project))
    {
        merge(&mut project.quota)?;
        return save_project(tx, project);
    }
    let mut department = tx
        .state
        .departments
        .get(&DepartmentId(id))
        .map(|d| Department::clone(d))
        .unwrap_or_default();
    merge(&mut department.quota)?;
    save_department(tx, department)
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
            "the department `default` holds the projects that name no other, so it stays",
        ));
    }
    let members = tx.state.projects.values().filter(|project| project.department_id == id.0);
    if let Some(members) = name_some(members.map(|project| &project.name)) {
        return Err(Refusal::conflict(format!(
            "department {name} still has {members}; move or delete its projects first"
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
        state
            .names
            .children(EntityType::Workload, id.0)
            .filter_map(|id| state.workloads.get(&WorkloadId(id)))
    };
    if let Some(busy) =
        grants.name_workloads(state, workloads().filter(|workload| !workload.is_over()))
    {
        return Err(Refusal::conflict(format!(
            "project {name} has unfinished workloads ({busy}); let them finish, or `allot workload delete` them"
        )));
    }
    let finished = grants.name_workloads(state, workloads());
    let notes = finished
        .map(|names| format!("its finished workloads ({names}) are now only in the history"));
    let notes = notes.into_iter().chain(rules::leave_scope(tx, id.0)?).collect();
    tx.emit(Kind::ProjectDeleted(id.into()))?;
    Ok(deleted("Project", name, id.0, notes))
}

fn save_department(tx: &mut Transaction, department: Department) -> Result<ActionResult, Refusal> {
    let (before, id, name) =
        (tx.state.clone(), DepartmentId(department.id), department.name.clone());
    let old = before.departments.get(&id).map(|old| &**old);
    let outcome = save(tx, old, department, Kind::DepartmentCreated, Kind::DepartmentUpdated)?;
    let notes = if outcome == Outcome::Unchanged {
        Vec::new()
    } else {
        promises::check(&before, &tx.state, id, None)?
    };
    Ok(ActionResult { notes, ..result("Department", &name, id.0, outcome) })
}

fn save_project(tx: &mut Transaction, project: Project) -> Result<ActionResult, Refusal> {
    let (before, id, name) = (tx.state.clone(), ProjectId(project.id), project.name.clone());
    let department = DepartmentId(project.department_id);
    let old = before.projects.get(&id).map(|old| &**old);
    let outcome = save(tx, old, project, Kind::ProjectCreated, Kind::ProjectUpdated)?;
    let notes = match outcome {
        Outcome::Unchanged => Vec::new(),
        _ => promises::check(&before, &tx.state, department, Some(id))?,
    };
    Ok(ActionResult { notes, ..result("Project", &name, id.0, outcome) })
}

/// The id that the name has, or a new one.
fn id_for(
    state: &State,
    kind: EntityType,
    cluster: ClusterId,
    name: &str,
    must_be_new: bool,
) -> Result<u64, Refusal> {
    check_name(name)?;
    match state.names.get(kind, cluster.0, name) {
        Some(_) if must_be_new => {
            let noun = kind.word();
            Err(Refusal::conflict(format!(
                "{noun} {name} exists; choose another name, or `allot {noun} update` it"
            )))
        }
        Some(id) => Ok(id),
        None => {
            let (all, most) = match kind {
                EntityType::Project => (state.projects.len(), MAX_PROJECTS),
                _ => (state.departments.len(), MAX_DEPARTMENTS),
            };
            // Counting one cluster's takes a while, and is seldom needed.
            let own = if all < most { all } else { state.names.children(kind, cluster.0).count() };
            check_count(own + 1, most, &format!("{}s in one cluster", kind.word()))
                .map(|()| state.next_id())
        }
    }
}

fn by_pool_id(
    state: &State,
    cluster: ClusterId,
    quotas: &BTreeMap<String, Quota>,
) -> Result<BTreeMap<u64, Quota>, Refusal> {
    let entry = |(pool, quota): (&String, &Quota)| {
        let place = |refusal: Refusal| refusal.within(pool).within("quota");
        Terms::read(Some(quota), Amounts::ZERO).map_err(place)?;
        Ok((state.find(EntityType::NodePool, cluster.0, pool).map_err(place)?, quota.clone()))
    };
    quotas.iter().map(entry).collect()
}
