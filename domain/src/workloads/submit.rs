//! Submitting a workload.

use allot_bus_schemas::{
    ActionResult, EntityType, Outcome, Refusal, SubmitWorkload, Word, WorkloadSubmitted, change::Kind,
};

use super::{Stage, needs, privileges};
use crate::{ClusterId, PoolId, ProjectId, State, Transaction, WorkloadId, decide::result, names::check_count};

const MOST_WORKLOADS: usize = 2_000_000;

pub(crate) fn submit(
    tx: &mut Transaction,
    cluster: ClusterId,
    submit: &SubmitWorkload,
) -> Result<ActionResult, Refusal> {
    let state = &tx.state;
    let project = state.find(EntityType::Project, cluster.0, &submit.project).map_err(|r| r.within("project"))?;
    let existing = state.names.get(EntityType::Workload, project, &submit.name).map(WorkloadId);

    if let Some(existing) = existing.map(|id| state.workload(id)).transpose()? {
        // Its pools are those that were the project's default then, which may not be today's.
        let pools = existing.submitted.spec.as_ref().map(|spec| spec.node_pools.clone()).unwrap_or_default();
        let again = needs::resolve(state, cluster, existing.id(), existing.project(), submit, pools)?;
        let stated =
            |own: &WorkloadSubmitted| (own.kind, own.spec.clone(), own.master_spec.clone(), own.leader_spec.clone());
        if submit.if_absent && existing.stage != Stage::Deleting && stated(&again) == stated(&existing.submitted) {
            return Ok(result_for(&again, Outcome::Unchanged));
        }
        let differing = if submit.if_absent { ", and a submitted workload cannot be changed" } else { "" };
        return Err(Refusal::conflict(format!(
            "workload {} exists ({}){differing}; choose another name, or `allot workload delete` it first",
            state.full_name(existing),
            existing.phase().word(),
        )));
    }

    check_count(state.workloads.len() + 1, MOST_WORKLOADS, "workloads")?;
    let (id, project) = (WorkloadId(state.next_id()), ProjectId(project));
    let mut submitted = needs::resolve(state, cluster, id, project, submit, default_pools(state, cluster, project))?;
    privileges::settle(state, cluster, tx.actor, &mut submitted)?;
    let result = result_for(&submitted, Outcome::Created);
    tx.emit(Kind::WorkloadSubmitted(Box::new(submitted)))?;
    Ok(result)
}

fn default_pools(state: &State, cluster: ClusterId, project: ProjectId) -> Vec<String> {
    let ids = state.projects.get(&project).map(|project| project.default_pool_ids.as_slice()).unwrap_or_default();
    let fallback = [state.default_pool(cluster).0];
    let ids = if ids.is_empty() { &fallback } else { ids };
    ids.iter().map(|id| state.pool_name(PoolId(*id)).to_owned()).collect()
}

/// The spec is left out: the event has it, and results are remembered in the log too.
fn result_for(submitted: &WorkloadSubmitted, outcome: Outcome) -> ActionResult {
    result(submitted.kind().word(), &submitted.name, submitted.id, outcome)
}
